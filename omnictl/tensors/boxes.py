"""Boxes: the rectangular parts in which tensors are sharded, bucketed and copied."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor: the index of its first element, and its size along each dimension."""

    origin: Shape
    extent: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.extent)

    def overlap(self, other: Box) -> Box | None:
        if self == other:
            return self if self.size else None
        origin = tuple(map(max, self.origin, other.origin))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        extent = tuple(end - start for start, end in zip(origin, ends, strict=True))
        return Box(origin, extent) if all(size > 0 for size in extent) else None

    def without(self, other: Box) -> list[Box]:
        """Boxes that cover the part of this box that lies outside `other`."""
        inner = self.overlap(other)
        if inner is None:
            return [self]
        rest = []
        for axis, (outer, cut) in enumerate(zip(self.slices(), inner.slices(), strict=True)):
            for start, end in (outer.start, cut.start), (cut.stop, outer.stop):
                if start < end:
                    origin = (*inner.origin[:axis], start, *self.origin[axis + 1 :])
                    rest.append(Box(origin, (*inner.extent[:axis], end - start, *self.extent[axis + 1 :])))
        return rest

    def bands(self, most: int) -> list[Box]:
        """Cuts the box along its first dimension, into boxes of at most `most` elements, or else of one row."""
        if self.size <= most or not self.extent:
            return [self]
        first, count = self.origin[0], self.extent[0]
        step = max(count * most // self.size, 1)
        rows = range(0, count, step)
        return [Box((first + row, *self.origin[1:]), (min(step, count - row), *self.extent[1:])) for row in rows]

    def offset(self, inner: Box, strides: Shape) -> int:
        """How many elements from this box's first to `inner`'s."""
        return sum((b - a) * stride for a, b, stride in zip(self.origin, inner.origin, strides, strict=True))

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(*self, strict=True))


def joined(boxes: Iterable[Box]) -> list[Box]:
    """The same elements, with each run of neighbours as one box."""
    result = list(boxes)
    if len(result) < 2:
        return result
    for axis in reversed(range(len(result[0].extent))):
        runs: dict[object, list[Box]] = {}
        for box in sorted(result):
            run = runs.setdefault(tuple((*side[:axis], *side[axis + 1 :]) for side in box), [])
            if run and run[-1].origin[axis] + run[-1].extent[axis] == box.origin[axis]:
                origin, extent = run.pop()
                run.append(Box(origin, (*extent[:axis], extent[axis] + box.extent[axis], *extent[axis + 1 :])))
            else:
                run.append(box)
        result = [box for run in runs.values() for box in run]
    return result


def row_major(shape: Sequence[int]) -> Shape:
    """The strides, in elements, of a contiguous tensor of this shape."""
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


@functools.lru_cache(4096)
def boxes_of_range(shape: Shape, start: int, end: int) -> tuple[Box, ...]:
    """The boxes, in order, that hold the elements from `start` to `end` of a flattened tensor."""
    if not shape:
        return (Box((), ()),) if start < end else ()
    steps, boxes = row_major(shape), []
    while start < end:
        index = tuple(start // step % size for step, size in zip(steps, shape, strict=True))
        axis = next(axis for axis, step in enumerate(steps) if step <= end - start and not start % step)
        count = min((end - start) // steps[axis], shape[axis] - index[axis])
        boxes.append(Box(index, (*(1,) * axis, count, *shape[axis + 1 :])))
        start += count * steps[axis]
    return tuple(boxes)
