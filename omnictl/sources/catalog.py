"""The names, shapes and dtypes of the checkpoint that an engine was started from."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch

from omnictl.errors import Error, Reason
from omnictl.sources.checkpoint import read_checkpoint
from omnictl.sources.files import Disk, StrPath
from omnictl.sources.folders import snapshot_of
from omnictl.sources.module import module_tensors
from omnictl.sources.tensor_file import Entry
from omnictl.tensors.fp8 import BLOCK


def catalog_of(path_or_hub_id: StrPath, config: Any = None) -> dict[str, torch.Tensor]:
    """Returns a checkpoint's tensors on the meta device. It never uses the network.

    They come from the safetensors headers, on disk or in the local hub cache. Failing that, they are those of a
    transformers model built from `config`, or from the folder's config.json. Raises BAD_CHECKPOINT if neither works.
    """
    path = _local(os.fspath(path_or_hub_id))
    try:
        return saved_catalog(path)
    except Error as error:
        unread = error
    try:
        return _on_meta(module_tensors(_empty_model(path, config)))
    except Exception as error:  # a model's constructor raises whatever it likes
        raise Error(
            Reason.BAD_CHECKPOINT,
            f"cannot list the model's tensors: {unread}; nor can transformers build it: {error!r}",
        ) from error


def saved_catalog(path_or_hub_id: str) -> dict[str, torch.Tensor]:
    """Returns what `catalog_of` does, from the safetensors headers alone."""
    with read_checkpoint(_local(path_or_hub_id), merge=False, on_engine=True, names_only=True) as checkpoint:
        return _on_meta(checkpoint.entries)


def _on_meta(tensors: Mapping[str, torch.Tensor | Entry]) -> dict[str, torch.Tensor]:
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


def _local(name: str) -> str:
    """Returns the path itself, or the folder that the local hub cache has for a hub id."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return path
    try:
        from huggingface_hub.constants import HF_HUB_CACHE
    except ImportError:
        return path
    cached = os.path.join(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    return cached if os.path.isdir(cached) else path


def _empty_model(path: str, config: Any) -> torch.nn.Module:
    import transformers

    if config is None:
        disk = Disk(Reason.BAD_CHECKPOINT)
        folder = snapshot_of(disk, disk.find(path))
        config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    elif isinstance(config, dict):
        config = transformers.AutoConfig.for_model(**config)
    else:
        config = copy.deepcopy(config)  # building a model writes to its config, which is the engine's
    quantisation = getattr(config, "quantization_config", None)
    # The plan finds out from the live model which weights are in block fp8.
    if quantisation and not (isinstance(quantisation, dict) and quantisation.get("weight_block_size") == [BLOCK] * 2):
        raise ValueError("a quantised checkpoint's tensors do not follow from its config")
    known = [name for name in config.architectures or () if hasattr(transformers, name)]
    with torch.device("meta"):
        if known:
            return getattr(transformers, known[0])._from_config(config)
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
