"""Sends tensors that an iterator makes one by one. Each is copied before the next is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.deadline import Deadline
from omnictl.sender.carrier import Awaiting, Carrier
from omnictl.sender.cutting import Cut, Cutter, Ring, layout_of
from omnictl.sender.link import Parcel
from omnictl.sender.source import check_tensor
from omnictl.sender.transfer import Progress, Transfer
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Move, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import check_flags
from omnictl.v1.types_pb2 import TensorSpec


class _Bucket(NamedTuple):
    cuts: list[Cut]
    last: bool


class StreamTransfer(Transfer):
    """Creating it fills the budget. If that uses the iterator up, the update can be checked whole like any other."""

    def __init__(
        self,
        tensors: Iterable[tuple[str, torch.Tensor]],
        carriers: Sequence[Carrier],
        budget: int | None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(carriers, budget, progress)
        self._ring = Ring.within(budget := self._budget(carriers))
        self._arenas = [carrier.room(self._ring.size, budget) for carrier in carriers]
        self.specs: list[TensorSpec] = []
        self._digests: list[int] = []
        self._announced = self._sent = self._sent_bytes = 0
        self._buckets = self._fill(tensors)
        self._held = [next(self._buckets)]
        while not self._held[-1].last and len(self._held) < self._ring.slots:
            self._held.append(next(self._buckets))
        #: Whether `specs` is the whole manifest from the start.
        self.closed = self._held[-1].last
        self._ended = False

    def stage(self, wanted: Sequence[Sequence[int]], awaiting: Awaiting, deadline: Deadline) -> None:
        if self.closed:
            self._announced = len(self.specs)
            self._send(_Bucket([cut for bucket in self._held for cut in bucket.cuts], True), deadline, wanted)
        else:
            for bucket in self._held:
                self._send(bucket, deadline)

    def finish(self, awaiting: Awaiting, deadline: Deadline) -> None:
        while not self._ended and self._heard():
            for carrier in self.carriers:
                carrier.wait(self._sent + 1 - self._ring.slots, awaiting, deadline)
            self._send(next(self._buckets), deadline)

    def _fill(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[_Bucket]:
        """It pauses before it writes into the next slot."""
        cutter, seen = Cutter(self._ring, tight=True), set()
        cuts: list[Cut] = []
        for index, (name, tensor) in enumerate(tensors):
            check_tensor(name, tensor)
            if name in seen:
                raise manifests.duplicates([name])
            seen.add(name)
            shape = tuple(tensor.shape)
            self.specs.append(TensorSpec(name=name, dtype=to_wire(tensor.dtype, name), shape=shape))
            self._digests.append(0)
            for cut in cutter.cut(index, shape, Box.whole(shape), tensor.dtype):
                if cuts and cut.bucket != cuts[-1].bucket:
                    yield _Bucket(cuts, False)
                    cuts = []
                cuts.append(cut)
                self._copy(tensor.detach(), cut)
        yield _Bucket(cuts, True)

    def _copy(self, tensor: torch.Tensor, cut: Cut) -> None:
        part = tensor if cut.box.extent == cut.shape else tensor[cut.box.slices()]
        for arena in self._arenas if cut.box.size else ():
            arena.reserve(cut.offset, cut.end)
            with torch.inference_mode():
                arena.tensor[cut.offset : cut.end].view(cut.dtype).view(cut.box.extent).copy_(part)

    def _send(self, bucket: _Bucket, deadline: Deadline, wanted: Sequence[Sequence[int]] = ()) -> None:
        cuts = bucket.cuts
        self._check(cuts, wanted)
        for carrier in self.carriers:
            if carrier.device.type != "cpu":
                torch.get_device_module(carrier.device).current_stream(carrier.device).synchronize()
        if bucket.last:
            self._seal(np.array(self._digests, np.uint64))
        span = range(cuts[0].offset, max(cut.end for cut in cuts)) if cuts else range(0)
        named = len(self.specs) if bucket.last else cuts[-1].tensor + 1
        for carrier, arena in zip(self.carriers, self._arenas, strict=True):
            parcel = Parcel(layout_of(cuts, arena.id), [arena], span)
            self._ship(carrier, parcel, bucket.last, deadline, self.specs[self._announced : named])
        self._announced, self._ended = named, bucket.last
        self._sent, self._sent_bytes = self._sent + 1, self._sent_bytes + len(span)
        self._report(self._sent_bytes, self._sent_bytes if bucket.last else None)

    def _check(self, cuts: Sequence[Cut], wanted: Sequence[Sequence[int]]) -> None:
        first, end = (cuts[0].tensor, cuts[-1].tensor + 1) if cuts else (0, 0)
        memory, sums = self.carriers[0].memory, Sums(end - first)
        moves = [Move(it.tensor - first, it.shape, *it.box, it.region(), None, it.dtype) for it in cuts]
        Copier(moves, memory).run(memory, None, sums)
        digests, flags = sums.read()
        for dtypes in wanted or [()]:
            check_flags(flags, [spec.name for spec in self.specs[first:end]], dtypes)
        for index, digest in enumerate(digests.tolist(), first):
            self._digests[index] = (self._digests[index] + digest) % 2**64
