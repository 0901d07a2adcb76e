"""Boxes: the rectangular parts in which tensors are sharded, bucketed and copied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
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

    def offset(self, inner: Box, strides: Shape) -> int:
        """How many elements from this box's first to `inner`'s."""
        return sum((b - a) * stride for a, b, stride in zip(self.origin, inner.origin, strides, strict=True))

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(*self, strict=True))


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))
