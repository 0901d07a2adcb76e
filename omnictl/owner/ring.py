"""Cuts shards into buckets. Bucket k lies in slot k of a ring of staging memory, modulo the number of slots."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from omnictl.internal.v1 import link_pb2 as pb
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.copy import Region
from omnictl.tensors.dtypes import to_wire
from omnictl.transport.base import STAGING

ALIGNMENT = 16


class Ring(NamedTuple):
    """Staging memory of `slots` slots, each of `slot` bytes."""

    slot: int
    slots: int
    #: The bytes of the whole ring. The last slot may be short.
    size: int

    @classmethod
    def of(cls, slot: int, slots: int) -> Ring:
        slot = max(ALIGNMENT, slot // ALIGNMENT * ALIGNMENT)
        return cls(slot, slots, slot * slots)

    def start(self, bucket: int) -> int:
        return bucket % self.slots * self.slot


class Cut(NamedTuple):
    """A box of a tensor, which lies row-major in a bucket from `offset` to `end`."""

    bucket: int
    offset: int
    end: int
    tensor: int
    shape: Shape
    box: Box
    strides: Shape
    dtype: torch.dtype

    def region(self, start: int) -> Region:
        """Returns where the cut lies in a buffer in which its bucket begins at `start`."""
        return Region(0, start + self.offset, self.strides, self.dtype)


class Cutter:
    """Fills each bucket completely, and splits a tensor between its rows where it can."""

    def __init__(self, slot: int, after: Cut | None = None) -> None:
        self._slot = slot
        self._bucket, self._used = (after.bucket, aligned(after.end)) if after else (0, 0)

    def cut(self, tensor: int, shape: Shape, box: Box, dtype: torch.dtype) -> Iterator[Cut]:
        """Yields the cuts of `box`, which is the part of the tensor that this owner has."""
        steps = row_major(box.extent)
        size = box.size
        done = 0
        if 0 in shape:
            yield Cut(self._bucket, self._used, self._used, tensor, shape, Box.whole(shape), row_major(shape), dtype)
        while done < size:
            room = (self._slot - self._used) // dtype.itemsize
            full = self._slot // dtype.itemsize
            if room < size - done and room < next(step for step in (*steps, 1) if step <= full):
                self._bucket += 1
                self._used = 0
                room = full
            if not done and size <= room:
                part, strides, count = box, steps, size
            else:
                part = _largest(box, steps, done, room)
                strides, count = row_major(part.extent), part.size
            end = self._used + count * dtype.itemsize
            yield Cut(self._bucket, self._used, end, tensor, shape, part, strides, dtype)
            self._used = aligned(end)
            done += count


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def offer_of(cuts: Sequence[Cut], start: int) -> pb.Offer:
    """Describes a bucket that begins at `start` in the staging buffer."""
    offer = pb.Offer(start=start)
    for cut in cuts:
        add_shard(offer, cut.tensor, cut.shape, cut.box, cut.dtype, STAGING, start + cut.offset)
    return offer


def add_shard(
    offer: pb.Offer, tensor: int, shape: Shape, box: Box, dtype: torch.dtype, buffer: int, offset: int
) -> pb.Shard:
    origin, extent = ((), ()) if box.extent == shape else box
    return offer.shards.add(
        tensor=tensor, origin=origin, extent=extent, dtype=to_wire(dtype), buffer=buffer, offset=offset
    )


def _largest(box: Box, steps: Shape, done: int, room: int) -> Box:
    """The largest box of at most `room` elements that starts `done` elements into `box`, in row-major order."""
    index = [done // step % size for step, size in zip(steps, box.extent, strict=True)]
    axis = next(axis for axis, step in enumerate(steps) if step <= room and not done % step)
    count = min(room // steps[axis], box.extent[axis] - index[axis])
    origin = tuple(start + at for start, at in zip(box.origin, index, strict=True))
    return Box(origin, (1,) * axis + (count, *box.extent[axis + 1 :]))
