"""The names, shapes, strides and devices of a mapping's tensors, and the copies that are compiled for them.

A trainer sends tensors that look the same at every update, so a layout is made once and then only recognised.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.owner.base import Manifest, check_tensor, device_of
from omnictl.owner.pieces import Placement
from omnictl.owner.ring import ALIGNMENT, Cut, Cutter, Ring, add_shard, aligned, offer_of
from omnictl.owner.staging import ENDLESS, Staging
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Memory, Move, Region
from omnictl.tensors.dtypes import from_wire, to_wire
from omnictl.tensors.fp8 import Quantiser
from omnictl.transport.base import Buffer, Offer, Transport
from omnictl.v1.types_pb2 import TensorSpec

Dtypes = tuple[torch.dtype, ...]

_CPU = torch.device("cpu")
_SHAPE = operator.attrgetter("shape")
_DTYPE = operator.attrgetter("dtype")


@dataclasses.dataclass
class Bucket:
    """What is compiled for one bucket: its offer, and the copy that packs it."""

    offer: Offer
    size: int
    packer: Copier | Quantiser
    #: Digests the same elements where they lie. Only a source that is staged whole has one.
    reader: Copier | Quantiser | None


@dataclasses.dataclass
class Packing:
    """All the buckets of a mapping, and the ring that they go through."""

    ring: Ring
    buckets: list[Bucket]
    #: The bytes of all the buckets.
    size: int
    #: How many buckets the ring holds at once.
    staged: int


@dataclasses.dataclass
class Loan:
    """An offer of the tensors themselves. It holds while they stay at `pointers` and no allocation is freed."""

    transport: Transport
    pointers: np.ndarray
    frees: int
    offer: Offer | None


class WireFormat:
    """A layout's tensors in the dtypes that they are sent in."""

    def __init__(self, layout: Layout, dtypes: Dtypes, memory: Memory) -> None:
        self.dtypes = dtypes
        #: The bytes that the tensors take in a buffer.
        self.size = sum(aligned(box.size * dtypes[index].itemsize) for index, box in layout.boxes)
        #: Digests and checks every tensor.
        self.reader = layout.reader([(index, index, dtypes[index]) for index in range(len(dtypes))], memory)
        #: The last packing that was used, with the ring, the device and the transports that it was made for.
        self.packing: tuple[object, Packing] | None = None


