"""An adapter on disk, as PEFT or diffusers saved it."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from omnictl.errors import Error, Reason
from omnictl.sources.files import Disk, StrPath, parse_object
from omnictl.sources.folders import latest_step, snapshot_of
from omnictl.sources.tensor_file import TensorFile, open_tensors

_CONFIG = "adapter_config.json"
_STEMS = ("adapter_model", "pytorch_lora_weights")
_NAMES = [f"{stem}.{suffix}" for suffix in ("safetensors", "bin") for stem in _STEMS]


class SavedAdapter(NamedTuple):
    path: Path
    tensors: dict[str, torch.Tensor]
    #: The configs, by the prefix of the keys that each covers: "" for a model, "COMPONENT." in a diffusers pipeline.
    configs: dict[str, dict[str, Any]]


def read_saved(disk: Disk, given: StrPath, adapter: str | None) -> SavedAdapter:
    path = _find(disk, disk.find(given), adapter)
    with contextlib.closing(open_tensors(disk, path)) as file:
        saved = SavedAdapter(path, {name: file.tensor(name) for name in file.entries}, _configs(disk, file))
        file.check_current()
    return saved


def _configs(disk: Disk, file: TensorFile) -> dict[str, dict[str, Any]]:
    """Reads the configs from the file's metadata, as diffusers saves them, or else from PEFT's file beside it."""
    path = file.path
    metadata = file.metadata.get("lora_adapter_metadata")
    if isinstance(metadata, str):
        configs: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in parse_object(metadata, f"the LoRA metadata of {path}", disk.reason).items():
            component, dot, field = key.rpartition(".")
            configs[component + dot][field] = value
        return dict(configs)
    beside = path.with_name(_CONFIG)
    return {"": disk.read_json(beside)} if os.path.lexists(beside) else {}


def _find(disk: Disk, path: Path, adapter: str | None) -> Path:
    """Returns the adapter's file, given that file, its config or a folder."""
    if path.name == _CONFIG:
        path = path.parent
    if not path.is_dir():
        return path
    folder = snapshot_of(disk, path)
    names = disk.names(folder)
    # PEFT saves the adapter called "default" in the folder itself, and each other one in a subfolder.
    inner = [name for name in names if os.path.lexists(folder / name / _CONFIG)]
    if adapter in inner:
        return _find(disk, folder / adapter, None)
    if adapter not in (None, "default", folder.name):
        held = ["default", *inner] if _CONFIG in names else inner
        raise Error(
            Reason.UNKNOWN_ADAPTER, f"{folder} has no adapter {adapter!r}; it has {disk.listing(held) or 'none'}"
        )
    files = [name for name in _NAMES if name in names][:1] or [name for name in names if name.endswith(".safetensors")]
    if len(files) == 1:
        return folder / files[0]
    if files:
        raise disk.fault(f"{folder} holds no {_NAMES[0]}; give the file that you mean: {disk.listing(files)}")
    if step := latest_step(inner):
        raise disk.fault(f"{folder} holds no adapter; give a checkpoint inside it, such as the latest, {folder / step}")
    if len(inner) == 1 and adapter is None:
        return _find(disk, folder / inner[0], None)
    if inner:
        raise disk.fault(f"{folder} holds the adapters {disk.listing(inner)}; pick one with `adapter`")
    raise disk.fault(f"{folder} holds no adapter: it has neither {_NAMES[0]} nor {_NAMES[1]}")
