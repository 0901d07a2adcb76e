"""Lets a connection update different adapters side by side. Each such update has an `Updater` to itself."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator

from omnictl.client.pending import PendingUpdate
from omnictl.client.requests import UpdateArguments
from omnictl.client.results import Report
from omnictl.client.updater import PreparedUpdate, Updater
from omnictl.deadline import Deadline


@dataclasses.dataclass(eq=False)
class _Reservation:
    """Records that an updater is in use, and for which adapter."""

    #: Empty for an update that nothing may overlap.
    adapter: str
    updater: Updater
    #: Set once the update has been left to the background.
    pending: PendingUpdate | None = None

    def excludes(self, adapter: str) -> bool:
        return not (adapter and self.adapter) or adapter == self.adapter


class UpdaterPool:
    """Gives each update an updater, and makes a further one when updates of different adapters overlap."""

    def __init__(self, first: Updater) -> None:
        """`first` runs every update that must not overlap another."""
        self._updaters = [first]
        self._reservations: list[_Reservation] = []
        self._lock = threading.RLock()

    def run(self, arguments: UpdateArguments) -> Report:
        with self._reserved(arguments) as (reservation, arguments):
            return reservation.updater.run(arguments)

    @contextlib.contextmanager
    def prepare(self, arguments: UpdateArguments) -> Iterator[PreparedUpdate]:
        with self._reserved(arguments) as (reservation, arguments), reservation.updater.prepare(arguments) as update:
            yield update

    def start(self, arguments: UpdateArguments, holder: object) -> PendingUpdate:
        with self._reserved(arguments) as (reservation, arguments):
            reservation.pending = reservation.updater.start(arguments, holder)
            return reservation.pending

    def wait_for_background(self, deadline: Deadline | None, adapter: str = "") -> None:
        """Waits for the background updates that an update of `adapter` must follow, or for all of them.

        Without a deadline, their own timeouts end the wait.
        """
        for reservation in self._open_reservations():
            if reservation.pending and reservation.excludes(adapter):
                reservation.pending._wait(deadline)

    def release_staging(self) -> None:
        for updater in self._updaters:
            updater.release_staging()

    def close(self) -> None:
        for updater in self._updaters:
            updater.close()

    @contextlib.contextmanager
    def _reserved(self, arguments: UpdateArguments) -> Iterator[tuple[_Reservation, UpdateArguments]]:
        """Reserves an updater for the block, and yields it with the arguments, whose timeout is what is left."""
        adapter = arguments.update.lora.name if self._is_one_process() else ""
        if any(reservation.pending and reservation.excludes(adapter) for reservation in self._open_reservations()):
            deadline = Deadline(arguments.seconds)
            self.wait_for_background(deadline, adapter)
            arguments = dataclasses.replace(arguments, seconds=deadline.left())
        with self._lock:
            reservation = _Reservation(adapter, self._choose(adapter))
            self._reservations.append(reservation)
        try:
            yield reservation, arguments
        finally:
            if reservation.pending is None:
                with self._lock:
                    self._reservations.remove(reservation)

    def _choose(self, adapter: str) -> Updater:
        """Picks an idle updater. If a running update excludes this one, it picks that update's, which refuses it."""
        first = self._updaters[0]
        reservations = self._open_reservations()
        if not adapter:
            return first
        if rivals := [reservation for reservation in reservations if reservation.excludes(adapter)]:
            return rivals[0].updater
        for updater in self._updaters:
            if all(reservation.updater is not updater for reservation in reservations):
                return updater
        updater = Updater(first.connections.sibling(), first.resident, group=None)
        self._updaters.append(updater)
        return updater

    def _open_reservations(self) -> list[_Reservation]:
        with self._lock:
            self._reservations = [
                reservation
                for reservation in self._reservations
                if not (reservation.pending and reservation.pending.done())
            ]
            return list(self._reservations)

    def _is_one_process(self) -> bool:
        """Whether updates may overlap. The ranks of a trainer must all take their updates in the same order."""
        distributed = sys.modules.get("torch.distributed")
        has_ranks = distributed and distributed.is_initialized() and distributed.get_world_size() > 1
        return self._updaters[0].group is None and not has_ranks
