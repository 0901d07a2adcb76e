"""Writes an update into the model. This runs on the engine's own thread, while no request does."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Set

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1.worker_pb2 import Written
from omnictl.plan.plan import Share
from omnictl.shim.engine import Options
from omnictl.tensors.copy import Copier, Move, Sums
from omnictl.tensors.inspect import check_flags
from omnictl.worker.delta import Delta
from omnictl.worker.files import Files
from omnictl.worker.offer import Bucket, Offer, malformed
from omnictl.worker.program import Program, target
from omnictl.worker.reload import Reloader
from omnictl.worker.supply import Supply

_log = logging.getLogger("omnictl")


class Write:
    def __init__(
        self, share: Share, supply: Supply, options: Options, infinite: Set[str], written: Written, *, closed: bool
    ) -> None:
        """`closed` says that the share has the whole manifest. `written` is filled in as the write goes on."""
        self.share, self._supply, self._options, self._written = share, supply, options, written
        self.closed = closed
        self._may_be_infinite, self._infinite = infinite, set[int]()
        self._reloader: Reloader | None = None
        self._read, self._predicted = _Tally(flags=not closed), _Tally(flags=False)
        self._elements = np.zeros(0, np.int64)

    def run(self, deadline: Deadline) -> tuple[np.ndarray, dict[int, torch.dtype]]:
        """Returns the digests of what it read, and the tensors that went through the engine's loader."""
        supply, plan = self._supply, self.share.plan
        if self.closed and not any(bucket.streamed for bucket in supply.first(deadline)):
            self._expect(deadline)  # the sender has then found every value fit to be written
        plan.synchronize()
        try:
            with plan.writing():
                while bucket := supply.next(deadline):
                    self._admit(bucket)
                    windows = Delta.of(bucket.offer, self.share).patched() if bucket.offer.delta else ()
                    for offer in itertools.chain([bucket.offer], windows):
                        self._apply(offer)
                    bucket.release()
                share = self.share
                check_complete(share, self._elements)
                share.message()  # refuses a layer that a stream has left half-filled
                if self._reloader:
                    self._reloader.finish()
                self._fill()
        finally:
            plan.synchronize()
        digests, flags = self._read.total(len(share.specs))
        check_flags(flags, share.names, share.dtypes)
        share.check_ties(digests)
        supply.confirm(digests, share.names)
        self._written.digests = digests.astype("<u8").tobytes()
        self._expect(deadline)
        reloaded = self._reloader.tensors if self._reloader else {}
        self._check_plan(reloaded)
        return digests, reloaded

    def _admit(self, bucket: Bucket) -> None:
        """Follows the manifest as a stream tells it, and refuses a bucket before any of it is written."""
        share = self.share
        if bucket.departs_at is not None:
            if bucket.departs_at > len(share.specs) or self._elements[bucket.departs_at :].any():
                raise malformed(f"it cannot depart from its manifest at tensor {bucket.departs_at}")
            share = self.share = Share(share.plan, share.component, share.specs[: bucket.departs_at])
            self.closed, self._written.changed, self._read.with_flags = False, True, True
            if self._reloader:
                self._reloader.follow(share, closed=False)
        if bucket.tensors and not self.closed:
            share.extend(bucket.tensors)
        self._infinite.update(bucket.infinite)
        if named := sorted(index for index in self._infinite if index < len(share.names)):
            share.plan.refuse_infinite([share.names[index] for index in named], self._may_be_infinite)
            self._infinite.difference_update(named)

    def _expect(self, deadline: Deadline) -> None:
        self._written.expected = self._supply.expected(deadline)
        if len(self._written.expected) != 8 * len(self.share.specs) and not isinstance(self._supply, Files):
            raise malformed("it has not one digest for each tensor")

    def _apply(self, offer: Offer) -> None:
        share, written = self.share, self._written
        program, count = Program.of(offer, share), len(share.specs)
        written.touched |= bool(program.replayed_bytes)
        program.copier.run(offer.memory, share.plan.live.memory, self._read.sums(count))
        if program.predictor:
            program.predictor.run(offer.memory, None, self._predicted.sums(count))
        if program.reloaded:
            self._reloader = self._reloader or Reloader(share, self._options, written, closed=self.closed)
            self._reloader.take(program.reloaded, offer)
        written.replayed_bytes += program.replayed_bytes
        written.reloaded_bytes += program.reloaded_bytes
        self._elements = _padded(self._elements, count) + _padded(program.reads, count)
        program.copier.wait()

    def _fill(self) -> None:
        """Constants never change, but a sleep may have discarded them."""
        live = self.share.plan.live
        for fill in (fill for routes in self.share.plan.models for fill in routes.fills):
            held = live.tensors[live.index[fill.landing.slot]].detach()
            if held.dtype == fill.landing.dtype:
                start = held.storage_offset() + fill.landing.offset // held.element_size()
                held.as_strided(fill.shape, fill.strides, start).fill_(fill.value)

    def _check_plan(self, reloaded: Iterable[int]) -> None:
        """A route is replayed only once the loader has been seen to leave exactly what the replay would have."""
        share, plan = self.share, self.share.plan
        trials = [(i, route) for i in reloaded for route in share.routes[i] if route.replayable and not route.checked]
        if not trials or not plan.live.follow():
            return
        moves = [
            Move(index, route.shape, *copy.box, target(plan, copy, copy.box), None, copy.landing.dtype)
            for index, route in trials
            for copy in route.copies
        ]
        sums = Sums(len(share.specs), flags=False)
        Copier(moves, plan.live.memory).run(plan.live.memory, None, sums)
        wrong = sums.read()[0] != self._predicted.total(len(share.specs))[0]
        for index, route in trials:
            route.checked, route.replayable = True, not wrong[index]
        plan.generation += 1
        if wrong.any():
            names = listing(share.names[index] for index in np.flatnonzero(wrong).tolist())
            _log.warning("the engine's loader does more than copy %s, so they will not be replayed", names)


def check_complete(share: Share, elements: np.ndarray) -> None:
    short = np.flatnonzero(_padded(elements, len(share.specs)) != share.reads())
    if len(short):
        names = listing(share.names[index] for index in short)
        raise Error(Reason.TRANSFER_FAILED, f"the shards of {names} do not add up to whole tensors")


class _Tally:
    """Sums for a manifest that may grow. They stay on the device until they are asked for."""

    def __init__(self, flags: bool) -> None:
        self.with_flags = flags
        self._sums: Sums | None = None
        self._count = 0
        self._digests, self._flags = np.zeros(0, np.uint64), np.zeros(0, np.uint8)

    def sums(self, count: int) -> Sums:
        if self._sums is None or count != self._count:
            self.total(count)
            self._sums, self._count = Sums(count, flags=self.with_flags), count
        return self._sums

    def total(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._digests, self._flags = _padded(self._digests, count), _padded(self._flags, count)
        if self._sums is not None:
            digests, flags = self._sums.read()
            self._digests += _padded(digests, count)
            self._flags |= _padded(flags, count)
            self._sums = None
        return self._digests, self._flags


def _padded(values: np.ndarray, count: int) -> np.ndarray:
    return (
        values[:count]
        if len(values) >= count
        else np.concatenate([values, np.zeros(count - len(values), values.dtype)])
    )
