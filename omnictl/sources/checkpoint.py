"""A checkpoint on disk, as tensors by name."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from omnictl.errors import Error, Reason, listing
from omnictl.sources.files import Disk, StrPath
from omnictl.sources.folders import Shard, find_shards
from omnictl.sources.names import renames
from omnictl.sources.tensor_file import OpenFile, SafetensorsFile, open_tensors


class Checkpoint:
    """Open files and the tensors in them. A tensor that is still referred to stays valid after `close`."""

    def __init__(self) -> None:
        #: CPU views of private mappings. Call `check_unchanged` before reading them: a truncated mapping is SIGBUS.
        self.tensors: dict[str, torch.Tensor] = {}
        #: Each tensor's index in `files` and its byte offset there. Empty if any file is a pickle.
        self.places: dict[str, tuple[int, int]] = {}
        self._open: list[OpenFile] = []

    @property
    def files(self) -> list[tuple[int, int]]:
        """The descriptor and size of each file that `places` points into."""
        return [(file.fd, file.size) for file in self._open] if self.places else []

    def check_unchanged(self) -> None:
        """Raises SOURCE_CHANGED if a file has been rewritten or truncated in place."""
        for file in self._open:
            file.check_unchanged()

    def close(self) -> None:
        for file in self._open:
            file.close()
        self.tensors, self.places, self._open = {}, {}, []

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, disk: Disk, shards: list[Shard]) -> None:
        held_in: dict[str, Shard] = {}
        for shard in shards:
            self._open.append(file := open_tensors(disk, shard.path))
            tensors = file.tensors()
            if absent := [name for name in shard.promised if name not in tensors]:
                raise disk.fault(f"{shard.path} lacks {listing(absent)}, which the index puts there; save it again")
            for name, tensor in tensors.items():
                whole = shard.prefix + name
                if (first := held_in.setdefault(whole, shard)) is not shard:
                    raise disk.fault(f"{name} is in both {first.path} and {shard.path}; remove the stale file")
                self.tensors[whole] = tensor
                if isinstance(file, SafetensorsFile):
                    self.places[whole] = len(self._open) - 1, file.entries[name].offset
        if len(self.places) < len(self.tensors):
            self.places = {}

    def _select(self, prefix: str) -> None:
        """Keeps one sub-model, if these files hold several, as Qwen3-Omni's do."""
        if names := {name: name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix)}:
            self._rename(names)

    def _rename(self, names: dict[str, str]) -> None:
        self.tensors = {new: self.tensors[old] for old, new in names.items()}
        self.places = {new: self.places[old] for old, new in names.items() if self.places}


def read_checkpoint(
    path: StrPath, *, component: str = "", on_engine: bool = False, roots: Iterable[StrPath] = ()
) -> Checkpoint:
    """Opens a file, an index, a model's folder, a hub cache's folder or a diffusers pipeline.

    A pipeline's names are "COMPONENT.NAME"; with `component`, only that one is read, and its names have no prefix.
    `on_engine` refuses pickles. With `roots`, nothing outside those folders is read.
    """
    disk = Disk(Reason.BAD_CHECKPOINT, roots, on_engine)
    shards = find_shards(disk, path, component)
    checkpoint = Checkpoint()
    try:
        checkpoint._read(disk, shards)
        if not checkpoint.tensors:
            raise disk.fault(f"{path} holds no tensors")
        try:
            names = renames(tuple(checkpoint.tensors))
        except Error as error:
            raise disk.fault(f"{path}: {error}") from None
        if names is not None:
            checkpoint._rename(names)
        if component and shards[0].path.parent.name != component:
            checkpoint._select(f"{component}.")
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint
