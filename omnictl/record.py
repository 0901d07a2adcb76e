"""The record of what a fleet holds. A replica is behind exactly when it holds something else than its record says.

Whoever writes to a fleet, a gateway or a client's connection, keeps the record in a `Ledger`. Each update carries it
to the replicas, and `members.py` brings it to those that took no part. Nothing stores it but the replicas' copies.
"""

from __future__ import annotations

import collections
import hashlib
import threading
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Call, wait
from omnictl.internal.v1.member_pb2 import Part, Record, Stamp, Terms
from omnictl.v1.types_pb2 import Lora
from omnictl.v1.weight_service_pb2 import Update

#: The width of a gateway's records. It speaks for its whole fleet, however many replicas that has at the time.
GATEWAY = 2**32 - 1
LAST_VERSION = 2**63 - 2
_REMEMBERED = 1024

Opaque = TypeVar("Opaque", Record, Terms)


def parse(kind: type[Opaque], data: bytes) -> Opaque:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Error(Reason.INVALID_ARGUMENT, "the fleet's record is malformed; leave it out") from None


def order(stamp: Stamp) -> tuple[int, int]:
    return stamp.serial, stamp.removals


def next_stamp(record: Record, update_id: str, width: int, above: int = 0) -> Stamp:
    serial = max(record.stamp.serial + 1, above + 1, time.time_ns())
    return Stamp(run=record.stamp.run or uuid.uuid4().hex, serial=serial, width=width, update_id=update_id)


def current(record: Record, update: Update) -> Record | Lora:
    """The version and the update id of what `update` would replace. The id is empty if no update has made it."""
    if not update.HasField("lora"):
        return record
    return next((lora for lora in record.loras if lora.name == update.lora.name), Lora())


def digest_of(record: Record, update: Update) -> int:
    """Of the content that `current` names. 0 after a rollback, which has none."""
    entry = current(record, update)
    if isinstance(entry, Lora):
        return entry.digest
    return record.parts[-1].digest if record.parts and not update.previous else 0


def serials(parts: Iterable[Part]) -> list[int]:
    return [part.serial for part in parts]


def read_other_files(one: Record, other: Record) -> bool:
    """Whether two replicas have applied one update, and got different weights from its path."""
    alike = one.stamp.serial == other.stamp.serial and one.parts and other.parts
    return bool(alike and not _same_content(one.parts[-1], other.parts[-1]))


def merged(made: Sequence[Record]) -> Record:
    """Of the records that replicas have made of one update, the one to keep."""
    record = max(made, key=lambda record: (record.stamp.serial, record.stamp.width, record.stamp.removals))
    if record.parts and record.parts[-1].path and len(made) > 1:
        record = _copy(record)
        parts = [other.parts[-1] for other in [*made, record] if other.parts]
        record.parts[-1].engine_digests.update({part.engine: part.digest for part in parts})
    return record


def version_after(version: int | None, update: Update, asked: int | None) -> int:
    """`version` is the present one, or None before the first update."""
    if asked is None:
        return (version or 0) + 1
    if version is not None and asked <= version and not update.rewind:
        raise Error(
            Reason.STALE_VERSION,
            f"version {asked} is not above the fleet's {version}; leave it out, or pass rewind=True to go back",
        )
    return asked


# How a record changes. A record is never changed in place, so any thread may read one.


def with_weights(base: Record, stamp: Stamp, version: int, part: Part | None) -> Record:
    """`part` is None for a rollback."""
    if part is None:
        parts = list(base.previous)
    elif part.tensors:
        parts = [*_without(base.parts, part.tensors), part]
    else:
        parts = [part]
    return Record(
        stamp=stamp,
        version=version,
        update_id=stamp.update_id,
        parts=parts,
        previous=base.parts,
        loras=base.loras,
        local_loras=base.local_loras,
    )


