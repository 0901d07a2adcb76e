"""Sends tensors that are all at hand: borrowed where they are, staged in an arena, or streamed through two slots."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from omnictl.deadline import Deadline
from omnictl.sender.carrier import Awaiting, Carrier, Packed
from omnictl.sender.cutting import ALIGNMENT, Cutter, Ring, layout_of
from omnictl.sender.link import Parcel
from omnictl.sender.source import Dtypes, Source, changed
from omnictl.sender.transfer import Progress, Transfer
from omnictl.tensors.copy import Copier, Sums
from omnictl.tensors.dtypes import from_wire
from omnictl.tensors.inspect import check_flags
from omnictl.transport.buffer import new_id


class WholeTransfer(Transfer):
    def __init__(
        self,
        source: Source,
        carriers: Sequence[Carrier],
        budget: int | None,
        progress: Progress | None = None,
        *,
        planned: bool = True,
    ) -> None:
        """Unless `planned`, the workers learn the manifest from the first bucket, and copy what they get."""
        super().__init__(carriers, budget, progress)
        self._source, self._planned = source, planned
        self._dtypes = source.geometry.dtypes
        self._digests = np.zeros(0, np.uint64)
        self._borrowed = False
        self._packings: dict[Carrier, list[Packed]] = {}
        self._buckets = self._sent = self._sent_bytes = 0
        self._unused_sums = Sums(0, flags=False)

    def stage(self, wanted: Sequence[Sequence[int]], awaiting: Awaiting, deadline: Deadline) -> None:
        source = self._source
        loans = {it: parcel for it in self.carriers if self._planned and (parcel := it.borrow(source))}
        packers = [carrier for carrier in self.carriers if carrier not in loans]
        self._borrowed = bool(loans)
        if not loans:  # the ranks of a replica must all see the same dtypes, or their digests would not add up
            self._dtypes = narrowest(self._dtypes, tuple(map(tuple, wanted)))
        size = source.geometry.size(self._dtypes)
        relays = [it for it in packers if self._planned and it.relays(size, self._asked_budget)]
        packers = [carrier for carrier in packers if carrier not in relays]
        staged = bool(packers) and self._compile(packers, digesting=not loans and not relays)
        sums = Sums(len(self._dtypes)) if staged or relays else source.read(self._dtypes)
        for carrier in relays:
            digests = sums if carrier is relays[0] else None
            report = functools.partial(self._report, total=size) if digests and not packers else lambda _done: None
            loans[carrier] = carrier.relay(source, self._dtypes, digests, report, awaiting, deadline)
        for carrier, parcel in loans.items():  # nothing is written before the seal, so this may overlap the check
            self._ship(carrier, parcel, True, deadline)
        if staged:
            self._pack(0, sums)
        self._digests, flags = sums.read()
        for dtypes in wanted or [()]:
            check_flags(flags, source.geometry.names, dtypes)
        self._seal(self._digests)
        while self._sent < min(self._buckets, 2):
            self._send_next(deadline, packed=staged)
        if not packers:
            self._report(size, size)

    def check_unchanged(self) -> None:
        if self._borrowed or self._sent < self._buckets:
            self._source.check_in_place()
            differing = np.flatnonzero(self._source.read(self._dtypes).read()[0] != self._digests)
            if len(differing):
                raise changed([self._source.geometry.names[index] for index in differing])

    def finish(self, awaiting: Awaiting, deadline: Deadline) -> None:
        while self._sent < self._buckets and self._heard():
            for carrier in self._packings:
                carrier.wait(self._sent - 1, awaiting, deadline)
            self._send_next(deadline)

    def _compile(self, carriers: Sequence[Carrier], *, digesting: bool) -> bool:
        """True if there is one bucket, and packing it gives the digests too."""
        geometry, budget = self._source.geometry, self._budget(carriers)
        size = max(ALIGNMENT, geometry.size(self._dtypes))
        ring = Ring(size, 1) if size <= budget else Ring.within(budget, 2)
        digesting = digesting and ring.slots == 1
        for carrier in carriers:
            carrier.room(ring.size, budget).reserve(0, ring.size)
            digests = digesting and not self._packings
            compile_it = functools.partial(self._packing, carrier, ring, digests)
            self._packings[carrier] = carrier.packing((geometry, self._dtypes, ring, digests), compile_it)
            self._buckets = len(self._packings[carrier])
        return digesting

    def _packing(self, carrier: Carrier, ring: Ring, digests: bool) -> list[Packed]:
        geometry, cutter, arena = self._source.geometry, Cutter(ring, tight=False), carrier.arena
        assert arena is not None
        tensors = enumerate(zip(geometry.shapes, geometry.boxes, self._dtypes, strict=True))
        cuts = [cut for index, tensor in tensors for cut in cutter.cut(index, *tensor)]
        packing = []
        for bucket in [list(group) for _, group in itertools.groupby(cuts, lambda cut: cut.bucket)] or [[]]:
            moves = geometry.moves(bucket, digests=digests)
            span = range(bucket[0].offset, max(cut.end for cut in bucket)) if bucket else range(0)
            parcel = Parcel(layout_of(bucket, arena.id), [arena], span, new_id())
            packing.append(Packed(Copier(moves, self._source.memory, carrier.memory), parcel))
        return packing

    def _pack(self, bucket: int, sums: Sums) -> None:
        if self._source.checkpoint:
            self._source.checkpoint.check_unchanged()
        for carrier, packing in self._packings.items():
            packing[bucket].copier.run(self._source.memory, carrier.memory, sums)
        for packing in self._packings.values():
            packing[bucket].copier.wait()

    def _send_next(self, deadline: Deadline, packed: bool = False) -> None:
        geometry, bucket = self._source.geometry, self._sent
        if not packed:
            self._pack(bucket, self._unused_sums)
        self._sent += 1
        last, specs = self._sent == self._buckets, () if self._planned or bucket else geometry.specs
        for carrier, packing in self._packings.items():
            self._ship(carrier, parcel := packing[bucket].parcel, last, deadline, specs)
        total = geometry.size(self._dtypes)
        self._sent_bytes = total if last else self._sent_bytes + len(parcel.span)
        self._report(self._sent_bytes, total)


@functools.lru_cache(maxsize=8)
def narrowest(dtypes: Dtypes, wanted: tuple[tuple[int, ...], ...]) -> Dtypes:
    """Casts at the sender where that saves bytes and every engine would make the same cast."""
    return tuple(
        cast if len(set(answers)) == 1 and (cast := from_wire(answers[0])).itemsize < dtype.itemsize else dtype
        for dtype, *answers in zip(dtypes, *wanted, strict=True)
    )
