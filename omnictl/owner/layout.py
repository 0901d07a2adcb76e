"""All that there is to know about a mapping's tensors but their addresses and values, and what is compiled for them.

A trainer sends tensors that look the same at every update, so a layout is made once and then only recognised.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.owner.base import Manifest, check_tensor, device_of
from omnictl.owner.ring import ALIGNMENT, Cut, Cutter, Ring, add_shard, aligned, offer_of
from omnictl.owner.staging import ENDLESS, Staging
from omnictl.sources.shards import Part
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Memory, Move, Region
from omnictl.tensors.dtypes import from_wire, to_wire
from omnictl.transport.base import Buffer, Offer, Transport
from omnictl.v1.types_pb2 import TensorSpec

Dtypes = tuple[torch.dtype, ...]

_CPU = torch.device("cpu")
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")


@dataclasses.dataclass
class Bucket:
    offer: Offer
    size: int
    packer: Copier
    #: Digests the same elements where they lie. Only a source that is staged whole has one.
    reader: Copier | None


@dataclasses.dataclass
class Packing:
    ring: Ring
    buckets: list[Bucket]
    #: Of all the buckets.
    size: int
    #: How many of them the ring holds.
    staged: int


@dataclasses.dataclass
class Loan:
    """An offer of the tensors themselves. It holds while they stay at `pointers` and no allocation is freed."""

    transport: Transport
    pointers: np.ndarray
    frees: int
    offer: Offer | None


class Form:
    """A layout's tensors in the dtypes that they are sent in."""

    def __init__(self, layout: Layout, dtypes: Dtypes, memory: Memory) -> None:
        self.dtypes = dtypes
        #: The room that they take in a buffer.
        self.size = sum(aligned(box.size * dtype.itemsize) for box, dtype in zip(layout.boxes, dtypes, strict=True))
        moves = [
            Move(index, layout.shapes[index], *box, layout.region(index, box), None, dtypes[index])
            for index, box in enumerate(layout.boxes)
        ]
        #: Digests and checks every tensor.
        self.reader = Copier(moves, memory)
        #: The last that was used, with the ring and the packing device that it was asked for.
        self.packing: tuple[object, Packing] | None = None


