"""Cuts tensors into pieces that fill buckets. Bucket k lies in slot k of a ring, counted round and round."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from omnictl.internal.v1 import link_pb2 as pb
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.copy import Region
from omnictl.tensors.dtypes import to_wire

ALIGNMENT = 16
#: Two of these, and what the kernels need, stay under 1 GiB. Larger ones gain little.
LARGEST_SLOT = 480 << 20


class Ring(NamedTuple):
    slot: int
    slots: int

    @classmethod
    def within(cls, budget: int, most_slots: int | None = None) -> Ring:
        slot = min(budget // 2, LARGEST_SLOT) // ALIGNMENT * ALIGNMENT
        return cls(slot, min(budget // slot, most_slots or budget))

    @property
    def size(self) -> int:
        return self.slot * self.slots


class Cut(NamedTuple):
    """A box of a tensor, row-major in the ring from `offset` on."""

    bucket: int
    tensor: int
    shape: Shape
    box: Box
    dtype: torch.dtype
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.box.size * self.dtype.itemsize

    def region(self) -> Region:
        return Region(0, self.offset, row_major(self.box.extent), self.dtype)


class Cutter:
    def __init__(self, ring: Ring, *, tight: bool) -> None:
        """Unless `tight`, a tensor that fits a bucket is not split, which spares the worker putting it together."""
        self._ring, self._tight = ring, tight
        self._bucket = self._used = 0

    def cut(self, tensor: int, shape: Shape, box: Box, dtype: torch.dtype) -> Iterator[Cut]:
        """`box` is the part of the tensor that this sender has."""
        ring, steps, done = self._ring, row_major(box.extent), 0
        if 0 in shape:
            yield Cut(self._bucket, tensor, shape, Box.whole(shape), dtype, self._bucket % ring.slots * ring.slot)
        while done < box.size:
            room, full = (ring.slot - self._used) // dtype.itemsize, ring.slot // dtype.itemsize
            sizes = (*(() if self._tight else (box.size,)), *steps, 1)
            if room < next(size for size in sizes if size <= full):
                self._bucket, self._used, room = self._bucket + 1, 0, full
            part = largest(box, steps, done, room)
            yield Cut(self._bucket, tensor, shape, part, dtype, self._bucket % ring.slots * ring.slot + self._used)
            self._used += aligned(part.size * dtype.itemsize)
            done += part.size


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def layout_of(cuts: Sequence[Cut], buffer: int) -> pb.Offer:
    return pb.Offer(shards=[piece(it.tensor, it.shape, it.box, it.dtype, buffer, it.offset) for it in cuts])


def piece(tensor: int, shape: Shape, box: Box, dtype: torch.dtype, buffer: int, offset: int) -> pb.Shard:
    origin, extent = ((), ()) if box.extent == shape else box
    return pb.Shard(tensor=tensor, origin=origin, extent=extent, dtype=to_wire(dtype), buffer=buffer, offset=offset)


def largest(box: Box, steps: Shape, done: int, room: int) -> Box:
    """The largest box of at most `room` elements that starts `done` elements into `box`, in row-major order."""
    if not done and box.size <= room:
        return box
    index = [done // step % size for step, size in zip(steps, box.extent, strict=True)]
    axis = next(axis for axis, step in enumerate(steps) if step <= room and not done % step)
    count = min(room // steps[axis], box.extent[axis] - index[axis])
    origin = tuple(start + at for start, at in zip(box.origin, index, strict=True))
    return Box(origin, (1,) * axis + (count, *box.extent[axis + 1 :]))
