"""A bucket as a worker holds it: pieces of tensors, in memory that it has mapped."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.copy import Memory, Region
from omnictl.tensors.dtypes import fits, from_wire
from omnictl.v1.types_pb2 import TensorSpec


class Piece(NamedTuple):
    tensor: int
    box: Box
    region: Region

    def at(self, inner: Box) -> Region:
        """Where a box within the piece starts."""
        region = self.region
        if inner == self.box:
            return region
        return region._replace(offset=region.offset + self.box.offset(inner, region.strides) * region.dtype.itemsize)


class Layout:
    """Where a bucket's pieces lie. Senders repeat their layouts, so what is compiled for one is kept with it."""

    def __init__(self, message: pb.Layout, buffers: Mapping[int, torch.Tensor]) -> None:
        self._message = message
        self._bases = {it: base for base, it in enumerate(dict.fromkeys(piece.buffer for piece in message.pieces))}
        if not self._bases.keys() <= buffers.keys():
            raise malformed("a piece lies in a buffer that was not sent")
        self._buffers = [buffers[it] for it in self._bases]
        self.memory = Memory(self._buffers)
        self.program: Any = None
        #: With the buffer that holds its patches.
        self.delta: tuple[pb.Delta, torch.Tensor] | None = None
        self.expansion: Any = None
        if message.HasField("delta"):
            if message.delta.buffer not in buffers:
                raise malformed("its delta lies in a buffer that was not sent")
            self.delta = message.delta, buffers[message.delta.buffer]

    def pieces(self, specs: Sequence[TensorSpec]) -> list[Piece]:
        """Checks every number against the manifest and the buffers."""
        return [self._piece(piece, specs) for piece in self._message.pieces]

    def view(self, piece: Piece) -> torch.Tensor:
        region = piece.region
        buffer = self._buffers[region.base]
        start = (buffer.storage_offset() * buffer.element_size() + region.offset) // region.dtype.itemsize
        empty = torch.empty(0, dtype=region.dtype, device=buffer.device)
        return (
            empty.set_(buffer.untyped_storage(), start, piece.box.extent, region.strides)
            if piece.box.size
            else (empty.view(piece.box.extent))
        )

    def _piece(self, piece: pb.Piece, specs: Sequence[TensorSpec]) -> Piece:
        if piece.tensor >= len(specs):
            raise malformed(f"a piece belongs to tensor {piece.tensor} of {len(specs)}")
        spec = specs[piece.tensor]
        shape: Shape = tuple(spec.shape)
        box = Box(tuple(piece.origin), tuple(piece.extent)) if piece.origin or piece.extent else Box.whole(shape)
        strides, dtype = tuple(piece.strides) or row_major(box.extent), from_wire(piece.dtype, spec.name)
        if not len(box.origin) == len(box.extent) == len(strides) == len(shape):
            raise malformed(f"a piece of {spec.name} does not have {len(shape)} dimensions")
        if any(start + size > limit for start, size, limit in zip(*box, shape, strict=True)):
            raise malformed(f"a piece of {spec.name} lies outside the tensor")
        if not fits(from_wire(spec.dtype, spec.name), dtype) or piece.offset % dtype.itemsize:
            raise malformed(f"a piece of {spec.name} has the wrong dtype or is not aligned to it")
        base = self._bases[piece.buffer]
        reach = 1 + sum((size - 1) * stride for size, stride in zip(box.extent, strides, strict=True))
        if box.size and (
            piece.offset + reach * dtype.itemsize > self._buffers[base].nbytes or max(strides, default=0) >> 48
        ):
            raise malformed(f"a piece of {spec.name} lies outside its buffer")
        return Piece(piece.tensor, box, Region(base, piece.offset, strides, dtype))


@dataclasses.dataclass
class Bucket:
    layout: Layout
    #: Tensors that the manifest did not have yet.
    tensors: Sequence[TensorSpec] = ()
    last: bool = True
    #: Gives the memory back to the sender.
    release: Callable[[], None] = lambda: None


class Assembly:
    """Puts whole tensors together from their pieces."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[torch.Tensor, int]] = {}

    def add(self, piece: Piece, layout: Layout, shape: Shape) -> torch.Tensor | None:
        """The tensor, once it is whole. It is a view of the bucket if it came in one piece."""
        view = layout.view(piece)
        if piece.box.extent == shape:
            return view
        # A tensor that is larger than a bucket may be more than the device has free.
        if piece.tensor not in self._parts:
            self._parts[piece.tensor] = torch.empty(shape, dtype=view.dtype, device="cpu"), 0
        whole, count = self._parts.pop(piece.tensor)
        whole[piece.box.slices()] = view
        if (count := count + piece.box.size) >= whole.numel():
            return whole
        self._parts[piece.tensor] = whole, count
        return None


def malformed(cause: str) -> Error:
    return Error(Reason.INVALID_ARGUMENT, f"the sender's description is wrong: {cause}")