class Layout:
    """It keeps no tensor alive."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], parts: Sequence[Part] | None, component: str) -> None:
        """`parts` says which box of each whole tensor this owner has, where it has less than all."""
        for name, tensor in tensors.items():
            check_tensor(name, tensor)
        values = list(tensors.values())
        self.names, self.parts, self.component = tuple(tensors), parts, component
        self._sizes = list(map(_SHAPE, values))
        self.strides = list(map(torch.Tensor.stride, values))
        self.dtypes: Dtypes = tuple(map(_DTYPE, values))
        self._ordinals = list(map(torch.Tensor.get_device, values))
        self.devices = {tensor.device for tensor in values if tensor.numel()}
        self.shapes = [part.shape for part in parts] if parts else list(map(tuple, self._sizes))
        self.boxes = [part.box for part in parts] if parts else list(map(Box.whole, self.shapes))
        specs = [
            TensorSpec(name=name, dtype=to_wire(dtype, name), shape=shape)
            for name, dtype, shape in zip(self.names, self.dtypes, self.shapes, strict=True)
        ]
        manifests.check(specs)
        self.manifest = Manifest(specs, component)
        largest = max(values, key=torch.Tensor.numel, default=None)
        #: Where the tensors are, and that or the GPU which reads them if they are pinned.
        self.home = largest.device if largest is not None else _CPU
        self.device = device_of(largest) if largest is not None else _CPU
        #: torch.compile's own test of types, shapes, strides and devices takes a quarter of the time of `alike`.
        self.guard = _guard(values)
        self.forms: dict[tuple[tuple[int, ...], ...], Form] = {}
        self.loan: Loan | None = None
        #: Whether the last tensors had one, as a mask does.
        self.has_infinity = False

    def alike(self, tensors: list[torch.Tensor]) -> bool:
        """The test for tensors that fail the guard, which also compares what does not matter here."""
        same = (
            list(map(_SHAPE, tensors)) == self._sizes
            and list(map(torch.Tensor.stride, tensors)) == self.strides
            and tuple(map(_DTYPE, tensors)) == self.dtypes
            and list(map(torch.Tensor.get_device, tensors)) == self._ordinals
        )
        if same:
            for name, tensor in zip(self.names, tensors, strict=True):
                check_tensor(name, tensor)
            self.guard = _guard(tensors)
        return same

    def add_form(self, wanted: tuple[tuple[int, ...], ...], memory: Memory) -> Form:
        """Casts a tensor where that saves bytes and every engine would make the same cast."""
        dtypes = []
        for dtype, *answers in zip(self.dtypes, *wanted, strict=True):
            agreed = from_wire(answers[0]) if len(set(answers)) == 1 else dtype
            dtypes.append(agreed if agreed.itemsize < dtype.itemsize else dtype)
        same = (form for form in self.forms.values() if form.dtypes == tuple(dtypes))
        self.forms[wanted] = next(same, None) or Form(self, tuple(dtypes), memory)
        return self.forms[wanted]

    def region(self, index: int, box: Box) -> Region:
        """Where a box of a whole tensor starts in the tensor at hand."""
        strides, dtype = self.strides[index], self.dtypes[index]
        offset = 0 if box is self.boxes[index] else self.boxes[index].offset(box, strides) * dtype.itemsize
        return Region(index, offset, strides, dtype)

    def cut(self, dtypes: Dtypes, slot: int, chosen: Sequence[bool] | None = None) -> list[list[Cut]]:
        """The cuts of each bucket."""
        cutter = Cutter(slot)
        cuts: list[Cut] = []
        for index, (shape, box, dtype) in enumerate(zip(self.shapes, self.boxes, dtypes, strict=True)):
            if chosen is None or chosen[index]:
                cuts += cutter.cut(index, shape, box, dtype)
        return [list(bucket) for _, bucket in itertools.groupby(cuts, operator.attrgetter("bucket"))]

    def moves(self, cuts: Sequence[Cut], start: int | None, *, digests: bool = True) -> list[Move]:
        """What packs a bucket at `start`, or with None only digests it."""
        return [
            Move(
                cut.tensor if digests else -1,
                cut.shape,
                *cut.box,
                self.region(cut.tensor, cut.box),
                None if start is None else cut.region(start),
                cut.dtype,
            )
            for cut in cuts
        ]

    def pack(self, form: Form, ring: Ring, budget: int, memory: Memory, staging: Staging) -> Packing:
        """Compiles the buckets of a form, and has `staging` hold their ring."""
        all_cuts = self.cut(form.dtypes, ring.slot) or [[]]
        sizes = [aligned(cuts[-1].end) if cuts else 0 for cuts in all_cuts]
        staged = ring.slots == ENDLESS
        if staged:
            ring = Ring(ring.slot, len(sizes), max(ALIGNMENT, ring.slot * (len(sizes) - 1) + sizes[-1]))
        staging.hold(ring, budget)
        buckets = []
        for number, (cuts, size) in enumerate(zip(all_cuts, sizes, strict=True)):
            packer = Copier(self.moves(cuts, staging.packing.start(number), digests=staged), memory, staging.memory)
            reader = Copier(self.moves(cuts, None), memory) if staged else None
            buckets.append(Bucket(Offer(offer_of(cuts, ring.start(number))), size, packer, reader))
        return Packing(ring, buckets, sum(sizes), min(ring.slots, len(buckets)))

    def lend(self, memory: Memory, staging: Staging) -> Offer | None:
        """An offer of the tensors where they lie. None if the transport cannot show them."""
        held = [index for index, box in enumerate(self.boxes) if box.size]
        places = staging.transports[0].lend(memory.pointers[held].tolist())
        if not places:
            return None
        message, by_tensor = pb.Offer(), dict(zip(held, places, strict=True))
        buffers: list[Buffer] = list(dict.fromkeys(buffer for buffer, _ in places))
        for index, (shape, box, dtype) in enumerate(zip(self.shapes, self.boxes, self.dtypes, strict=True)):
            if index in by_tensor:
                buffer, offset = by_tensor[index]
                add_shard(message, index, shape, box, dtype, buffer.id, offset).strides.extend(self.strides[index])
            elif 0 in shape:
                add_shard(message, index, shape, Box.whole(shape), dtype, buffers[0].id, 0)
        earlier = self.loan and self.loan.offer
        return earlier if earlier and earlier.message == message else Offer(message, buffers)


def _guard(tensors: Sequence[torch.Tensor]) -> Any:
    """The class is private to torch, so a release may lack it."""
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError, RuntimeError):
        return None