def with_adapter(base: Record, stamp: Stamp, lora: Lora) -> Record:
    record = _without_name(base, lora.name)
    record.stamp.CopyFrom(stamp)
    record.loras.append(lora)
    return record


def without_adapter(base: Record, name: str, width: int) -> Record:
    """A removal takes no lease. It keeps the serial, so that it cannot outrank an update which it overlaps."""
    record = _without_name(base, name)
    if len(record.loras) == len(base.loras):
        return base
    record.stamp.removals += 1
    record.stamp.width = min(width, base.stamp.width)
    return record


def after_missed(base: Record, update: Update, width: int, names: Iterable[str] = ()) -> Record:
    """After an update that other replicas applied, as told by a writer without a record. Its content is unknown."""
    present = current(base, update)
    if present.update_id == update.update_id or (present.version > update.version and not update.rewind):
        return base
    stamp = next_stamp(base, update.update_id, width)
    if update.HasField("lora"):
        lora = Lora(
            name=update.lora.name, version=update.version, update_id=stamp.update_id, component=update.component
        )
        return with_adapter(base, stamp, lora)
    hashes = name_hashes(names) if update.component else b""
    return with_weights(base, stamp, update.version, Part(serial=stamp.serial, tensors=hashes))


def name_hashes(names: Iterable[str]) -> bytes:
    return b"".join(sorted(map(_hash, names)))


def _hash(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=8).digest()


def _split(hashes: bytes) -> set[bytes]:
    return {hashes[start : start + 8] for start in range(0, len(hashes), 8)}


def _without(parts: Sequence[Part], hashes: bytes) -> list[Part]:
    """The parts of which a write of `hashes` leaves something."""
    others = [part for part in parts if part.tensors != hashes]
    if not any(part.tensors for part in others):
        return others
    left, covered = [], _split(hashes)
    for part in reversed(others):
        own = _split(part.tensors)
        if not (own and own <= covered):
            left.append(part)
        covered |= own
    return left[::-1]


def _without_name(base: Record, name: str) -> Record:
    record = _copy(base)
    del record.loras[:], record.local_loras[:]
    record.loras.extend(lora for lora in base.loras if lora.name != name)
    record.local_loras.extend(other for other in base.local_loras if other != name)
    return record


def _copy(base: Record) -> Record:
    record = Record()
    record.CopyFrom(base)
    return record


# What a replica holds, and how that differs from a record


class Held(NamedTuple):
    """A part as one replica has it."""

    update_id: str
    part: Part
    #: The tensors that the update wrote, and those of them that no later one has.
    written: Set[str]
    names: Set[str]


def overwritten(held: Sequence[Held], new: Held) -> tuple[Held, ...]:
    left = (old._replace(names=old.names - new.written) for old in held if old.written is not new.written)
    return (*(old for old in left if old.names), new)


def as_held(record: Record, needed: Set[str]) -> tuple[Held, ...]:
    """The parts of a replica that holds what `record` says. Only the last one's update id is known."""
    held: tuple[Held, ...] = ()
    for number, part in enumerate(record.parts, 1):
        hashes = _split(part.tensors)
        written = {name for name in needed if not hashes or _hash(name) in hashes}
        held = overwritten(held, Held(record.update_id if number == len(record.parts) else "", part, written, written))
    return held


def stale_tensors(held: Sequence[Held], record: Record, needed: Set[str]) -> Set[str]:
    """The tensors that have other values than the fleet's."""
    stale: set[str] = set()
    unexplained = needed
    for part in reversed(record.parts):
        own = next((own for own in held if _same_content(own.part, part)), None)
        if own and not part.tensors and own.names is own.written:
            return stale
        if own:  # engines may need different tensors of one update, so its own account counts
            covered = own.written & unexplained
        elif hashes := _split(part.tensors):
            covered = {name for name in unexplained if _hash(name) in hashes}
        else:
            covered = unexplained
        stale |= covered - own.names if own else covered
        if not part.tensors:
            return stale
        unexplained = unexplained - covered
    return stale.union(*(own.names & unexplained for own in held))


