"""Sends only what has changed since the last update.

The tensors are packed into windows, one at a time, and each is compared with the sender's copy of it. A worker packs
the same window from its live weights and patches it. From there on it is a bucket like any other, digests included.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.sender.carrier import Awaiting, Carrier, Packed
from omnictl.sender.cutting import ALIGNMENT, Cut, Cutter, Ring, aligned, layout_of
from omnictl.sender.link import Parcel
from omnictl.sender.source import Dtypes, Geometry, Source
from omnictl.sender.transfer import Progress
from omnictl.sender.whole import WholeTransfer, narrowest
from omnictl.tensors import sparse
from omnictl.tensors.copy import Copier, Memory, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import check_flags
from omnictl.transport.buffer import new_id

_WINDOW_BYTES = {"cpu": 16 << 20}
_DEVICE_WINDOW_BYTES = 256 << 20
#: Beyond this share of a window's words, or of the whole update's bytes, a patch gains too little.
_DENSEST_WINDOW, _LARGEST_SHARE = 0.4, 0.6

_Patch = tuple[torch.Tensor, torch.Tensor]


class _Window(NamedTuple):
    cuts: list[Cut]
    copier: Copier
    #: The sender's copy of what it last sent, as int16.
    words: torch.Tensor


class Base:
    """The last version of the tensors that can be patched, in the engines' dtypes, on the tensors' own device."""

    def __init__(
        self, source: Source, wanted: Sequence[Sequence[int]], patchable: Sequence[bool], budget: int | None
    ) -> None:
        geometry = source.geometry
        self.id, self.made_for = new_id(), (geometry, wanted, patchable, budget)
        self.dtypes = dtypes = narrowest(geometry.dtypes, tuple(map(tuple, wanted)))
        # A worker can give back only values of its own dtype.
        patchable = [
            able and set(answers) == {to_wire(dtype)} and 0 not in shape
            for able, dtype, shape, *answers in zip(patchable, dtypes, geometry.shapes, *wanted, strict=True)
        ]
        #: The update that the copy is of. Empty unless that was applied.
        self.update_id = ""
        self.device = max(geometry.devices, key=lambda it: it.type != "cpu", default=torch.device("cpu"))
        size = min(_WINDOW_BYTES.get(self.device.type, _DEVICE_WINDOW_BYTES), (budget or 1 << 62) // 4)
        ring = Ring(max(ALIGNMENT, min(size, geometry.size(dtypes)) // ALIGNMENT * ALIGNMENT), 1)
        self.window_bytes = ring.slot
        scratch = Memory([torch.empty(ring.slot, dtype=torch.uint8, device=self.device)])
        self.windows = []
        for _, group in itertools.groupby(_cuts(geometry, dtypes, patchable, ring), lambda cut: cut.bucket):
            cuts = list(group)
            words = torch.zeros((cuts[-1].end + 1) // 2, dtype=torch.int16, device=self.device)
            self.windows.append(_Window(cuts, Copier(geometry.moves(cuts), source.memory, scratch), words))
        # In the arena: the table of patches, then the tensors that are sent whole, then from `start` on the patches.
        table, others = aligned(24 * len(self.windows)), [not able for able in patchable]
        self.whole = [it._replace(offset=table + it.offset) for it in _cuts(geometry, dtypes, others, Ring(1 << 62, 1))]
        self.start = aligned(max([table, *(cut.end for cut in self.whole)]))

    @torch.inference_mode()
    def advance(self, source: Source, sums: Sums, room: int) -> list[_Patch] | None:
        """Makes the copy equal the source. Returns each window's patch, unless they take more than `room` bytes."""
        scratch = torch.zeros(self.window_bytes // 2, dtype=torch.int16, device=self.device)
        memory, patches, self.update_id = Memory([scratch.view(torch.uint8)]), [], ""
        for window in self.windows:
            window.copier.run(source.memory, memory, sums)
            new = scratch[: len(window.words)]
            if room >= 0:
                differs = new != window.words
                if int(differs.count_nonzero()) > max(_DENSEST_WINDOW * len(scratch), 4096):
                    room = -1
                else:
                    patches.append(patch := sparse.encode(differs, window.words, new))
                    room -= _size(patch)
            window.words.copy_(new)
        return patches if room >= 0 else None


class DeltaTransfer(WholeTransfer):
    """It sends whole tensors instead where there is no base, or where a patch would gain too little."""

    def __init__(
        self,
        source: Source,
        base: Base,
        agreed_base: Callable[[], str],
        carriers: Sequence[Carrier],
        budget: int | None,
        progress: Progress | None,
    ) -> None:
        """`agreed_base` gives the update that the replicas are asked to be at."""
        super().__init__(source, carriers, budget, progress)
        self._base, self._agreed_base = base, agreed_base

    def stage(self, wanted: Sequence[Sequence[int]], awaiting: Awaiting, deadline: Deadline) -> None:
        base, geometry, budget = self._base, self._source.geometry, self._budget(self.carriers)
        start, usable = base.start, base.windows and base.update_id and base.update_id == self._agreed_base()
        room = min(budget, int(_LARGEST_SHARE * geometry.size(base.dtypes))) - start if usable else -1
        sums = Sums(len(base.dtypes))
        patches = base.advance(self._source, sums, room)
        if patches is None:
            return super().stage(wanted, awaiting, deadline)
        end = start + sum(map(_size, patches))
        parcels: list[Parcel] = []
        for carrier in self.carriers:
            arena = carrier.room(min(budget, 1 << end.bit_length()), budget)
            arena.reserve(0, end)
            (packed,) = carrier.packing(base.id, functools.partial(self._describe, carrier))
            packed.copier.run(self._source.memory, carrier.memory, Sums(len(base.dtypes)) if parcels else sums)
            _write(patches, arena.tensor, start)
            parcels.append(dataclasses.replace(packed.parcel, span=range(end)))
        digests, flags = sums.read()
        for dtypes in wanted:
            check_flags(flags, geometry.names, dtypes)
        for carrier, parcel in zip(self.carriers, parcels, strict=True):
            self._ship(carrier, parcel, True, deadline)
        self._seal(digests)
        self._report(end, end)

    def applied(self, update_id: str) -> None:
        self._base.update_id = update_id

    def _describe(self, carrier: Carrier) -> list[Packed]:
        whole = self._base.whole
        assert carrier.arena is not None
        layout = layout_of(whole, carrier.arena.id)
        windows = [layout_of(window.cuts, 0) for window in self._base.windows]
        layout.delta.CopyFrom(pb.Delta(buffer=carrier.arena.id, window_bytes=self._base.window_bytes, windows=windows))
        copier = Copier(self._source.geometry.moves(whole), self._source.memory, carrier.memory)
        return [Packed(copier, Parcel(layout, [carrier.arena], range(0), new_id()))]


def _cuts(geometry: Geometry, dtypes: Dtypes, chosen: Sequence[bool], ring: Ring) -> list[Cut]:
    cutter = Cutter(ring, tight=True)
    tensors = enumerate(zip(geometry.shapes, geometry.boxes, dtypes, strict=True))
    return [cut for index, tensor in tensors if chosen[index] for cut in cutter.cut(index, *tensor)]


def _size(patch: _Patch) -> int:
    return aligned(patch[0].nbytes + patch[1].nbytes)


@torch.inference_mode()
def _write(patches: Sequence[_Patch], arena: torch.Tensor, offset: int) -> None:
    table = []
    for values, gaps in patches:
        table.append((offset, len(values), len(gaps)))
        arena[offset : offset + values.nbytes].copy_(values)
        arena[offset + values.nbytes : offset + values.nbytes + len(gaps)].copy_(gaps)
        offset += _size((values, gaps))
    arena[: 24 * len(table)].copy_(torch.from_numpy(np.array(table, "<i8").reshape(-1).view(np.uint8)))
    if arena.device.type != "cpu":
        torch.get_device_module(arena.device).current_stream(arena.device).synchronize()
