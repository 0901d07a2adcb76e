"""A bucket as a worker holds it: shards of tensors, in memory that it has mapped."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.copy import Memory, Region
from omnictl.tensors.dtypes import fits, from_wire
from omnictl.v1.types_pb2 import TensorSpec


class Shard(NamedTuple):
    """A box of the manifest's tensor number `tensor`, and where its values lie."""

    tensor: int
    box: Box
    region: Region

    def at(self, inner: Box) -> Region:
        """Where a box within the shard starts."""
        region = self.region
        if inner == self.box:
            return region
        return region._replace(offset=region.offset + self.box.offset(inner, region.strides) * region.dtype.itemsize)


class MappedOffer:
    """Where a bucket's shards lie. Owners repeat their offers, so what is compiled for one is kept with it."""

    def __init__(self, message: pb.Offer, buffers: Mapping[int, torch.Tensor]) -> None:
        self._message = message
        numbers = dict.fromkeys(shard.buffer for shard in message.shards)
        self._bases = {number: base for base, number in enumerate(numbers)}
        self.start = message.start
        self.first_tensor = min((*(shard.tensor for shard in message.shards), *message.unsent_tensors), default=0)
        if len(message.unsent_tensors) != len(message.unsent_elements):
            raise malformed("it has not one count for each tensor that it leaves out")
        #: The tensors of which the owner's bucket has elements that this rank was not sent, and how many.
        self.unsent = np.array(message.unsent_tensors, np.int64), np.array(message.unsent_elements, np.int64)
        #: The ids of the buffers that the offer lies in.
        self.needs = {*numbers, message.delta.buffer} if message.HasField("delta") else set(numbers)
        #: The writer's compiled copy, which holds for any buffers of the same sizes on the same devices.
        self.program: Any = None
        self._compiled_for: object = None
        self._bind(buffers)

    def bound(self, buffers: Mapping[int, torch.Tensor] | None) -> MappedOffer:
        """The same offer in other buffers, or with None in no buffers. A write that is under way keeps the original."""
        twin = copy.copy(self)
        twin._bind(buffers)
        return twin

    def _bind(self, buffers: Mapping[int, torch.Tensor] | None) -> None:
        if buffers is not None and not self.needs <= buffers.keys():
            raise malformed("a shard or a delta lies in a buffer that was not sent")
        self.is_bound = buffers is not None
        self._buffers = [buffers[number] for number in self._bases] if buffers else []
        self.memory = Memory(self._buffers)
        #: The delta, with the buffer that holds its patches, and what the writer has made of it.
        self.delta: tuple[pb.Delta, torch.Tensor] | None = None
        self.expansion: Any = None
        if buffers is None:
            return
        if self._message.HasField("delta"):
            self.delta = self._message.delta, buffers[self._message.delta.buffer]
        form = [(buffer.nbytes, buffer.device) for buffer in self._buffers]
        if form != self._compiled_for:
            self.program = None
            self._compiled_for = form

    def shards(self, specs: Sequence[TensorSpec]) -> list[Shard]:
        """The offer's shards, with every number checked against the manifest and the buffers."""
        if (self.unsent[0] >= len(specs)).any():
            raise malformed(f"it leaves out part of a tensor beyond the manifest's {len(specs)}")
        return [self._shard(shard, specs) for shard in self._message.shards]

    def view(self, shard: Shard) -> torch.Tensor:
        region = shard.region
        buffer = self._buffers[region.base]
        start = (buffer.storage_offset() * buffer.element_size() + region.offset) // region.dtype.itemsize
        empty = torch.empty(0, dtype=region.dtype, device=buffer.device)
        if not shard.box.size:
            return empty.view(shard.box.extent)
        return empty.set_(buffer.untyped_storage(), start, shard.box.extent, region.strides)

    def _shard(self, shard: pb.Shard, specs: Sequence[TensorSpec]) -> Shard:
        if shard.tensor >= len(specs):
            raise malformed(f"a shard belongs to tensor {shard.tensor} of {len(specs)}")
        spec = specs[shard.tensor]
        shape: Shape = tuple(spec.shape)
        box = Box(tuple(shard.origin), tuple(shard.extent)) if shard.origin or shard.extent else Box.whole(shape)
        strides = tuple(shard.strides) or row_major(box.extent)
        dtype = from_wire(shard.dtype, spec.name)
        if not len(box.origin) == len(box.extent) == len(strides) == len(shape):
            raise malformed(f"a shard of {spec.name} does not have {len(shape)} dimensions")
        if any(start + size > limit for start, size, limit in zip(*box, shape, strict=True)):
            raise malformed(f"a shard of {spec.name} lies outside the tensor")
        if not fits(from_wire(spec.dtype, spec.name), dtype) or shard.offset % dtype.itemsize:
            raise malformed(f"a shard of {spec.name} has the wrong dtype or is not aligned to it")
        base = self._bases[shard.buffer]
        reach = 1 + sum((size - 1) * stride for size, stride in zip(box.extent, strides, strict=True))
        if box.size and (
            shard.offset + reach * dtype.itemsize > self._buffers[base].nbytes or max(strides, default=0) >> 48
        ):
            raise malformed(f"a shard of {spec.name} lies outside its buffer")
        return Shard(shard.tensor, box, Region(base, shard.offset, strides, dtype))


@dataclasses.dataclass
class Bucket:
    """An offer whose bytes are ready to be read."""

    offer: MappedOffer
    #: Tensors that the manifest did not have yet.
    tensors: Sequence[TensorSpec] = ()
    last: bool = True
    #: Gives the memory back to the owner.
    release: Callable[[], None] = lambda: None
    #: Set when a stream departs from the manifest that was planned for it: only so many of those tensors stand, and
    #: `tensors` follow them.
    departs_at: int | None = None
    #: Whether the owner learns the digests only as it goes, so that they come after the last bucket.
    streamed: bool = False
    #: The tensors in which the owner has found an infinity, by index. A bucket may name those of later ones too.
    infinite: Sequence[int] = ()
    #: Whether the same owner stages another bucket before the commit.
    more_staged: bool = False


def malformed(cause: str) -> Error:
    return Error(Reason.INVALID_ARGUMENT, f"the sender's description is wrong: {cause}")
