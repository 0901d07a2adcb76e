"""Settles which rank of a trainer sends which part of a mapping. Rank 0 works it out, and all remember the result."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from omnictl.client.ranks import Ranks
from omnictl.errors import Error, Reason, listing
from omnictl.owner.division import Duty, Entry, Part, Piece, divide
from omnictl.owner.pieces import Assignment, OwnShards, Pieces
from omnictl.owner.scales import highest_peaks
from omnictl.shard import shards_in
from omnictl.sources.formats import Listing
from omnictl.tensors.boxes import Box

_REMEMBERED = 4


class Shared(NamedTuple):
    shards: OwnShards
    #: The ranks that send. Rank 0 always counts, as it has the manifest planned.
    senders: Sequence[int]
    #: On rank 0, the names that each rank holds.
    names: Sequence[Sequence[str]]
    #: Whether the source has shards, or other ranks send parts of it.
    divided: bool


@dataclasses.dataclass
class _Settled:
    """A division, as one rank knows it."""

    #: Stands for the pieces of all ranks, and for what the engines ask of them.
    key: str
    assignment: Assignment
    senders: list[int]
    has_overlaps: bool
    #: On rank 0: the tensor of each overlap, the overlaps that each rank digests, and the names that each holds.
    overlaps: Sequence[str] = ()
    digested: Sequence[np.ndarray] = ()
    names: Sequence[Sequence[str]] = ()


@dataclasses.dataclass
class _Known:
    pieces: list[Piece]
    fingerprint: str
    settled: _Settled | None = None


class _Alone:
    """Stands in for the `Ranks` of a single process."""

    rank = 0

    def gather(self, step: str, value: Any) -> list[Any]:
        return [value]

    def scatter(self, step: str, values: Sequence[Any]) -> Any:
        return values[0]

    def broadcast(self, step: str, value: Any) -> Any:
        return value


class Sharing:
    def __init__(self) -> None:
        self._recent: list[_Known] = []

    def share(self, source: Mapping[str, Any], ranks: Ranks | None, engine: Listing | None) -> Shared:
        """Every rank calls it. Refuses a hole, and an overlap with other values. Only rank 0's `engine` counts."""
        pieces, group = Pieces(source), ranks or _Alone()
        settled = _settle(self._recognise(pieces.described), group, engine)
        if settled.has_overlaps:
            digests = group.gather("overlaps", _text(settled.assignment.overlap_digests(pieces)))
            if digests:
                _compare(settled, [_array(text, np.uint64) for text in digests])
        shards = settled.assignment.own(pieces, functools.partial(_highest, group))
        divided = len(settled.senders) > 1 or any(map(shards_in, source.values()))
        return Shared(shards, settled.senders, settled.names, divided)

    def _recognise(self, pieces: list[Piece]) -> _Known:
        known = next((known for known in self._recent if known.pieces == pieces), None)
        known = known or _Known(pieces, _fingerprint(pieces))
        self._recent = [known, *(other for other in self._recent if other is not known)][:_REMEMBERED]
        return known


def _settle(known: _Known, group: Ranks | _Alone, engine: Listing | None) -> _Settled:
    reports = group.gather("pieces", [known.fingerprint, known.settled and known.settled.key])
    key = _fingerprint([[fingerprint for fingerprint, _ in reports], engine.digest if engine else 0])
    key, remembered = group.broadcast("key", [key, all(theirs == key for _, theirs in reports)])
    if remembered and known.settled:
        return known.settled

    held = [
        [Piece(name, tuple(shape), dtype, _box(box)) for name, shape, dtype, box in _unpacked(text)]
        for text in group.gather("description", _packed(known.pieces))
    ]
    division = divide(held, engine)
    senders = [rank for rank, duty in enumerate(division.duties) if duty.sends or not rank]
    common = group.broadcast("manifest", _packed([division.manifest, senders, bool(division.overlaps)]))
    own = group.scatter("duty", [_packed([duty.sends, duty.overlaps, duty.zeros]) for duty in division.duties])

    entries, senders, has_overlaps = _unpacked(common)
    manifest = [Entry(name, tuple(shape), dtype, arithmetic) for name, shape, dtype, arithmetic in entries]
    duty = Duty(*([Part(number, piece, _box(box)) for number, piece, box in parts] for parts in _unpacked(own)))
    digested = [np.array([part.number for part in duty.overlaps], np.int64) for duty in division.duties]
    names = [[piece.name for piece in pieces] for pieces in held]
    known.settled = _Settled(key, Assignment(manifest, duty), senders, has_overlaps, division.overlaps, digested, names)
    return known.settled


def _compare(settled: _Settled, digests: Sequence[np.ndarray]) -> None:
    ranks = np.repeat(np.arange(len(digests)), list(map(len, digests)))
    numbers, values = np.concatenate(settled.digested), np.concatenate(digests)
    first = np.unique(numbers, return_index=True)[1][numbers]
    differing = np.flatnonzero(values != values[first])
    if not len(differing):
        return
    rank, other = ranks[differing[0]], ranks[first[differing[0]]]
    names = dict.fromkeys(settled.overlaps[number] for number in numbers[differing[ranks[differing] == rank]])
    if rank == other:
        raise Error(Reason.INVALID_ARGUMENT, f"shards of {listing(names)} overlap with other values; check offsets")
    raise Error(
        Reason.INVALID_ARGUMENT,
        f"rank {rank} has other values in {listing(names)} than rank {other}, where the two overlap; give each rank's "
        "part as an omnictl.Shard at its own offset and under the whole model's name, or pass {} on the ranks whose "
        "tensors do not count",
    )


def _highest(group: Ranks | _Alone, numbers: np.ndarray, bits: np.ndarray) -> np.ndarray:
    answers: list[str] = []
    if reports := group.gather("peaks", [_text(numbers), _text(bits)]):
        blocks = [_array(text, np.int64) for text, _ in reports]
        highest = highest_peaks(np.concatenate(blocks), np.concatenate([_array(text, np.int32) for _, text in reports]))
        answers = list(map(_text, np.split(highest, np.cumsum(list(map(len, blocks)))[:-1])))
    return _array(group.scatter("highest", answers), np.int32).copy()


def _box(box: Sequence[Sequence[int]]) -> Box:
    return Box(tuple(box[0]), tuple(box[1]))


def _fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _packed(value: Any) -> str:
    """A store takes values of up to 8 MiB, which a large model's names would pass."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)).decode()


def _unpacked(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: type) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
