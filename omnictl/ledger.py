"""Decides whose record is the fleet's, for the record's keeper: a gateway, or a client's connection."""

from __future__ import annotations

import collections
import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from omnictl.deadline import Deadline
from omnictl.fanout import Call, wait
from omnictl.internal.v1.member_pb2 import Part, Record, Stamp
from omnictl.record import GATEWAY, copy_of, order, without_adapter
from omnictl.v1.types_pb2 import Lora

_REMEMBERED = 1024


class Report(NamedTuple):
    """One replica's copy of the record, and whether the replica holds what that says."""

    record: Record
    holds: bool


class Ledger:
    """One keeper's view of its fleet. It follows other writers that address the whole fleet, and no others."""

    def __init__(self, size: int, *, gateway: bool = False) -> None:
        #: How many replicas the fleet has, reachable or not.
        self.size = size
        self.gateway = gateway
        self.record = Record()
        #: The incarnations that have been seen with `record`.
        self.confirmed: frozenset[str] = frozenset()
        #: The ids of this keeper's latest updates, whatever became of them.
        self.sent: collections.deque[str] = collections.deque(maxlen=_REMEMBERED)
        self._has_written = False
        self._lock = threading.Lock()
        self._turn = Call().settle()

    @property
    def width(self) -> int:
        return GATEWAY if self.gateway else self.size

    @property
    def in_charge(self) -> bool:
        """Whether this keeper tells replicas that they are behind. A connection does so once it has updated them."""
        return self._has_written or (self.gateway and bool(self.record.stamp.run))

    def await_turn(self, turn: Call, deadline: Deadline) -> None:
        """Holds back this keeper's other commits until `turn` ends. They may reach no replica in common."""
        while True:
            with self._lock:
                if self._turn.done() or self._turn is turn:
                    self._turn = turn
                    return
            deadline.check("the update of another adapter to be committed")
            wait([self._turn], deadline.left())

    def applied(self, record: Record, incarnations: Iterable[str]) -> None:
        """Takes the record that one of this keeper's own updates has made."""
        with self._lock:
            self._has_written = True
            stamp, ours = record.stamp, self.record.stamp
            # After a retry, a replica's record may differ from this one only by a removal that was its own.
            its_own = stamp.serial == ours.serial and stamp.removals > ours.removals and stamp.width < self.size
            if order(stamp) >= order(ours) and not its_own:
                self._adopt(record)
                self.confirmed = frozenset(incarnations)

    def removed(self, lora: Lora) -> None:
        """Enters this keeper's removal of an adapter, unless the name has been given to another adapter meanwhile."""
        with self._lock:
            if self.in_charge and lora in self.record.loras:
                self._adopt(without_adapter(self.record, lora.name, self.width))

    def learn(self, reports: Mapping[str, Report], seen: tuple[Record, frozenset[str]]) -> None:
        """Adopts a replica's record, if this keeper has none of its own or that one replaces it.

        `reports` is by incarnation. `seen` has `record` and `confirmed` from before the replicas were asked.
        """
        with self._lock:
            if not self.in_charge:
                if reports:
                    self._adopt(self._elect(list(reports.values())))
            elif any(report.record.stamp != self.record.stamp for report in reports.values()):
                confirmed = seen[1] if seen[0] is self.record else frozenset()
                later = [
                    report.record
                    for incarnation, report in reports.items()
                    if self._replaces(report.record, incarnation in confirmed, list(reports.values()))
                ]
                if later:
                    self._adopt(max(later, key=lambda record: order(record.stamp)))
        self.confirm(reports)

    def confirm(self, reports: Mapping[str, Report]) -> None:
        """Notes the replicas that have this keeper's record."""
        with self._lock:
            stamp = self.record.stamp
            self.confirmed |= {incarnation for incarnation, report in reports.items() if report.record.stamp == stamp}

    def _adopt(self, record: Record) -> None:
        if record.stamp.width < self.width or not record.stamp.run:
            record = copy_of(record)
            record.stamp.width = max(record.stamp.width, self.width)
            record.stamp.run = record.stamp.run or uuid.uuid4().hex
        self.record = record
        self.confirmed = frozenset()

    def _elect(self, reports: Sequence[Report]) -> Record:
        """Chooses a new keeper's first record.

        That is the latest one that reached the whole fleet, of the run that most replicas belong to.
        """
        runs = collections.Counter(report.record.stamp.run for report in reports)

        def standing(record: Record) -> tuple[object, ...]:
            stamp = record.stamp
            majority = 2 * sum(report.record.stamp == stamp for report in reports) > self.size
            whole = self._is_whole(record, reports) or (majority and not self.gateway)
            return bool(stamp.serial or stamp.width == GATEWAY), runs[stamp.run], whole, order(stamp), stamp.width

        distinct = {report.record.SerializeToString(): report.record for report in reports}
        record = max(distinct.values(), key=standing)
        if self.gateway or all(report.record.stamp == record.stamp for report in reports):
            return record
        # Replicas that were given different adapters one by one do not lose them to a connection that is new.
        record = copy_of(record)
        shared = list(record.loras)
        if self._is_whole(record, reports):  # A replica that has only missed the last change has nothing of its own.
            reports = [report for report in reports if not self._precedes(report.record.stamp, record.stamp)]
        else:
            shared = [lora for lora in shared if all(lora in report.record.loras for report in reports)]
        names = {name for report in reports for name in _adapter_names(report.record)}
        del record.loras[:]
        record.loras.extend(shared)
        record.local_loras[:] = sorted(names - {lora.name for lora in shared})
        return record

    def _precedes(self, stamp: Stamp, later: Stamp) -> bool:
        return stamp.run == later.run and stamp.width >= self.size and order(stamp) < order(later)

    def _replaces(self, record: Record, confirmed: bool, reports: Sequence[Report]) -> bool:
        """Whether a replica's `record` is to replace this keeper's.

        `confirmed` says that the replica with `record` has gone on to it from this keeper's.
        """
        stamp, ours = record.stamp, self.record.stamp
        if confirmed and stamp.width > ours.width:  # this keeper has changed part of a larger fleet
            return True
        if order(stamp) <= order(ours) or not self._is_whole(record, reports):
            return False
        if confirmed or stamp.run == ours.run:
            return True
        theirs = sum(report.record.stamp.run == stamp.run for report in reports)
        if self._has_written:
            return theirs >= self.size
        return not ours.serial or theirs >= sum(holds and other.stamp.run == ours.run for other, holds in reports)

    def _is_whole(self, record: Record, reports: Sequence[Report]) -> bool:
        """Whether the change was meant for the whole fleet, or has reached it one replica at a time."""
        if record.stamp.width >= self.size:
            return True
        alike = sum(_same_change(record, report.record) for report in reports)
        return bool(record.stamp.update_id) and alike >= self.size


def _same_change(one: Record, other: Record) -> bool:
    """Whether one change has made both. Two runs may have given one id to different contents."""
    if (one.stamp.update_id, one.stamp.removals) != (other.stamp.update_id, other.stamp.removals):
        return False
    ours, theirs = _last_written(one), _last_written(other)
    if ours.path and theirs.path and ours.engine != theirs.engine:  # each reads only what it needs of the files
        return ours.path == theirs.path
    return not (ours.digest and theirs.digest) or ours.digest == theirs.digest


def _last_written(record: Record) -> Part:
    """What the record's own update brought: weights, or an adapter of which only the digest counts."""
    for lora in record.loras:
        if lora.update_id == record.stamp.update_id:
            return Part(digest=lora.digest)
    return record.parts[-1] if record.parts else Part()


def _adapter_names(record: Record) -> list[str]:
    return [*record.local_loras, *(lora.name for lora in record.loras)]
