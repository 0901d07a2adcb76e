"""Turns a trainer's sharded tensors into shards of the checkpoint's. Nothing is gathered unless that is asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from omnictl.errors import Error, Reason
from omnictl.shard import Shard, boxes_in, shards_in
from omnictl.sources.layout import is_dtensor, is_sharded, local_part, unwrapped
from omnictl.tensors.boxes import Box, Shape, row_major

#: Splits a whole tensor, as a trainer holds it, into views under checkpoint names.
Unfuse = Callable[[str, torch.Tensor], list[tuple[str, torch.Tensor]]]


class _View(NamedTuple):
    """What a box of a trainer's tensor holds of one checkpoint tensor."""

    name: str
    shape: Shape
    box: Box
    #: Where the view starts in the trainer's box, and which of that box's dimensions each of its own runs along.
    start: Shape
    axes: Shape


class Splitter:
    """Remembers how each shard falls into a checkpoint's tensors, which is the same at every update."""

    def __init__(self, unfuse: Unfuse) -> None:
        self._unfuse = unfuse
        self._views: dict[tuple[str, Shape, Box], str | list[_View]] = {}

    def split(self, name: str, shard: Shard) -> Iterator[tuple[str, Shard]]:
        shape = tuple(shard.shape)
        for box, values in boxes_in(shard):
            if (name, shape, box) not in self._views:
                self._views[name, shape, box] = self._find_views(name, shape, box)
            views = self._views[name, shape, box]
            if isinstance(views, str):
                yield views, shard
                return
            for view in views:
                yield view.name, Shard(_cut(values.detach(), view), view.shape, view.box.origin)

    def _find_views(self, name: str, shape: Shape, held: Box) -> str | list[_View]:
        """Returns what the box `held` has of each checkpoint tensor, or just the name if the tensor is not split."""
        whole = torch.empty(shape, device="meta")
        views = []
        for part_name, view in self._unfuse(name, whole):
            if view is whole:
                return part_name
            origin, axes = place_of(name, view, whole)
            extent = tuple(view.shape[axes.index(axis)] if axis in axes else 1 for axis in range(whole.ndim))
            if overlap := held.overlap(Box(origin, extent)):
                box = Box(
                    tuple(overlap.origin[axis] - origin[axis] if axis >= 0 else 0 for axis in axes),
                    tuple(overlap.extent[axis] if axis >= 0 else 1 for axis in axes),
                )
                start = tuple(inner - outer for inner, outer in zip(overlap.origin, held.origin, strict=True))
                views.append(_View(part_name, tuple(view.shape), box, start, axes))
        return views


def local_shards(name: str, value: Any) -> list[Shard] | None:
    """Returns the shards that this rank has of a source's value, or None if the value is not sharded."""
    if not is_dtensor(value):
        return list(shards_in(value)) or None
    if any(placement.is_partial() for placement in value.placements):
        raise Error(Reason.INVALID_ARGUMENT, f"{name} is a partial sum on each rank; redistribute it first")
    coordinate = value.device_mesh.get_coordinate()
    placements = value.placements
    if coordinate is None:
        return []
    # Of the ranks that hold the same replica of a shard, only the first offers it.
    if any(position and placement.is_replicate() for position, placement in zip(coordinate, placements, strict=True)):
        return []
    # Strided sharding is one box only where a later mesh dimension has made the cuts that it strides over.
    for index, placement in enumerate(placements):
        later = zip(value.device_mesh.shape[index + 1 :], placements[index + 1 :], strict=True)
        cuts = math.prod(size for size, other in later if getattr(other, "dim", None) == getattr(placement, "dim", -1))
        if getattr(placement, "split_factor", 1) not in (1, cuts):
            raise _no_box(name)
    (chunk,) = value.__create_chunk_list__()
    local = local_part(value)
    return [Shard(local, value.shape, chunk.offsets)] if local.numel() or not value.numel() else []


def gathered(tensor: Any) -> Any:
    """Returns the whole tensor. For a sharded one, every rank that has a part must call this."""
    if is_dtensor(tensor):
        tensor = tensor.detach().to(tensor.device_mesh.device_type)
    return unwrapped(tensor.full_tensor() if is_sharded(tensor) else tensor)


def gathering(tensors: Iterable[tuple[str, torch.Tensor]], unfuse: Unfuse) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        if is_sharded(tensor):
            yield from unfuse(name, gathered(tensor))
        else:
            yield name, tensor


def place_of(name: str, view: torch.Tensor, whole: torch.Tensor) -> tuple[Shape, Shape]:
    """Returns where a view starts in a row-major tensor, and the dimension of that tensor for each of the view's.

    -1 stands for a dimension of one element.
    """
    if view is whole:
        return (0,) * whole.ndim, tuple(range(whole.ndim))
    free = {step: axis for axis, step in enumerate(whole.stride()) if whole.shape[axis] > 1}
    axes = tuple(-1 if size == 1 else free.pop(step, -2) for size, step in zip(view.shape, view.stride(), strict=True))
    same = view.untyped_storage()._cdata == whole.untyped_storage()._cdata
    if not same or any(
        axis == -2 or (axis >= 0 and size > whole.shape[axis]) for axis, size in zip(axes, view.shape, strict=True)
    ):
        raise _no_box(name)
    sizes = zip(row_major(whole.shape), whole.shape, strict=True)
    return tuple(int(view.storage_offset()) // max(step, 1) % max(size, 1) for step, size in sizes), axes


def _cut(local: torch.Tensor, view: _View) -> torch.Tensor:
    steps = local.stride()
    offset = local.storage_offset() + sum(at * step for at, step in zip(view.start, steps, strict=True))
    return local.as_strided(view.box.extent, [steps[axis] if axis >= 0 else 1 for axis in view.axes], offset)


def _no_box(name: str) -> Error:
    return Error(
        Reason.UNIMPLEMENTED,
        f"a rank's share of {name} is no box of the checkpoint's tensor; pass a generator that gathers each tensor in "
        "turn, as one of (name, DTensor) pairs does, and a process_group",
    )