def awaited_adapters(loras: Mapping[str, Lora], record: Record) -> list[Lora]:
    return [lora for lora in record.loras if not _same_adapter(loras.get(lora.name), lora)]


def lags(held: Iterable[Lora], awaited: Iterable[Lora]) -> dict[str, int]:
    """By adapter, how many versions a replica is behind. One that has other values than the fleet's is at least 1."""
    versions = {lora.name: lora.version for lora in held}
    behind = {lora.name: max(lora.version - versions.get(lora.name, 0), 1) for lora in awaited}
    return dict.fromkeys(versions, 0) | behind


def _same_content(own: Part, theirs: Part) -> bool:
    if own.engine != theirs.engine or not theirs.digest:  # an engine reads only what it needs of a checkpoint
        return own.serial == theirs.serial
    return (own.digest, own.component) == (theirs.digest, theirs.component)


def _same_adapter(own: Lora | None, theirs: Lora) -> bool:
    if own is None or own.component != theirs.component:
        return False
    return own.digest == theirs.digest if own.digest and theirs.digest else own.update_id == theirs.update_id


# Whose record is the fleet's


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
        """Whether it tells replicas that they are behind. A connection does so once it has updated them."""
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
        """Takes the record that an update of its own has made."""
        with self._lock:
            self._has_written = True
            stamp, ours = record.stamp, self.record.stamp
            # After a retry, a replica's record may differ from this one only by a removal that was its own.
            its_own = stamp.serial == ours.serial and stamp.removals > ours.removals and stamp.width < self.size
            if order(stamp) >= order(ours) and not its_own:
                self._adopt(record)
                self.confirmed = frozenset(incarnations)

    def removed(self, lora: Lora) -> None:
        """Takes a removal of its own on record, unless the name has been given to another adapter meanwhile."""
        with self._lock:
            if self.in_charge and lora in self.record.loras:
                self._adopt(without_adapter(self.record, lora.name, self.width))

    def learn(self, reports: Mapping[str, Report], seen: tuple[Record, frozenset[str]]) -> None:
        """`reports` is by incarnation. `seen` has `record` and `confirmed` from before the replicas were asked."""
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
        with self._lock:
            stamp = self.record.stamp
            self.confirmed |= {incarnation for incarnation, report in reports.items() if report.record.stamp == stamp}

    def _adopt(self, record: Record) -> None:
        if record.stamp.width < self.width or not record.stamp.run:
            record = _copy(record)
            record.stamp.width = max(record.stamp.width, self.width)
            record.stamp.run = record.stamp.run or uuid.uuid4().hex
        self.record, self.confirmed = record, frozenset()

    def _elect(self, reports: Sequence[Report]) -> Record:
        """The first record: of the run that most replicas belong to, the latest that reached the whole fleet."""
        runs = collections.Counter(report.record.stamp.run for report in reports)

        def standing(record: Record) -> tuple[object, ...]:
            stamp = record.stamp
            majority = 2 * sum(report.record.stamp == stamp for report in reports) > self.size
            whole = self._is_whole(record, reports) or (majority and not self.gateway)
            return bool(stamp.serial or stamp.width == GATEWAY), runs[stamp.run], whole, order(stamp), stamp.width

        record = max((report.record for report in reports), key=standing)
        if self.gateway or all(report.record.stamp == record.stamp for report in reports):
            return record
        # Replicas that were given different adapters one by one do not lose them to a connection that is new.
        record, shared = _copy(record), list(record.loras)
        if self._is_whole(record, reports):  # one that has only missed it has nothing of its own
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
        """`confirmed` says that the replica with `record` has gone on to it from this keeper's."""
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
        alike = sum(_same_change(record, report.record) for report in reports)
        return record.stamp.width >= self.size or (bool(record.stamp.update_id) and alike >= self.size)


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
