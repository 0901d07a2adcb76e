"""A checkpoint on disk, as tensors by name."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from omnictl.errors import Error, Reason, listing
from omnictl.recent import Recent
from omnictl.sources.files import Disk, StrPath
from omnictl.sources.folders import WeightFile, adapter_beside, find_shards, per_rank_shards
from omnictl.sources.names import Patterns, names_of
from omnictl.sources.tensor_file import Entry, SafetensorsFile, TensorFile, open_tensors, stamp
from omnictl.sources.unsent import UnsentAdapter
from omnictl.tensors.boxes import Box

#: How long a folder must have been still, if the times of its files could be those of a save that is under way.
_QUIET_SECONDS = 1.0
#: Times that are closer than this may be in either order: file systems round them, and a copy writes files in any.
_SAME_TIME_SECONDS = 0.02
#: What torch.distributed.checkpoint writes into the header of each rank's safetensors file.
_RANK_METADATA = "DCP_SHARDING_INFO"
_WAY_OUT = (
    "merge it into the base and save that, or send the base from the client with merge=False (--no-merge) "
    "and the adapter with add_lora"
)
_REMEMBERED_SAVES = 64
#: The stamps that each set of shards had when this process last opened it.
_saves: Recent[tuple[Path, ...], list[tuple[int, int, int]]] = Recent(_REMEMBERED_SAVES)


class Checkpoint:
    """Open files, and where each tensor lies in them."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        #: Each tensor's file, and its name there.
        self._places: dict[str, tuple[TensorFile, str]] = {}
        self._files: list[TensorFile] = []
        self._read_once = False

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Reads each tensor in turn into one buffer, so it is valid only until the next is asked for."""
        largest = max((entry.nbytes for entry in self.entries.values()), default=0)
        buffer = torch.empty(largest, dtype=torch.uint8, device="cpu")
        for name, (file, saved_as) in self._places.items():
            tensor = file.tensor(saved_as, buffer)
            file.check_unchanged()
            yield name, tensor
        self.end_reading()

    def read_box(self, name: str, box: Box, into: np.ndarray) -> None:
        """Reads a box of a tensor from a safetensors file. Call `check_unchanged` before trusting the bytes."""
        file, saved_as = self._places[name]
        assert isinstance(file, SafetensorsFile)
        file.read_box(saved_as, box, into)

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def end_reading(self) -> None:
        """Raises if a file was replaced before its first reading ended: other ranks may have opened the new one."""
        if not self._read_once:
            for file in self._files:
                file.check_current()
        self._read_once = True

    def close(self) -> None:
        for file in self._files:
            file.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, disk: Disk, shards: list[WeightFile]) -> None:
        for shard in shards:
            file = open_tensors(disk, shard.path)
            self._files.append(file)
            if absent := [name for name in shard.promised if name not in file.entries]:
                raise disk.fault(f"{shard.path} lacks {listing(absent)}, which the index puts there; save it again")
            for name, entry in file.entries.items():
                first, _ = self._places.setdefault(shard.prefix + name, (file, name))
                if first is not file:
                    if _RANK_METADATA in file.metadata:
                        raise per_rank_shards(disk, shard.path.parent)
                    raise disk.fault(
                        f"{name} is in both {first.path} and {shard.path}, so they are not one checkpoint; give the "
                        "file or the index that you mean, or merge them first if each is one trainer rank's"
                    )
                self.entries[shard.prefix + name] = entry

    def _choose(self, merge: bool | None, ignore: Patterns) -> None:
        """Drops the tensors that are not sent, and gives the rest their checkpoint names."""
        names = names_of(tuple(self.entries), ignore)
        if merge is None:
            _check_untrained([self._places[name] for name in names.audited])
        if names.sent is not None:
            self._rename(names.sent)

    def _select(self, prefix: str) -> None:
        """Keeps one sub-model, if these files hold several, as Qwen3-Omni's do."""
        if names := {name: name.removeprefix(prefix) for name in self.entries if name.startswith(prefix)}:
            self._rename(names)

    def _rename(self, names: dict[str, str]) -> None:
        self.entries = {new: self.entries[old] for old, new in names.items()}
        self._places = {new: self._places[old] for old, new in names.items()}


