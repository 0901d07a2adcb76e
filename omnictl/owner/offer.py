"""Offers the tensors of a mapping: where they lie, staged whole, or a few buckets at a time.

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
from omnictl.owner.base import Manifest, Requirements, Transfer, changed, check_tensor
from omnictl.owner.layout import Layout, Loan, Packing, WireFormat
from omnictl.owner.pieces import OwnShards
from omnictl.owner.staging import Staging
from omnictl.recent import Recent
from omnictl.tensors.copy import INFINITE, Memory, Sums
from omnictl.tensors.inspect import check_flags
from omnictl.transport.base import Offer
from omnictl.v1.types_pb2 import TensorSpec

#: A tensor whose storage has been freed has its offset for an address.
_LOWEST_SURE_ADDRESS = 1 << 40
_VERSION = operator.attrgetter("_version")


class MappingTransfer(Transfer):
    """The transfer of tensors that all exist at once, and can be read again."""

    def __init__(
        self,
        source: Mapping[str, torch.Tensor] | OwnShards,
        component: str,
        recent: Recent[int, Layout],
        staging: Staging,
        resident: bool = False,
    ) -> None:
        """`recent` has the layouts of the connection's last updates. `resident` tensors stay allocated."""
        self._layout, self._memory = _recognise(source, component, recent)
        self._staging = staging
        self._resident = resident
        self.device = self._layout.device
        self._versions = _versions(self._memory.tensors)
        self._digests = np.zeros(0, np.uint64)
        self._infinite: list[int] = []
        self._packing: Packing | None = None
        self._loaned: Offer | None = None
        self._posted = 0
        self._tried = False
        self._unused_sums = Sums(0, flags=False)

    def start(self) -> Manifest:
        # Bytes that cross the bus are cast on the GPU afterwards, and lent ones by the workers.
        self.casts = not self._loan() and (self._layout.home == self._staging.device)
        return self._layout.manifest

    def stage(self, requirements: Requirements) -> None:
        staging = self._staging
        self._posted = 0
        self._wire_format = wire_format = self._wire_format_for(requirements.wanted if self.casts else ())
        self._unplanned = () if requirements.fingerprint else self._layout.manifest.specs
        self._loaned = None if self.casts else self._loan()
        self._packing = packing = None if self._loaned else self._pack(wire_format)
        # Workers read nothing of a planned update before its seal, so they can be prepared while it is being checked.
        # Posting early assumes that there is no infinity, which the workers must know of, so only a first try does it.
        early = bool(requirements.fingerprint) and not (staging.carries or self._tried or self._layout.has_infinity)
        self._tried = True
        self._infinite = []
        read = None if packing and packing.buckets[0].reader else self._read(wire_format).fetch()
        if early:
            self._post_staged()
        if packing and read is None:
            read = self._stage_whole(packing).fetch()
        elif packing:  # a GPU fills the ring while the commit is on its way
            for number in range(packing.staged):
                self._pack_bucket(packing, number, in_background=early and staging.device.type != "cpu")
        else:
            staging.report(wire_format.size, wire_format.size)
        assert read is not None
        self._accept(*read(), requirements)
        if early and self._infinite:
            raise Error(Reason.MANIFEST_UNKNOWN, "the workers have to be told of the source's infinities")
        staging.seal(self.digests())
        if not early:
            self._post_staged()
            staging.flush()

    def check_unchanged(self, *, thoroughly: bool) -> None:
        """The quick check reads torch's version counters, which show an optimizer step that has paused between the two
        readings.
        """
        if not thoroughly:
            return self._compare(_versions(self._memory.tensors), self._versions, self._layout.labels)
        if self._packing is None or self._posted < len(self._packing.buckets):
            pointers = list(map(torch.Tensor.data_ptr, self._memory.tensors))
            self._compare(pointers, self._memory.pointers.tolist(), self._layout.labels)
            self._compare(self._read(self._wire_format).read()[0].tolist(), self._digests.tolist())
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

    def _wire_format_for(self, wanted: tuple[tuple[int, ...], ...]) -> WireFormat:
        return self._layout.wire_formats.get(wanted) or self._layout.add_wire_format(wanted, self._memory)

    def _loan(self) -> Offer | None:
        """Offers the trainer's own memory, or returns None.

        Mapping that memory costs more than copying it, so it is lent only where it can stay mapped.
        """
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

    def _pack(self, wire_format: WireFormat) -> Packing:
        staging = self._staging
        budget = staging.budget(wire_format.size, self._layout.home)
        ring = staging.ring_for(wire_format.size, budget)
        key = ring, staging.device, [transport.name for transport in staging.transports]
        if wire_format.packing is None or wire_format.packing[0] != key:
            wire_format.packing = key, self._layout.pack(wire_format, ring, budget, self._memory, staging)
        else:
            staging.hold(wire_format.packing[1].ring, budget)
        return wire_format.packing[1]

    def _read(self, wire_format: WireFormat) -> Sums:
        sums = Sums(len(wire_format.dtypes))
        wire_format.reader.run(self._memory, None, sums)
        return sums

    def _stage_whole(self, packing: Packing) -> Sums:
        """Packs one half while it reads the other, and then the reverse, so that a copy engine and the CPU overlap."""
        staging = self._staging
        buckets = packing.buckets
        packed = Sums(len(self._layout.names))
        read = Sums(len(self._layout.names), flags=False)
        front = range(len(buckets) // 2)
        back = range(len(buckets) // 2, len(buckets))
        for to_pack, to_read in (front, back), (back, front):
            for number in to_pack:
                bucket = buckets[number]
                staging.claim(number)
                bucket.packer.run(self._memory, staging.memory, packed)
                if staging.carries:
                    staging.carry(number, bucket.offer, self._layout.manifest.specs, bucket.size, bucket.packer.wait)
                staging.report(bucket.size, packing.size)
            readers = list(filter(None, (buckets[number].reader for number in to_read)))
            for reader in readers:
                reader.run(self._memory, None, read)
            for copier in (*readers, *(buckets[number].packer for number in to_pack)):
                copier.wait()
        self._compare(packed.read()[0].tolist(), read.read()[0].tolist())
        return packed

    def _accept(self, digests: np.ndarray, flags: np.ndarray, requirements: Requirements) -> None:
        """Keeps the digests, and refuses values that no engine should get."""
        self._digests = digests
        for dtypes in requirements.wanted or [()]:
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
            self._staging.post(self._loaned, self._wire_format.size, functools.partial(self._frame, 0, 1, 1))
        while self._packing and self._posted < self._packing.staged:
            self._post_next(self._packing)

    def _post_next(self, packing: Packing) -> None:
        number = self._posted
        self._posted += 1
        frame = functools.partial(self._frame, number, packing.staged, len(packing.buckets))
        self._staging.post(packing.buckets[number].offer, packing.buckets[number].size, frame)

    def _frame(self, number: int, staged: int, count: int) -> pb.Bucket:
        frame = pb.Bucket(last=number + 1 == count, more_staged=number + 1 < staged)
        if not number:
            frame.tensors.extend(self._unplanned)
            frame.infinite.extend(self._infinite)
        return frame

    def _compare(self, now: Sequence[int], before: Sequence[int], names: Sequence[str] = ()) -> None:
        """Raises SOURCE_CHANGED for the tensors whose numbers differ. `names` defaults to the manifest's."""
        if now != before:
            readings = zip(names or self._layout.names, now, before, strict=True)
            raise changed([name for name, new, old in readings if new != old])


def _recognise(
    source: Mapping[str, torch.Tensor] | OwnShards, component: str, recent: Recent[int, Layout]
) -> tuple[Layout, Memory]:
    """Finds the source's layout among the recent ones, or makes it. Returns it with the tensors' addresses."""
    if isinstance(source, OwnShards):
        names: tuple[str, ...] = ()
        values = source.tensors
        placement = source.placement
    else:
        names = tuple(source)
        values = list(source.values())
        placement = None
    found = None
    try:
        for layout in reversed(recent.values()):
            same_names = (component, placement) == (layout.component, layout.placement) and names in ((), layout.names)
            same_names = same_names and len(values) == len(layout.labels)
            if same_names and ((layout.guard and layout.guard.check(*values)) or layout.alike(values)):
                found = layout
                break
    except (AttributeError, TypeError, RuntimeError):  # a value is no dense tensor, and a new layout says which
        pass
    found = found or Layout(values, names, placement, component)
    recent[id(found)] = found
    memory = Memory(values, list(map(torch.Tensor.data_ptr, values)))
    for index in np.flatnonzero(memory.pointers < _LOWEST_SURE_ADDRESS).tolist():
        check_tensor(found.labels[index], values[index])
    return found, memory


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:  # tensors that were made in inference mode have no counter
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
