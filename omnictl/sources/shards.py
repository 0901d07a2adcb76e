"""The part of each checkpoint tensor that one rank of a DTensor trainer sends. Nothing is gathered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from omnictl.errors import Error, Reason
from omnictl.sources.layout import is_sharded, local_part, unwrapped
from omnictl.tensors.boxes import Box, Shape, row_major

#: Splits a whole tensor, as a trainer holds it, into views under checkpoint names.
Unfuse = Callable[[str, torch.Tensor], list[tuple[str, torch.Tensor]]]

_NOTHING = Box((0,), (0,))


class Part(NamedTuple):
    """Where one rank's shard lies in its whole tensor."""

    shape: Shape
    box: Box


class _View(NamedTuple):
    name: str
    part: Part
    #: Where it starts in the rank's shard, and which of the shard's dimensions each of its own runs along.
    start: Shape = ()
    axes: Shape = ()


class Shards:
    """Remembers how each tensor falls apart, which is the same at every update."""

    def __init__(self) -> None:
        self._views: dict[tuple[Any, ...], list[_View]] = {}

    def own(
        self, tensors: Mapping[str, torch.Tensor], unfuse: Unfuse, leads: bool
    ) -> tuple[dict[str, torch.Tensor], list[Part]]:
        """Every rank gets every name. What another rank sends is empty, and plain tensors are the leader's."""
        own, parts, nothing = {}, [], functools.cache(lambda dtype: torch.empty(0, dtype=dtype, device="cpu"))
        for name, tensor in tensors.items():
            if not is_sharded(tensor):
                shape = tuple(getattr(tensor, "shape", ()))
                own[name] = tensor if leads or not isinstance(tensor, torch.Tensor) else nothing(tensor.dtype)
                parts.append(Part(shape, Box.whole(shape) if leads else _NOTHING))
                continue
            key = (name, tensor.shape, tensor.placements, tensor.device_mesh)  # type: ignore[attr-defined]
            if key not in self._views:
                self._views[key] = _views(name, tensor, unfuse)
            local = local_part(tensor)
            for view in self._views[key]:
                own[view.name] = _cut(local, view) if view.part.box.size else nothing(tensor.dtype)
                parts.append(view.part)
        return own, parts


def any_sharded(tensors: Mapping[str, Any]) -> bool:
    return any(kind.__name__ == "DTensor" for kind in set(map(type, tensors.values())))


def gathered(tensor: Any) -> Any:
    """The whole tensor. For a DTensor, every rank of its mesh must ask."""
    if not is_sharded(tensor):
        return unwrapped(tensor)
    return unwrapped(tensor.detach().to(tensor.device_mesh.device_type).full_tensor())


def gathering(tensors: Iterable[tuple[str, torch.Tensor]], unfuse: Unfuse) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        yield from unfuse(name, gathered(tensor)) if is_sharded(tensor) else [(name, tensor)]


def _views(name: str, tensor: Any, unfuse: Unfuse) -> list[_View]:
    whole, held = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), _held(name, tensor)
    steps, views = row_major(whole.shape), []
    for part_name, view in unfuse(name, whole):
        shape = tuple(view.shape)
        origin = tuple(
            view.storage_offset() // max(step, 1) % max(size, 1) for step, size in zip(steps, whole.shape, strict=True)
        )
        axes = tuple(range(whole.ndim)) if view is whole else _axes(name, view, whole)
        extent = tuple(shape[axes.index(axis)] if axis in axes else 1 for axis in range(whole.ndim))
        overlap = held.overlap(Box(origin, extent)) if held else None
        if overlap is None:
            views.append(_View(part_name, Part(shape, _NOTHING)))
        elif held:
            box = Box(
                tuple(overlap.origin[axis] - origin[axis] if axis >= 0 else 0 for axis in axes),
                tuple(overlap.extent[axis] if axis >= 0 else 1 for axis in axes),
            )
            start = tuple(inner - outer for inner, outer in zip(overlap.origin, held.origin, strict=True))
            views.append(_View(part_name, Part(shape, box), start, axes))
    return views


def _held(name: str, tensor: Any) -> Box | None:
    """None if the rank has only what another sends."""
    coordinate = tensor.device_mesh.get_coordinate()
    if any(placement.is_partial() for placement in tensor.placements):
        raise Error(Reason.INVALID_ARGUMENT, f"{name} is a partial sum on each rank; redistribute it first")
    if coordinate is None or any(
        at and placement.is_replicate() for at, placement in zip(coordinate, tensor.placements, strict=True)
    ):
        return None
    # Strided sharding is one box only where a later mesh dimension has made the cuts that it strides over.
    sizes = tensor.device_mesh.shape
    for index, placement in enumerate(tensor.placements):
        later = [
            n
            for n, other in zip(sizes[index + 1 :], tensor.placements[index + 1 :], strict=True)
            if _along(other, placement)
        ]
        if getattr(placement, "split_factor", 1) not in (1, functools.reduce(int.__mul__, later, 1)):
            raise _no_box(name)
    (chunk,) = tensor.__create_chunk_list__()
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def _along(one: Any, other: Any) -> bool:
    return getattr(one, "dim", None) == getattr(other, "dim", -1)


def _axes(name: str, view: torch.Tensor, whole: torch.Tensor) -> Shape:
    """-1 stands for a dimension of one element."""
    free = {step: axis for axis, step in enumerate(whole.stride()) if whole.shape[axis] > 1}
    axes = tuple(-1 if size == 1 else free.pop(step, -2) for size, step in zip(view.shape, view.stride(), strict=True))
    same = view.untyped_storage()._cdata == whole.untyped_storage()._cdata
    if not same or any(
        axis == -2 or (axis >= 0 and size > whole.shape[axis]) for axis, size in zip(axes, view.shape, strict=True)
    ):
        raise _no_box(name)
    return axes


def _cut(local: torch.Tensor, view: _View) -> torch.Tensor:
    steps = local.stride()
    offset = local.storage_offset() + sum(at * step for at, step in zip(view.start, steps, strict=True))
    return local.as_strided(view.part.box.extent, [steps[axis] if axis >= 0 else 1 for axis in view.axes], offset)


def _no_box(name: str) -> Error:
    return Error(
        Reason.UNIMPLEMENTED,
        f"a rank's share of {name} is no box of the checkpoint's tensor; pass a generator of (name, DTensor) pairs "
        "and a process_group, so that each is gathered in turn",
    )
