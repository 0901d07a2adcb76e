"""Moves grouped by geometry. A model has thousands of tensors in a dozen geometries, and Python runs once for each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl.errors import Error, Reason
from omnictl.tensors.boxes import Shape
from omnictl.tensors.dtypes import fits
from omnictl.tensors.moves import Memory, Move, Region


class Side(NamedTuple):
    """The sources of a batch, or its targets."""

    bases: np.ndarray
    offsets: np.ndarray
    strides: Shape  # in bytes
    dtype: torch.dtype
    device: torch.device

    def addresses(self, memory: Memory) -> np.ndarray:
        return memory.pointers[self.bases] + self.offsets

    def distance(self, index: Sequence[int]) -> int:
        """How many bytes the element at `index` lies after the box's first."""
        return sum(position * stride for position, stride in zip(index, self.strides, strict=True))


class Batch(NamedTuple):
    """Moves that differ only in their slots and addresses. They have at least two dimensions, and are not empty."""

    slots: np.ndarray | None  # None if the moves are not digested
    shape: Shape
    origin: Shape
    extent: Shape
    source: Side
    target: Side | None
    dtype: torch.dtype  # the type in which the values are digested

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.source.bases)

    @property
    def cast_to(self) -> torch.dtype:
        """The one type other than the source's that the batch involves, or else the source's."""
        return self.target.dtype if self.target and self.target.dtype != self.source.dtype else self.dtype

    @property
    def itemsize(self) -> int:
        return max(self.source.dtype.itemsize, self.cast_to.itemsize)

    @property
    def nbytes(self) -> int:
        return self.count * math.prod(self.extent) * self.itemsize

    def pieces(self, limit: int) -> Iterator[tuple[Shape, Shape]]:
        """Cuts the box into boxes of at most `limit` bytes: each one's start within it, and its extent."""
        # A row costs a key and a sum, however short it is.
        elements = max(1, min(limit // self.itemsize, limit // 32 * self.extent[-1], self._widest(limit)))
        steps: list[int] = []
        for size in reversed(self.extent):
            steps.insert(0, min(size, max(1, elements // math.prod(steps))))
        ranges = [range(0, size, step) for size, step in zip(self.extent, steps, strict=True)]
        for start in itertools.product(*ranges):
            yield start, tuple(min(step, size - at) for step, size, at in zip(steps, self.extent, start, strict=True))

    def _widest(self, limit: int) -> int:
        # A key of the digest takes twice the room of its word, and more while it is computed.
        width = max(1, limit // 8 // self.itemsize)
        return width if self.extent[-1] > width else limit


def batches_of(moves: Sequence[Move], sources: Memory, targets: Memory | None) -> list[Batch]:
    """Groups the moves, and checks that each stays inside its storage."""
    source_devices = sources.devices
    target_devices = targets.devices if targets else []
    groups: dict[tuple, list[Move]] = {}
    for move in moves:
        slot, shape, origin, extent, source, target, dtype = move
        written = target and (target[2:], target_devices[target[0]])
        key = (slot < 0, shape, origin, extent, dtype, source[2:], source_devices[source[0]], written)
        groups.setdefault(key, []).append(move)
    batches = []
    for group in groups.values():
        first = group[0]
        if 0 not in first.extent and (first.target or first.slot >= 0):
            batches.append(_batch(group, sources, targets))
    return batches


def _batch(moves: list[Move], sources: Memory, targets: Memory | None) -> Batch:
    first = moves[0]
    missing = max(0, 2 - len(first.shape))
    extent = (1,) * missing + tuple(first.extent)
    source = _side([move.source for move in moves], extent, sources)
    target = None
    if first.target and targets:
        target = _side([move.target for move in moves if move.target], extent, targets)
    castable = fits(source.dtype, target.dtype if target else first.dtype)
    if not castable or (target and first.dtype not in (source.dtype, target.dtype)):
        raise Error(Reason.DTYPE_MISMATCH, f"cannot convert {source.dtype} for {first}")
    slots = np.array([move.slot for move in moves], np.int64) if first.slot >= 0 else None
    shape = (1,) * missing + tuple(first.shape)
    origin = (0,) * missing + tuple(first.origin)
    return Batch(slots, shape, origin, extent, source, target, first.dtype)


def _side(regions: list[Region], extent: Shape, memory: Memory) -> Side:
    _, _, strides, dtype = regions[0]
    padded = (0,) * (len(extent) - len(strides)) + tuple(strides)
    # The stride of a dimension of one element means nothing, and must not make the rows look strided.
    steps = [stride * dtype.itemsize if size > 1 else 0 for stride, size in zip(padded, extent, strict=True)]
    if extent[-1] == 1:
        steps[-1] = dtype.itemsize
    bases = np.array([region[0] for region in regions], np.int64)
    offsets = np.array([region[1] for region in regions], np.int64)
    side = Side(bases, offsets, tuple(steps), dtype, memory.devices[regions[0].base])
    reach = side.distance([size - 1 for size in extent]) + dtype.itemsize
    bounds = memory.bounds[bases]
    if (
        min(steps) < 0
        or min(extent) < 0
        or reach >= 2**62
        or ((offsets < bounds[:, 0]) | (offsets > bounds[:, 1] - reach)).any()
    ):
        raise Error(Reason.INVALID_ARGUMENT, f"a box of {list(extent)} with strides {list(strides)} leaves its buffer")
    return side
