"""The tensors of one update, all at hand. What is compiled for them is kept for the next update that looks alike."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, listing
from omnictl.sender.cutting import Cut, aligned
from omnictl.sources.checkpoint import Checkpoint
from omnictl.sources.shards import Part
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.v1.types_pb2 import TensorSpec

Dtypes = tuple[torch.dtype, ...]

_KEPT = 4
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")


class Geometry:
    """All that there is to know about some tensors, but their addresses and values. It keeps no tensor alive."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], parts: Sequence[Part] | None) -> None:
        for name, tensor in tensors.items():
            check_tensor(name, tensor)
        values = list(tensors.values())
        self.names, self._parts = tuple(tensors), parts
        self._sizes = list(map(_SHAPE, values))
        self.strides = list(map(torch.Tensor.stride, values))
        self.dtypes: Dtypes = tuple(map(_DTYPE, values))
        self._ordinals = list(map(torch.Tensor.get_device, values))
        self.devices = {tensor.device for tensor in values if tensor.numel()}
        self.shapes = [part.shape for part in parts] if parts else list(map(tuple, self._sizes))
        self.boxes = [part.box for part in parts] if parts else list(map(Box.whole, self.shapes))
        self.specs = [
            TensorSpec(name=name, dtype=to_wire(dtype, name), shape=shape)
            for name, dtype, shape in zip(self.names, self.dtypes, self.shapes, strict=True)
        ]
        manifests.check(self.specs)
        self._guard = _guard(values)
        self.readers: dict[Dtypes, Copier] = {}
        self.size = functools.lru_cache(_KEPT)(functools.partial(_size, self.boxes))

    def fits(self, names: tuple[str, ...], tensors: list[torch.Tensor], parts: Sequence[Part] | None) -> bool:
        if names != self.names or parts != self._parts:
            return False
        if self._guard and self._guard.check(*tensors):
            return True
        alike = (
            list(map(_SHAPE, tensors)) == self._sizes
            and list(map(torch.Tensor.stride, tensors)) == self.strides
            and tuple(map(_DTYPE, tensors)) == self.dtypes
            and list(map(torch.Tensor.get_device, tensors)) == self._ordinals
        )
        if alike:
            for name, tensor in zip(names, tensors, strict=True):
                check_tensor(name, tensor)
            self._guard = _guard(tensors)
        return alike

    def region(self, index: int, box: Box) -> Region:
        """Where a box of a whole tensor starts in the tensor at hand."""
        strides, dtype = self.strides[index], self.dtypes[index]
        return Region(index, self.boxes[index].offset(box, strides) * dtype.itemsize, strides, dtype)

    def moves(self, cuts: Sequence[Cut], *, digests: bool = True) -> list[Move]:
        """What packs the tensors at hand into these cuts."""
        return [
            Move(it.tensor if digests else -1, it.shape, *it.box, self.region(it.tensor, it.box), it.region(), it.dtype)
            for it in cuts
        ]


class Source:
    def __init__(self, geometry: Geometry, memory: Memory, checkpoint: Checkpoint | None) -> None:
        self.geometry, self.memory, self.checkpoint = geometry, memory, checkpoint

    def read(self, dtypes: Dtypes) -> Sums:
        """Starts to digest and check every tensor, as it would be in `dtypes`."""
        geometry, sums = self.geometry, Sums(len(dtypes))
        reader = geometry.readers.get(dtypes)
        if reader is None:
            moves = [
                Move(index, geometry.shapes[index], *box, geometry.region(index, box), None, dtypes[index])
                for index, box in enumerate(geometry.boxes)
            ]
            reader = geometry.readers[dtypes] = Copier(moves, self.memory)
        reader.run(self.memory, None, sums)
        return sums

    def check_in_place(self) -> None:
        if self.checkpoint:
            self.checkpoint.check_unchanged()
        now = map(torch.Tensor.data_ptr, self.memory.tensors)
        if moved := [it for it, a, b in zip(self.geometry.names, now, self.memory.pointers, strict=True) if a != b]:
            raise changed(moved)


class Sources:
    """Recognises tensors that look like those of an earlier update."""

    def __init__(self) -> None:
        self._recent: list[Geometry] = []

    def take(
        self,
        tensors: Mapping[str, torch.Tensor],
        checkpoint: Checkpoint | None = None,
        parts: Sequence[Part] | None = None,
    ) -> Source:
        names, values = tuple(tensors), list(tensors.values())
        try:
            geometry = next((it for it in self._recent if it.fits(names, values, parts)), None)
            pointers = list(map(torch.Tensor.data_ptr, values))
        except (AttributeError, TypeError, RuntimeError):
            geometry, pointers = None, [0]
        if 0 in pointers:
            for name, tensor in tensors.items():
                if not isinstance(tensor, torch.Tensor) or geometry is None or tensor.numel():
                    check_tensor(name, tensor)
        geometry = geometry or Geometry(tensors, parts)
        self._recent = [geometry, *(it for it in self._recent if it is not geometry)][:_KEPT]
        return Source(geometry, Memory(values, pointers), checkpoint)


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise Error(Reason.INVALID_ARGUMENT, f"{name} is a {type(tensor).__name__}, not a tensor; leave it out")
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error(Reason.INVALID_ARGUMENT, f"{name} ({type(tensor).__name__}) is not a dense tensor; convert it")
    if tensor.is_conj() or tensor.is_neg():
        raise Error(Reason.INVALID_ARGUMENT, f"{name} is a lazy view; call resolve_conj() and resolve_neg() on it")
    if tensor.numel() and (tensor.is_meta or not tensor.untyped_storage().nbytes()):
        raise Error(Reason.INVALID_ARGUMENT, f"{name} has no memory: it is meta, offloaded or freed; load it first")


def changed(names: Sequence[str]) -> Error:
    return Error(
        Reason.SOURCE_CHANGED,
        f"{listing(names)} moved or changed after prepare; leave the tensors alone until the commit has returned",
    )


def _guard(tensors: Sequence[torch.Tensor]) -> Any:
    """torch.compile's own test of types, shapes, strides and devices takes a quarter of the time. It is private."""
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError, RuntimeError):
        return None


def _size(boxes: Sequence[Box], dtypes: Dtypes) -> int:
    """The room that they take in a buffer."""
    return sum(aligned(box.size * dtype.itemsize) for box, dtype in zip(boxes, dtypes, strict=True))