class Layout:
    """Describes a mapping's tensors, without their addresses and values. It keeps no tensor alive."""

    def __init__(
        self, values: list[torch.Tensor], names: tuple[str, ...], placement: Placement | None, component: str
    ) -> None:
        """Either `names` has one for each whole tensor, or `placement` says what the tensors are parts of."""
        for name, tensor in zip(names, values, strict=False):
            check_tensor(name, tensor)
        self.placement = placement
        self.component = component
        self._sizes = list(map(_SHAPE, values))
        self._dtypes = list(map(_DTYPE, values))
        self.strides = list(map(torch.Tensor.stride, values))
        self._ordinals = list(map(torch.Tensor.get_device, values))
        self.devices = {tensor.device for tensor in values if tensor.numel()}
        self.scales = placement.scales if placement else None
        #: The names, shapes and dtypes of the manifest's tensors.
        self.names = names
        self.shapes = list(map(tuple, self._sizes))
        self.dtypes = tuple(self._dtypes)
        places: Sequence[tuple[int, Box] | None] = list(enumerate(map(Box.whole, self.shapes)))
        if placement:
            self.names = tuple(entry.name for entry in placement.manifest)
            self.shapes = [entry.shape for entry in placement.manifest]
            self.dtypes = tuple(from_wire(entry.dtype) for entry in placement.manifest)
            places = placement.places
        #: A name for each tensor in memory.
        self.labels = [self.names[place[0]] if place else "the fp8 scales" for place in places]
        #: For each tensor of the manifest, the boxes that this owner has, each with its position in memory.
        self._held: list[list[tuple[int, Box]]] = [[] for _ in self.names]
        for base, place in enumerate(places):
            if place:
                self._held[place[0]].append((base, place[1]))
        #: What is offered, in order: an index into the manifest, and a box. A tensor with no elements has one too.
        self.boxes: list[tuple[int, Box]] = []
        for index, (shape, held) in enumerate(zip(self.shapes, self._held, strict=True)):
            self.boxes += [(index, Box.whole(shape))] if 0 in shape else [(index, box) for _, box in held]
        specs = [
            TensorSpec(name=name, dtype=to_wire(dtype, name), shape=shape)
            for name, dtype, shape in zip(self.names, self.dtypes, self.shapes, strict=True)
        ]
        manifests.check(specs)
        self.manifest = Manifest(specs, component)
        largest = max(values, key=torch.Tensor.numel, default=None)
        #: `home` is where the tensors are. `device` is the same, or the GPU that reads them if they are pinned.
        self.home = largest.device if largest is not None else _CPU
        self.device = device_of(largest) if largest is not None else _CPU
        #: torch.compile's own test of types, shapes, strides and devices takes a quarter of the time of `alike`.
        self.guard = _guard(values)
        self.wire_formats: dict[tuple[tuple[int, ...], ...], WireFormat] = {}
        self.loan: Loan | None = None
        #: Whether the last update's tensors had an infinity, as a mask does.
        self.has_infinity = False

    def alike(self, tensors: list[torch.Tensor]) -> bool:
        """Whether the tensors fit though they failed the guard, which also compares what does not matter here."""
        same = (
            list(map(_SHAPE, tensors)) == self._sizes
            and list(map(torch.Tensor.stride, tensors)) == self.strides
            and list(map(_DTYPE, tensors)) == self._dtypes
            and list(map(torch.Tensor.get_device, tensors)) == self._ordinals
        )
        if same:
            for name, tensor in zip(self.labels, tensors, strict=True):
                check_tensor(name, tensor)
            self.guard = _guard(tensors)
        return same

    def add_wire_format(self, wanted: tuple[tuple[int, ...], ...], memory: Memory) -> WireFormat:
        """Picks the dtypes to send.

        A tensor is cast where that saves bytes and every engine would make the same cast.
        """
        dtypes = []
        for dtype, *answers in zip(self.dtypes, *wanted, strict=True):
            agreed = from_wire(answers[0]) if len(set(answers)) == 1 else dtype
            dtypes.append(agreed if agreed.itemsize < dtype.itemsize else dtype)
        same = (wire_format for wire_format in self.wire_formats.values() if wire_format.dtypes == tuple(dtypes))
        self.wire_formats[wanted] = next(same, None) or WireFormat(self, tuple(dtypes), memory)
        return self.wire_formats[wanted]

    def cut(self, dtypes: Dtypes, slot: int, chosen: Sequence[bool] | None = None) -> list[list[Cut]]:
        """Returns the cuts of each bucket of `slot` bytes, for all tensors or for the `chosen` ones."""
        cutter = Cutter(slot)
        cuts: list[Cut] = []
        for index, box in self.boxes:
            if chosen is None or chosen[index]:
                cuts += cutter.cut(index, self.shapes[index], box, dtypes[index])
        return [list(bucket) for _, bucket in itertools.groupby(cuts, operator.attrgetter("bucket"))]

    def packer(
        self, cuts: Sequence[Cut], start: int | None, memory: Memory, target: Memory | None, *, digests: bool = True
    ) -> Copier | Quantiser:
        """Compiles the copy that packs a bucket at `start` in `target`, or with None only digests the bucket."""
        moves = []
        for cut in cuts:
            if cut.box.size:
                source = self._region(cut.tensor, cut.box)
                packed = None if start is None else cut.region(start)
                moves.append(Move(cut.tensor if digests else -1, cut.shape, *cut.box, source, packed, cut.dtype))
        return self._compile(moves, memory, target)

    def reader(self, wanted: Sequence[tuple[int, int, torch.dtype]], memory: Memory) -> Copier | Quantiser:
        """Compiles what digests this owner's part of each `wanted` tensor, which is given by a slot, a manifest index
        and a dtype.
        """
        moves = [
            Move(slot, self.shapes[index], *box, Region(base, 0, self.strides[base], self._dtypes[base]), None, dtype)
            for slot, index, dtype in wanted
            for base, box in self._held[index]
        ]
        return self._compile(moves, memory, None)

    def pack(self, wire_format: WireFormat, ring: Ring, budget: int, memory: Memory, staging: Staging) -> Packing:
        """Compiles the buckets of a wire format, and has `staging` hold their ring."""
        all_cuts = self.cut(wire_format.dtypes, ring.slot) or [[]]
        sizes = [aligned(cuts[-1].end) if cuts else 0 for cuts in all_cuts]
        staged = ring.slots == ENDLESS
        if staged:
            ring = Ring(ring.slot, len(sizes), max(ALIGNMENT, ring.slot * (len(sizes) - 1) + sizes[-1]))
        staging.hold(ring, budget)
        buckets = []
        for number, (cuts, size) in enumerate(zip(all_cuts, sizes, strict=True)):
            packer = self.packer(cuts, staging.packing.start(number), memory, staging.memory, digests=staged)
            reader = self.packer(cuts, None, memory, None) if staged else None
            buckets.append(Bucket(Offer(offer_of(cuts, ring.start(number))), size, packer, reader))
        return Packing(ring, buckets, sum(sizes), min(ring.slots, len(buckets)))

    def lend(self, memory: Memory, staging: Staging) -> Offer | None:
        """Returns an offer of the tensors where they lie, or None if the transport cannot show them to the workers."""
        held = [base for boxes in self._held for base, box in boxes if box.size]
        places = None if self.scales else staging.transports[0].lend(memory.pointers[held].tolist())
        if not places:
            return None
        message = pb.Offer()
        by_base = dict(zip(held, places, strict=True))
        buffers: list[Buffer] = list(dict.fromkeys(buffer for buffer, _ in places))
        for index, box in self.boxes:
            shape, dtype = self.shapes[index], self.dtypes[index]
            if box.size:
                base = self._region(index, box).base
                buffer, offset = by_base[base]
                add_shard(message, index, shape, box, dtype, buffer.id, offset).strides.extend(self.strides[base])
            else:
                add_shard(message, index, shape, box, dtype, buffers[0].id, 0)
        earlier = self.loan.offer if self.loan else None
        return earlier if earlier and earlier.message == message else Offer(message, buffers)

    def _region(self, index: int, inner: Box) -> Region:
        """Finds where a box of one of the manifest's tensors starts in memory."""
        base, box = next((base, box) for base, box in self._held[index] if box.overlap(inner))
        strides, dtype = self.strides[base], self._dtypes[base]
        return Region(base, 0 if inner is box else box.offset(inner, strides) * dtype.itemsize, strides, dtype)

    def _compile(self, moves: Sequence[Move], memory: Memory, target: Memory | None) -> Copier | Quantiser:
        if self.scales is None:
            return Copier(moves, memory, target)
        return Quantiser([(move, self.scales.blocks.get(move.source.base)) for move in moves], memory, target)


def _guard(tensors: Sequence[torch.Tensor]) -> Any:
    """Returns torch.compile's guard for the tensors, or None if this release of torch lacks that private class."""
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError, RuntimeError):
        return None
