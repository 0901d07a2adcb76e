"""Offers tensors that are all at hand: where they lie, staged whole, or a few buckets at a time.

Every value is read twice, and all first readings end before a second begins. If the two digests agree, the workers
have the source as it was at one moment.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.owner.base import Manifest, Terms, Transfer, changed, check_tensor
from omnictl.owner.layout import Form, Layout, Loan, Packing
from omnictl.owner.pieces import OwnShards
from omnictl.owner.staging import Staging
from omnictl.tensors.copy import INFINITE, Memory, Sums
from omnictl.tensors.inspect import check_flags
from omnictl.transport.base import Offer
from omnictl.v1.types_pb2 import TensorSpec

_KEPT_LAYOUTS = 4
#: A tensor whose storage has been freed has its offset for an address.
_LOWEST_SURE_ADDRESS = 1 << 40
_VERSION = operator.attrgetter("_version")


class MappingTransfer(Transfer):
    def __init__(
        self,
        source: Mapping[str, torch.Tensor] | OwnShards,
        component: str,
        recent: list[Layout],
        staging: Staging,
        resident: bool = False,
    ) -> None:
        """`recent` has the layouts of the connection's last updates. `resident` tensors stay allocated."""
        self._layout, self._memory = _recognise(source, component, recent)
        self._staging, self._resident = staging, resident
        self.device = self._layout.device
        self._versions = _versions(self._memory.tensors)
        self._digests = np.zeros(0, np.uint64)
        self._infinite: list[int] = []
        self._packing: Packing | None = None
        self._loaned: Offer | None = None
        self._posted, self._tried = 0, False
        self._unused_sums = Sums(0, flags=False)

    def start(self) -> Manifest:
        # Bytes that cross the bus are cast on the GPU afterwards, and lent ones by the workers.
        self.casts = not self._loan() and (self._layout.home == self._staging.device)
        return self._layout.manifest

    def stage(self, terms: Terms) -> None:
        staging, self._posted = self._staging, 0
        self._form = form = self._form_for(terms.wanted if self.casts else ())
        self._unplanned = () if terms.fingerprint else self._layout.manifest.specs
        self._loaned = None if self.casts else self._loan()
        self._packing = packing = None if self._loaned else self._pack(form)
        # Workers read nothing of a planned update before its seal, so they can be prepared while it is being checked.
        # That takes for granted that it has no infinity, which they must know of, and is not tried twice.
        early = bool(terms.fingerprint) and not (staging.carries or self._tried or self._layout.has_infinity)
        self._tried, self._infinite = True, []
        read = None if packing and packing.buckets[0].reader else self._read(form).fetch()
        if early:
            self._post_staged()
        if packing and read is None:
            read = self._stage_whole(packing).fetch()
        elif packing:  # a GPU fills the ring while the commit is on its way
            for number in range(packing.staged):
                self._pack_bucket(packing, number, in_background=early and staging.device.type != "cpu")
        else:
            staging.report(form.size, form.size)
        assert read is not None
        self._accept(*read(), terms)
        if early and self._infinite:
            raise Error(Reason.MANIFEST_UNKNOWN, "the workers have to be told of the source's infinities")
        staging.seal(self.digests())
        if not early:
            self._post_staged()
            staging.flush()

    def check_unchanged(self, *, thoroughly: bool) -> None:
        """The version counters show a step of the optimizer that has paused between the two readings."""
        if not thoroughly:
            return self._compare(_versions(self._memory.tensors), self._versions, self._layout.labels)
        if self._packing is None or self._posted < len(self._packing.buckets):
            pointers = list(map(torch.Tensor.data_ptr, self._memory.tensors))
            self._compare(pointers, self._memory.pointers.tolist(), self._layout.labels)
            self._compare(self._read(self._form).read()[0].tolist(), self._digests.tolist())
            if self._layout.scales:
                self._layout.scales.confirm()

    def finish(self) -> None:
        packing = self._packing
        while packing and self._posted < len(packing.buckets) and self._staging.listening():
            self._pack_bucket(packing, self._posted)
            self._post_next(packing)
        self._staging.flush()

    def digests(self) -> bytes:
        return self._digests.astype("<u8").tobytes()

    def content(self, *, read_on: bool) -> tuple[Sequence[TensorSpec], bytes]:
        return self._layout.manifest.specs, self.digests()

    def _form_for(self, wanted: tuple[tuple[int, ...], ...]) -> Form:
        return self._layout.forms.get(wanted) or self._layout.add_form(wanted, self._memory)

    def _loan(self) -> Offer | None:
        """Mapping a trainer's memory costs more than copying it, so it is lent only where it can stay mapped."""
        layout, staging, pointers = self._layout, self._staging, self._memory.pointers
        if not (self._resident and len(staging.transports) == 1 and layout.devices == {staging.device}):
            layout.loan = None
        elif staging.device.type == "cuda":
            frees = torch.cuda.memory_stats_as_nested_dict(staging.device)["segment"]["all"]["freed"]
            loan = layout.loan
            current = loan and loan.transport is staging.transports[0] and loan.frees == frees
            if not (loan and current and np.array_equal(loan.pointers, pointers)):
                layout.loan = Loan(staging.transports[0], pointers, frees, layout.lend(self._memory, staging))
        return layout.loan.offer if layout.loan else None

    def _pack(self, form: Form) -> Packing:
        staging = self._staging
        budget = staging.budget(form.size, self._layout.home)
        ring = staging.ring_for(form.size, budget)
        key = ring, staging.device, [way.name for way in staging.transports]
        if form.packing is None or form.packing[0] != key:
            form.packing = key, self._layout.pack(form, ring, budget, self._memory, staging)
        else:
            staging.hold(form.packing[1].ring, budget)
        return form.packing[1]

    def _read(self, form: Form) -> Sums:
        sums = Sums(len(form.dtypes))
        form.reader.run(self._memory, None, sums)
        return sums

    def _stage_whole(self, packing: Packing) -> Sums:
        """Packs one half while it reads the other, and then the reverse, so that a copy engine and the CPU overlap."""
        staging, buckets, count = self._staging, packing.buckets, len(self._layout.names)
        packed, read = Sums(count), Sums(count, flags=False)
        front, back = range(len(buckets) // 2), range(len(buckets) // 2, len(buckets))
        for to_pack, to_read in (front, back), (back, front):
            for number in to_pack:
                bucket = buckets[number]
                staging.claim(number)
                bucket.packer.run(self._memory, staging.memory, packed)
                if staging.carries:
                    staging.carry(number, bucket.offer, self._layout.manifest.specs, bucket.size, bucket.packer.wait)
                staging.report(bucket.size, packing.size)
            readers = [reader for number in to_read if (reader := buckets[number].reader)]
            for reader in readers:
                reader.run(self._memory, None, read)
            for copier in (*readers, *(buckets[number].packer for number in to_pack)):
                copier.wait()
        self._compare(packed.read()[0].tolist(), read.read()[0].tolist())
        return packed

    def _accept(self, digests: np.ndarray, flags: np.ndarray, terms: Terms) -> None:
        """Refuses values that no engine should get."""
        self._digests = digests
        for dtypes in terms.wanted or [()]:
            check_flags(flags, self._layout.names, dtypes)
        if self._layout.scales:
            self._layout.scales.confirm()
        self._infinite = np.flatnonzero(flags & INFINITE).tolist()
        self._layout.has_infinity = bool(self._infinite)

    def _pack_bucket(self, packing: Packing, number: int, *, in_background: bool = False) -> None:
        staging, bucket = self._staging, packing.buckets[number]
        staging.claim(number)
        bucket.packer.run(self._memory, staging.memory, self._unused_sums)
        specs = self._layout.manifest.specs
        staging.carry(number, bucket.offer, specs, bucket.size, bucket.packer.wait, in_background=in_background)
        staging.report(bucket.size, packing.size)

    def _post_staged(self) -> None:
        if self._loaned:
            self._staging.post(self._loaned, self._form.size, functools.partial(self._frame, 0, 1, 1))
        while self._packing and self._posted < self._packing.staged:
            self._post_next(self._packing)

    def _post_next(self, packing: Packing) -> None:
        number, self._posted = self._posted, self._posted + 1
        frame = functools.partial(self._frame, number, packing.staged, len(packing.buckets))
        self._staging.post(packing.buckets[number].offer, packing.buckets[number].size, frame)

    def _frame(self, number: int, staged: int, count: int) -> pb.Bucket:
        frame = pb.Bucket(last=number + 1 == count, more_staged=number + 1 < staged)
        if not number:
            frame.tensors.extend(self._unplanned)
            frame.infinite.extend(self._infinite)
        return frame

    def _compare(self, now: Sequence[int], before: Sequence[int], names: Sequence[str] = ()) -> None:
        """`names` defaults to the manifest's."""
        if now != before:
            raise changed([name for name, a, b in zip(names or self._layout.names, now, before, strict=True) if a != b])


def _recognise(
    source: Mapping[str, torch.Tensor] | OwnShards, component: str, recent: list[Layout]
) -> tuple[Layout, Memory]:
    if isinstance(source, OwnShards):
        names: tuple[str, ...] = ()
        values, placement = source.tensors, source.placement
    else:
        names, values, placement = tuple(source), list(source.values()), None
    found = None
    try:
        for layout in recent:
            same_names = (component, placement) == (layout.component, layout.placement) and names in ((), layout.names)
            same_names = same_names and len(values) == len(layout.labels)
            if same_names and ((layout.guard and layout.guard.check(*values)) or layout.alike(values)):
                found = layout
                break
    except (AttributeError, TypeError, RuntimeError):  # one is no dense tensor, which a new layout names
        pass
    found = found or Layout(values, names, placement, component)
    recent[:] = [found, *(layout for layout in recent if layout is not found)][:_KEPT_LAYOUTS]
    memory = Memory(values, list(map(torch.Tensor.data_ptr, values)))
    for index in np.flatnonzero(memory.pointers < _LOWEST_SURE_ADDRESS).tolist():
        check_tensor(found.labels[index], values[index])
    return found, memory


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:  # tensors that were made in inference mode have no counter
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
