"""Copies a source, so that the trainer may change it while the update goes on."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from omnictl import manifest as manifests
from omnictl.owner import steps
from omnictl.owner.base import changed, check_tensor
from omnictl.shard import shards_in, with_values
from omnictl.sources.layout import local_part
from omnictl.sources.originals import Originals
from omnictl.sources.source import Pairs, TensorMap, TensorStream
from omnictl.tensors.inspect import digests_of
from omnictl.transport import host_memory

_CPU = torch.device("cpu")
#: The most that a copy has taken from each of torch's caching allocators, which keep that memory for the next.
_cached: collections.Counter[torch.device] = collections.Counter()


@dataclasses.dataclass
class Snapshot(TensorMap):
    #: The memory that the copy takes, by device.
    bytes: dict[str, int] = dataclasses.field(default_factory=dict)


def snapshot(source: TensorMap | TensorStream) -> TensorMap | TensorStream:
    """Returns a `Snapshot` once the source is no longer being read. Raises SOURCE_CHANGED rather than mix two steps.

    Where there is no room for a copy, it returns a source that must be sent before the trainer goes on.
    """
    with torch.no_grad():
        return _of_mapping(source) if isinstance(source, TensorMap) else _of_stream(source)


def _of_mapping(source: TensorMap) -> TensorMap:
    allocator = _CopyAllocator()
    watcher = steps.StepWatcher()
    tensors = source.tensors
    parts = [(name, local_part(part)) for name, value in tensors.items() for part in shards_in(value) or [value]]
    originals = Originals(parts)
    distinct = {_view(part): part for _, part in parts}  # tied names share a copy
    if not _fits((part.device, part.nbytes) for part in distinct.values()):
        return source
    by_view = {view: allocator.copy(part) for view, part in distinct.items()}
    if any(copy is None for copy in by_view.values()):  # something else has taken the memory meanwhile
        return source

    def copy_of(part: torch.Tensor) -> Any:
        return by_view[_view(part)]

    copies = {
        name: [with_values(shard, copy_of(shard.tensor)) for shard in shards_in(value)] or copy_of(value)
        for name, value in tensors.items()
    }
    allocator.wait()
    originals.check()
    if source.originals:
        source.originals.check()
    _require_one_step(watcher, [(name, part.untyped_storage().data_ptr()) for name, part in parts])
    return Snapshot(copies, source.sharded, bytes=allocator.taken())


def _of_stream(stream: TensorStream) -> Snapshot | TensorStream:
    watcher = steps.StepWatcher()
    before = {}
    sizes = []
    if stream.again:
        for name, tensor in stream.again():
            before[name] = _digest(name, tensor)
            sizes.append((tensor.device, tensor.nbytes))
    if not _fits(sizes):
        return stream
    allocator = _CopyAllocator()
    addresses = []
    copies: dict[str, torch.Tensor] = {}
    for name, tensor in stream.tensors:
        check_tensor(name, tensor)
        if name in copies:
            raise manifests.duplicates([name])
        if stream.again and before.get(name) != _digest(name, tensor):
            raise changed([name])
        addresses.append((name, tensor.untyped_storage().data_ptr()))
        copy = allocator.copy(tensor)
        if copy is None:
            allocator.wait()
            _require_one_step(watcher, addresses)
            return TensorStream(itertools.chain(_emptying(copies | {name: tensor}), stream.tensors))
        copies[name] = copy
    allocator.wait()
    _require_one_step(watcher, addresses)
    return Snapshot(copies, bytes=allocator.taken())


def _emptying(tensors: dict[str, torch.Tensor]) -> Pairs:
    """Yields the tensors and drops them, so that each copy is freed once it has been sent."""
    for name in list(tensors):
        yield name, tensors.pop(name)


def _view(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _require_one_step(watcher: steps.StepWatcher, addresses: list[tuple[str, int]]) -> None:
    """Raises if an optimizer has stepped a tensor that was read.

    `addresses` has each one's name and storage address.
    """
    if stepped := watcher.stepped([address for _, address in addresses]):
        raise changed([addresses[index][0] for index in stepped])


def _digest(name: str, tensor: torch.Tensor) -> int:
    check_tensor(name, tensor)
    return int(digests_of([tensor])[0])


def _fits(sizes: Iterable[tuple[torch.device, int]]) -> bool:
    allocator = _CopyAllocator()
    return all(allocator.place(device, size) is not None for device, size in sizes)


class _CopyAllocator:
    """Places copies beside their tensors while that takes at most half of what is free, and then in host memory."""

    def __init__(self) -> None:
        self._spare: dict[torch.device, int] = {}
        self._taken: collections.Counter[torch.device] = collections.Counter()

    def place(self, origin: torch.device, size: int) -> torch.device | None:
        for device in (origin, _CPU):
            if device not in self._spare:
                self._spare[device] = _spare(device)
            pinned = origin.type == "cuda" and device == _CPU
            needed = 1 << (size - 1).bit_length() if pinned else size  # torch rounds pinned memory up
            if self._taken[device] + needed <= self._spare[device]:
                self._taken[device] += needed
                return device
        return None

    def copy(self, tensor: torch.Tensor) -> torch.Tensor | None:
        device = self.place(tensor.device, tensor.nbytes)
        if device is None:
            return None
        if tensor.is_cuda:
            _cached[device] = max(_cached[device], self._taken[device])
        pinned = tensor.is_cuda and device == _CPU
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device, pin_memory=pinned)
        return copy.copy_(tensor, non_blocking=tensor.is_cuda)

    def wait(self) -> None:
        for device in self._spare.keys() - {_CPU}:
            torch.get_device_module(device).synchronize(device)

    def taken(self) -> dict[str, int]:
        return {str(device): size for device, size in self._taken.items()}


def _spare(device: torch.device) -> int:
    """Returns half of what would be free if no earlier copy had been made, and no more than is free."""
    if device == _CPU:
        free = host_memory.available()
    elif device.type == "cuda":
        # The next training step will take as much as the largest so far.
        returned = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        free = torch.cuda.mem_get_info(device)[0] - returned
    else:
        return 0
    return min(free, (free + _cached[device]) // 2)
