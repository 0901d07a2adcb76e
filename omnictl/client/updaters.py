"""Lets a connection update different adapters side by side. Each such update has an `Updater` to itself."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator

from omnictl.client.pending import PendingUpdate
from omnictl.client.requests import Order
from omnictl.client.results import Report
from omnictl.client.updater import PreparedUpdate, Updater
from omnictl.deadline import Deadline


@dataclasses.dataclass(eq=False)
class _Claim:
    #: Empty for an update that nothing may overlap.
    adapter: str
    updater: Updater
    #: Set once the update has been left to the background.
    pending: PendingUpdate | None = None

    def excludes(self, adapter: str) -> bool:
        return not (adapter and self.adapter) or adapter == self.adapter


class Updaters:
    def __init__(self, first: Updater) -> None:
        """`first` does all that cannot overlap."""
        self._updaters = [first]
        self._claims: list[_Claim] = []
        self._lock = threading.RLock()

    def run(self, order: Order) -> Report:
        with self._claimed(order) as (claim, order):
            return claim.updater.run(order)

    @contextlib.contextmanager
    def prepare(self, order: Order) -> Iterator[PreparedUpdate]:
        with self._claimed(order) as (claim, order), claim.updater.prepare(order) as update:
            yield update

    def start(self, order: Order, holder: object) -> PendingUpdate:
        with self._claimed(order) as (claim, order):
            claim.pending = claim.updater.start(order, holder)
            return claim.pending

    def wait_for_background(self, deadline: Deadline | None, adapter: str = "") -> None:
        """For those that an update of `adapter` must follow, or for all. Without a deadline, their own end the wait."""
        for claim in self._open_claims():
            if claim.pending and claim.excludes(adapter):
                claim.pending._wait(deadline)

    def release_staging(self) -> None:
        for updater in self._updaters:
            updater.release_staging()

    def close(self) -> None:
        for updater in self._updaters:
            updater.close()

    @contextlib.contextmanager
    def _claimed(self, order: Order) -> Iterator[tuple[_Claim, Order]]:
        """Also gives the order with the time that it has left."""
        adapter = order.update.lora.name if self._is_one_process() else ""
        if any(claim.pending and claim.excludes(adapter) for claim in self._open_claims()):
            self.wait_for_background(deadline := Deadline(order.seconds), adapter)
            order = dataclasses.replace(order, seconds=deadline.left())
        with self._lock:
            claim = _Claim(adapter, self._choose(adapter))
            self._claims.append(claim)
        try:
            yield claim, order
        finally:
            if claim.pending is None:
                with self._lock:
                    self._claims.remove(claim)

    def _choose(self, adapter: str) -> Updater:
        """An updater that is busy with what this update must not overlap refuses it."""
        first, claims = self._updaters[0], self._open_claims()
        if not adapter:
            return first
        if rivals := [claim for claim in claims if claim.excludes(adapter)]:
            return rivals[0].updater
        if idle := [updater for updater in self._updaters if all(claim.updater is not updater for claim in claims)]:
            return idle[0]
        self._updaters.append(updater := Updater(first.connections.sibling(), first.resident, None))
        return updater

    def _open_claims(self) -> list[_Claim]:
        with self._lock:
            self._claims = [claim for claim in self._claims if not (claim.pending and claim.pending.done())]
            return list(self._claims)

    def _is_one_process(self) -> bool:
        """The ranks of a trainer must take their updates in one order, so theirs do not overlap."""
        distributed = sys.modules.get("torch.distributed")
        has_ranks = distributed and distributed.is_initialized() and distributed.get_world_size() > 1
        return self._updaters[0].group is None and not has_ranks
