"""Copies a source, so that the trainer may change it while the update goes on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason
from omnictl.owner import steps
from omnictl.owner.base import changed, check_tensor
from omnictl.shard import shards_in, with_values
from omnictl.sources.layout import local_part
from omnictl.sources.originals import Originals
from omnictl.sources.source import TensorMap, TensorStream
from omnictl.tensors.inspect import digests_of
from omnictl.transport import host_memory

_CPU = torch.device("cpu")


def snapshot(source: TensorMap | TensorStream) -> TensorMap:
    """Returns when the source is no longer being read. Raises SOURCE_CHANGED rather than give a mix of two steps."""
    room, watch = _Room(), steps.Watch()
    with torch.no_grad():
        if isinstance(source, TensorMap):
            copies, addresses = _of_mapping(source.tensors, room)
        else:
            copies, addresses = _of_stream(source, room)
    room.wait()
    if source.originals:
        source.originals.check()
    if stepped := watch.stepped([address for _, address in addresses]):
        raise changed([addresses[index][0] for index in stepped])
    return TensorMap(copies, source.sharded)


def _of_mapping(tensors: Mapping[str, Any], room: _Room) -> tuple[dict[str, Any], list[tuple[str, int]]]:
    """The copies, and the name and the storage's address of each tensor that was read."""
    parts = [(name, local_part(part)) for name, value in tensors.items() for part in shards_in(value) or [value]]
    originals, by_view = Originals(parts), {}

    def copy(part: torch.Tensor) -> torch.Tensor:
        view = part.data_ptr(), part.shape, part.stride(), part.dtype, part.device  # tied names share a copy
        if view not in by_view:
            by_view[view] = room.copy(part)
        return by_view[view]

    copies = {
        name: [with_values(shard, copy(shard.tensor)) for shard in shards_in(value)] or copy(value)
        for name, value in tensors.items()
    }
    originals.check()
    return copies, [(name, part.untyped_storage().data_ptr()) for name, part in parts]


def _of_stream(stream: TensorStream, room: _Room) -> tuple[dict[str, Any], list[tuple[str, int]]]:
    before = {name: _digest(name, tensor) for name, tensor in stream.again()} if stream.again else None
    copies, addresses = {}, []
    for name, tensor in stream.tensors:
        check_tensor(name, tensor)
        if name in copies:
            raise manifests.duplicates([name])
        if before is not None and before.get(name) != _digest(name, tensor):
            raise changed([name])
        copies[name] = room.copy(tensor)
        addresses.append((name, tensor.untyped_storage().data_ptr()))
    return copies, addresses


def _digest(name: str, tensor: torch.Tensor) -> int:
    check_tensor(name, tensor)
    return int(digests_of([tensor])[0])


class _Room:
    """Places copies beside their tensors while that takes at most half of what is free, and then in host memory."""

    def __init__(self) -> None:
        self._left: dict[torch.device, int] = {}

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        for device in (tensor.device, _CPU):
            if device not in self._left:
                self._left[device] = _spare(device)
            if tensor.nbytes <= self._left[device]:
                self._left[device] -= tensor.nbytes
                pinned = tensor.is_cuda and device == _CPU
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device, pin_memory=pinned)
                return copy.copy_(tensor, non_blocking=tensor.is_cuda)
        raise Error(Reason.OUT_OF_MEMORY, "there is no room for a copy of the source; use the call that blocks")

    def wait(self) -> None:
        for device in self._left.keys() - {_CPU}:
            torch.get_device_module(device).synchronize(device)


def _spare(device: torch.device) -> int:
    if device == _CPU:
        return host_memory.available() // 2
    if device.type != "cuda":
        return 0
    # The next training step will take as much as the largest so far.
    returned = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    return (torch.cuda.mem_get_info(device)[0] - returned) // 2
