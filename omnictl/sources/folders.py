"""Finds the files that hold a checkpoint's weights."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from omnictl.errors import Error, Reason, listing
from omnictl.sources.files import Disk, StrPath

_STEM = r"(?:model|diffusion_pytorch_model|pytorch_model)"
# A variant's name has stood in several places over the years.
_INDEX = re.compile(rf"{_STEM}(\.\w+)?\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json")
_WEIGHTS = re.compile(rf"{_STEM}(\.\w+)?(?:-\d+-of-\d+)?(\.\w+)?\.(safetensors|bin)")
_SHARD = re.compile(r".*-(\d+)-of-(\d+)\..+")
_NOT_WEIGHTS = re.compile(r"adapter_|pytorch_lora_|optim|scheduler|scaler|rng_|random_states|training_|trainer_")
_STEP = re.compile(r"(?:checkpoint|global_step|step|epoch)[-_]?(\d+)")
# As NeMo Automodel and torch.distributed.checkpoint name each rank's file.
_RANK_SHARD = re.compile(r"shard-(\d+)-.*\.safetensors")
_PIPELINE_INDEXES = ("model_index.json", "modular_model_index.json")


class WeightFile(NamedTuple):
    """One of the files of a checkpoint."""

    path: Path
    #: The tensors that an index says the file holds.
    promised: tuple[str, ...] = ()
    #: What goes before each tensor's name: "COMPONENT." in a pipeline.
    prefix: str = ""
    #: The index that lists the file.
    listed_in: Path | None = None


def find_shards(disk: Disk, given: StrPath, component: str = "") -> list[WeightFile]:
    path = disk.find(given)
    if not path.is_dir():
        if path.name in (*_PIPELINE_INDEXES, "config.json", "adapter_config.json"):
            raise disk.fault(f"{path} holds no weights; give its folder")
        return _indexed(disk, path) if path.suffix == ".json" else [WeightFile(path)]
    folder = snapshot_of(disk, path)
    names = disk.names(folder)
    if index := next((name for name in _PIPELINE_INDEXES if name in names), None):
        return _pipeline(disk, folder / index, component)
    shards = _model(disk, folder)
    if not shards and component in names and os.path.isdir(folder / component):
        shards = _model(disk, folder / component)
    if not shards:
        raise _no_weights(disk, folder)
    return shards


def adapter_beside(disk: Disk, path: Path) -> Path | None:
    """Finds an adapter in a model's folder, where transformers would load it too, or where verl's merger puts one."""
    if not path.is_dir():
        return None
    folder = snapshot_of(disk, path)
    places = (
        folder / inner / f"adapter_model.{kind}" for inner in ("", "lora_adapter") for kind in ("safetensors", "bin")
    )
    return next(filter(os.path.exists, places), None)


def per_rank_shards(disk: Disk, folder: Path) -> Error:
    merged = folder / "consolidated"
    advice = f"give {merged}" if os.path.isdir(merged) else "merge them into a Hugging Face checkpoint first"
    return disk.fault(f"{folder} holds a trainer's per-rank shards, each with a part of the same tensors; {advice}")


def snapshot_of(disk: Disk, folder: Path) -> Path:
    """Returns the current snapshot of a hub cache's `models--ORG--NAME` folder, and any other folder as it is."""
    if not (
        os.path.isdir(folder / "snapshots") and (folder.name.startswith("models--") or os.path.isdir(folder / "refs"))
    ):
        return folder
    snapshots = disk.names(folder / "snapshots")
    if os.path.lexists(folder / "refs/main"):
        revision = disk.read(folder / "refs/main").decode(errors="replace").strip()
        if revision not in snapshots:
            raise disk.fault(f"{folder}/refs/main names a snapshot that is not there; download the model again")
        return folder / "snapshots" / revision
    if len(snapshots) != 1:
        raise disk.fault(
            f"{folder} has no refs/main; give one of its snapshots: {disk.listing(snapshots) or 'it has none'}"
        )
    return folder / "snapshots" / snapshots[0]


def latest_step(names: list[str]) -> str | None:
    """Returns the newest of a trainer's `checkpoint-N` folders."""
    steps = {int(match[1]): name for name in names if (match := _STEP.fullmatch(name))}
    return steps[max(steps)] if steps else None


def _pipeline(disk: Disk, index: Path, component: str) -> list[WeightFile]:
    folder = index.parent
    present = disk.names(folder)
    listed = [name for name, kind in disk.read_json(index).items() if isinstance(kind, list) and any(kind[:2])]
    parts = [name for name in listed if name in present and os.path.isdir(folder / name)]
    if component and component not in parts:
        raise disk.fault(f"the pipeline in {folder} has no component {component}; it has {listing(parts) or 'none'}")
    shards: list[WeightFile] = []
    for part in [component] if component else parts:
        found = _model(disk, folder / part)
        # Models have a config.json; tokenizers and schedulers have neither that nor weights.
        if not found and (component or os.path.lexists(folder / part / "config.json")):
            raise disk.fault(f"{folder / part} holds no weights; download them, or name the one component to send")
        shards += [shard._replace(prefix="" if component else f"{part}.") for shard in found]
    if not shards:
        raise disk.fault(f"no component of the pipeline in {folder} holds weights")
    return shards


