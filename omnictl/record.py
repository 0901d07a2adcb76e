"""The record of what a fleet holds. A replica is behind exactly when it holds something else than its record says.

The record's keeper is whoever writes to the fleet: a gateway, or a client's connection (see `ledger.py`). Each update
carries the record to the replicas, and `members.py` brings it to those that took no part. Only the replicas store it.
"""

from __future__ import annotations

import hashlib
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from omnictl.errors import Error, Reason
from omnictl.internal.v1.member_pb2 import Part, Record, Stamp, Terms
from omnictl.v1.types_pb2 import Lora
from omnictl.v1.weight_service_pb2 import Update

#: A record's width is the number of replicas that its keeper speaks for. A gateway speaks for its whole fleet, however
#: many replicas that has, so it has the largest width.
GATEWAY = 2**32 - 1
LAST_VERSION = 2**63 - 2

Opaque = TypeVar("Opaque", Record, Terms)


def parse(kind: type[Opaque], data: bytes) -> Opaque:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Error(Reason.INVALID_ARGUMENT, "the fleet's record is malformed; leave it out") from None


def order(stamp: Stamp) -> tuple[int, int]:
    """A key by which later records sort after earlier ones."""
    return stamp.serial, stamp.removals


def next_stamp(record: Record, update_id: str, width: int, above: int = 0) -> Stamp:
    """The stamp of the record that follows `record`. Its serial is also higher than `above`."""
    serial = max(record.stamp.serial + 1, above + 1, time.time_ns())
    return Stamp(run=record.stamp.run or uuid.uuid4().hex, serial=serial, width=width, update_id=update_id)


def current(record: Record, update: Update) -> Record | Lora:
    """The version and the update id of what `update` would replace. The id is empty if no update has made it."""
    if not update.HasField("lora"):
        return record
    return next((lora for lora in record.loras if lora.name == update.lora.name), Lora())


def digest_of(record: Record, update: Update) -> int:
    """The digest of the content that `current` names. It is 0 after a rollback, which has no content."""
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
        record = copy_of(record)
        parts = [other.parts[-1] for other in [*made, record] if other.parts]
        record.parts[-1].engine_digests.update({part.engine: part.digest for part in parts})
    return record


def version_after(version: int | None, update: Update, asked: int | None) -> int:
    """The version for `update`: `asked`, or else the next. `version` is the present one, or None before any update."""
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
    """The record after an update of the weights. `part` is None for a rollback."""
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
    """The record after the removal of an adapter.

    A removal takes no lease. It keeps the serial, so that it cannot outrank an update which it overlaps.
    """
    record = _without_name(base, name)
    if len(record.loras) == len(base.loras):
        return base
    record.stamp.removals += 1
    record.stamp.width = min(width, base.stamp.width)
    return record


def after_missed(base: Record, update: Update, width: int, names: Iterable[str] = ()) -> Record:
    """The record after an update of unknown content, which a writer without a record has applied elsewhere."""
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
    record = copy_of(base)
    del record.loras[:], record.local_loras[:]
    record.loras.extend(lora for lora in base.loras if lora.name != name)
    record.local_loras.extend(other for other in base.local_loras if other != name)
    return record


def copy_of(base: Record) -> Record:
    record = Record()
    record.CopyFrom(base)
    return record


# What a replica holds, and how that differs from a record


class Held(NamedTuple):
    """A part of the record, as one replica holds it."""

    update_id: str
    part: Part
    #: The tensors that the update wrote, and those of them that no later one has.
    written: Set[str]
    names: Set[str]


def overwritten(held: Sequence[Held], new: Held) -> tuple[Held, ...]:
    """What a replica holds once `new` has been written over `held`."""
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
    """The tensors of `needed` that have other values than the fleet's."""
    stale: set[str] = set()
    # The record's parts are visited from the newest. These are the tensors that none of them has covered so far.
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
    """The fleet's adapters that a replica with `loras` lacks, or holds with other values."""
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
