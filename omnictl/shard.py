"""A part of a tensor, as one rank of a trainer holds it."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from omnictl.errors import Error, Reason
from omnictl.tensors.boxes import Box, Shape, boxes_of_range

__all__ = ["Shard"]


class Shard:
    """A value in a source, in place of a whole tensor. A name may have a list of them."""

    def __init__(self, tensor: torch.Tensor, shape: Sequence[int], offset: Sequence[int] | None = None) -> None:
        """`tensor` is the box that starts at `offset` in a whole tensor of `shape`."""
        self.tensor = _checked(tensor)
        self.shape = _sizes(shape, "shape")
        self.offset = (0,) * len(self.shape) if offset is None else _sizes(offset, "offset")
        #: For a flat range, the index of its first element in the flattened whole. None for a box.
        self.start: int | None = None
        if not tensor.ndim == len(self.offset) == len(self.shape) or any(
            first + size > whole for first, size, whole in zip(self.offset, tensor.shape, self.shape, strict=True)
        ):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"a shard of {list(tensor.shape)} at {list(self.offset)} does not lie within {list(self.shape)}; "
                "give the whole tensor's shape, and an offset for each of its dimensions",
            )

    @classmethod
    def flat(cls, tensor: torch.Tensor, shape: Sequence[int], start: int = 0) -> Shard:
        """`tensor` has the elements of the flattened whole from `start` on. Any past the whole's end are padding."""
        if _checked(tensor).ndim != 1:
            raise Error(Reason.INVALID_ARGUMENT, f"a flat shard has one dimension, not the shape {list(tensor.shape)}")
        shard = cls.__new__(cls)
        shard.tensor = tensor
        shard.shape = _sizes(shape, "shape")
        shard.offset = ()
        (shard.start,) = _sizes([start], "start")
        return shard

    def __repr__(self) -> str:
        place = f"offset={self.offset}" if self.start is None else f"start={self.start}"
        return f"Shard({list(self.tensor.shape)}, shape={self.shape}, {place})"


def boxes_in(shard: Shard) -> list[tuple[Box, torch.Tensor]]:
    """Returns the boxes that a shard holds, each with its values. There is at least one, which may be empty."""
    tensor, shape, start = shard.tensor, shard.shape, shard.start
    if start is None:
        return [(Box(shard.offset, tuple(tensor.shape)), tensor)]
    tensor = tensor.detach()
    found = []
    done = 0
    for box in boxes_of_range(shape, start, min(start + len(tensor), math.prod(shape))):
        found.append((box, tensor[done : done + box.size].view(box.extent)))
        done += box.size
    if found:
        return found
    empty = [0] * max(len(shape), 1)
    return [(Box.whole(empty), tensor[:0].view(empty))]


def shards_in(value: Any) -> Sequence[Shard]:
    """Returns the shards that a source's value consists of, or nothing for any other value."""
    if isinstance(value, Shard):
        return [value]
    return value if isinstance(value, (list, tuple)) and all(isinstance(item, Shard) for item in value) else ()


def with_values(shard: Shard, tensor: torch.Tensor) -> Shard:
    """Returns a shard of the same part of the whole, with its values in `tensor`."""
    twin = copy.copy(shard)
    twin.tensor = tensor
    return twin


def _checked(tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise Error(Reason.INVALID_ARGUMENT, f"a shard holds a tensor, not a {type(tensor).__name__}")
    return tensor


def _sizes(values: Any, what: str) -> Shape:
    try:
        sizes = tuple(map(operator.index, values))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise Error(Reason.INVALID_ARGUMENT, f"a shard's {what} takes whole numbers from 0 up, not {values!r}")
    return sizes