def read_checkpoint(
    path: StrPath,
    *,
    component: str = "",
    merge: bool | None = None,
    ignore: Patterns = (),
    on_engine: bool = False,
    roots: Iterable[StrPath] = (),
    names_only: bool = False,
) -> Checkpoint:
    """Opens a file, an index, a model's folder, a hub cache's folder or a diffusers pipeline.

    A pipeline's names are "COMPONENT.NAME"; with `component`, only that one is read, and its names have no prefix.
    Unless `merge` is False, a trained adapter in or beside the files is refused. `on_engine` refuses pickles. With
    `roots`, nothing outside those folders is read. With `names_only`, the shards may be of different saves.
    """
    disk = Disk(Reason.BAD_CHECKPOINT, roots, on_engine)
    shards = find_shards(disk, path, component)
    checkpoint = Checkpoint()
    try:
        checkpoint._open(disk, shards)
        if not checkpoint.entries:
            raise disk.fault(f"{path} holds no tensors")
        if not names_only:
            opened = zip(shards, checkpoint._files, strict=True)
            for (_, index), model in itertools.groupby(opened, lambda pair: (pair[0].prefix, pair[0].listed_in)):
                _check_one_save([file for _, file in model], index)
        try:
            checkpoint._choose(merge, ignore)
            if merge is None and (adapter := adapter_beside(disk, disk.find(path))):
                with contextlib.closing(open_tensors(disk, adapter)) as file:
                    _check_untrained([(file, name) for name in file.entries if ".base_layer." not in name])
        except Error as error:
            if error.reason not in (Reason.INVALID_ARGUMENT, Reason.DUPLICATE_TENSOR):
                raise
            raise disk.fault(f"{path}: {error}") from None
        if component and shards[0].path.parent.name != component:
            checkpoint._select(f"{component}.")
            checkpoint._choose(merge=False, ignore=ignore)
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint


def _check_untrained(places: Sequence[tuple[TensorFile, str]]) -> None:
    unsent = UnsentAdapter(_WAY_OUT)
    for file, name in places:
        unsent.add(name, file.tensor(name))
    unsent.finish()


def _check_one_save(files: Sequence[TensorFile], index: Path | None) -> None:
    """Refuses one model's shards if a save has replaced only some of them.

    No field of the format tells which save a shard is of, so this goes by what has changed since the last reading,
    and by the files' times.
    """
    if len(files) < 2 or files[0].path.is_symlink():  # a hub snapshot's links never change
        return
    paths = tuple(file.path for file in files)
    stamps = [stamp(file.status) for file in files]
    before = _saves.get(paths)
    stale = [file for file, old in zip(files, before or (), strict=False) if stamp(file.status) == old]
    if index and not stale:
        stale = _left_behind(files, os.stat(index))
    if 0 < len(stale) < len(files):
        raise Error(
            Reason.SOURCE_CHANGED,
            f"{paths[0].parent} holds parts of two saves: some shards were saved again, but not "
            f"{listing(file.path.name for file in stale)}; wait until the save has ended, or touch every file in "
            "the folder if they do belong together",
        )
    for file in files:
        file.check_current()
    _saves[paths] = stamps


def _left_behind(files: Sequence[TensorFile], index: os.stat_result) -> list[TensorFile]:
    """Returns the shards that a save under way has not reached.

    A save writes its shards in order and then the index, so until it ends its first shards are newer than the index.
    """
    first, last = files[0].status, files[-1].status
    if last.st_mtime <= index.st_mtime < first.st_mtime and first.st_ctime - index.st_ctime > _SAME_TIME_SECONDS:
        return [file for file in files if file.status.st_mtime <= index.st_mtime]
    # Downloads and renames come in any order. If they are still coming, another will be seen shortly.
    changes = [file.status.st_ctime for file in files]
    if min(changes) <= index.st_ctime < max(changes):
        time.sleep(min(max(max(changes) + _QUIET_SECONDS - time.time(), 0), _QUIET_SECONDS))
    return []