def _model(disk: Disk, folder: Path) -> list[WeightFile]:
    """Finds one model's files. As in transformers, safetensors win over `.bin`, and plain names over variants."""
    names = disk.names(folder)
    ranks = {match[1] for match in map(_RANK_SHARD.fullmatch, names) if match}
    if len(ranks) > 1 and not any(map(_WEIGHTS.fullmatch, names)):
        raise per_rank_shards(disk, folder)
    sets: dict[str, dict[str, list[str]]] = {"safetensors": defaultdict(list), "bin": defaultdict(list)}
    for name in names:
        if match := _INDEX.fullmatch(name):
            sets[match[2]][match[1] or match[3] or match[4] or ""].append(name)
        elif match := _WEIGHTS.fullmatch(name):
            sets[match[3]][match[1] or match[2] or ""].append(name)
    # Hub downloads often bring the index of a format or variant without its files.
    usable = [
        {variant: files for variant, files in kind.items() if any(map(_WEIGHTS.fullmatch, files))}
        for kind in sets.values()
    ]
    variants = next(filter(None, (*usable, *sets.values())), None)
    if not variants:
        others = [name for name in names if name.endswith(".safetensors") and not _NOT_WEIGHTS.match(name)]
        return _unindexed(disk, folder, others)
    if "" not in variants and len(variants) > 1:
        raise disk.fault(f"{folder} holds the variants {listing(variants)}; give the file or the index of one")
    return _one_set(disk, folder, variants.get("") or next(iter(variants.values())))


def _one_set(disk: Disk, folder: Path, names: list[str]) -> list[WeightFile]:
    """Picks among the files of one format and variant: a single file, or the shards of an index."""
    indexes = [name for name in names if name.endswith(".json")]
    singles = [name for name in names if name not in indexes and not _SHARD.fullmatch(name)]
    if len(indexes) > 1 or len(singles) > 1:
        raise disk.fault(f"{folder} holds several checkpoints; give one of {listing(indexes + singles)}")
    if not indexes:
        return _unindexed(disk, folder, singles or names)
    if not singles:
        return _indexed(disk, folder / indexes[0])
    if len(names) == 2:  # saving one file over shards deletes the shards and leaves their index
        return [WeightFile(folder / singles[0])]
    raise disk.fault(
        f"{folder} holds both {singles[0]} and the shards of {indexes[0]}, and one is stale; give the one that you mean"
    )


def _indexed(disk: Disk, index: Path) -> list[WeightFile]:
    weight_map = disk.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise disk.fault(f"{index} is not a checkpoint's index: it has no weight_map")
    promised = defaultdict(list)
    for name, file in weight_map.items():
        if not isinstance(file, str) or not file or "\0" in file:
            raise disk.fault(f"{index} gives no file name for {name}")
        promised[file.replace("\\", "/")].append(name)
    shards: dict[Path, list[str]] = defaultdict(list)
    for file, names in promised.items():
        shards[index.parent / file] += names
    missing = []
    for path in shards:
        try:
            disk.find(path)
        except Error as error:
            if error.reason == Reason.PATH_NOT_ALLOWED or os.path.lexists(path):
                raise
            missing.append(os.path.relpath(path, index.parent))
    if missing:
        raise disk.fault(f"{index} lists shards that are missing: {listing(missing)}; is it still being saved?")
    return [WeightFile(path, tuple(names), listed_in=index) for path, names in sorted(shards.items())]


def _unindexed(disk: Disk, folder: Path, names: list[str]) -> list[WeightFile]:
    numbers = [(int(match[1]), int(match[2])) for name in names if (match := _SHARD.fullmatch(name))]
    totals = {total for _, total in numbers}
    if len(totals) > 1:
        raise disk.fault(f"{folder} holds the shards of several saves, and no index to tell which is current")
    total = max(totals, default=0)
    if len(numbers) < total:
        raise disk.fault(f"{folder} holds only {len(numbers)} of {total} shards; is it still being saved?")
    return [WeightFile(folder / name) for name in names]


def _no_weights(disk: Disk, folder: Path) -> Error:
    names = disk.names(folder)
    if any(name.startswith(("adapter_", "pytorch_lora_")) for name in names):
        advice = "it holds an adapter; send it with add_lora or `omnictl lora add`"
    elif step := latest_step(names):
        advice = f"give one of the checkpoints inside it, such as the latest, {folder / step}"
    elif any(name.endswith((".distcp", "_model_states.pt")) or "_rank_" in name for name in names):
        return per_rank_shards(disk, folder)
    elif inner := next((name for name in ("model", "actor") if name in names and os.path.isdir(folder / name)), None):
        advice = f"it looks like a trainer's checkpoint; try {folder / inner}"
    elif names:
        advice = f"it has no safetensors file and no pytorch_model.bin, only: {disk.listing(names)}"
    else:
        advice = "it is empty"
    return disk.fault(f"{folder} holds no model weights: {advice}")
