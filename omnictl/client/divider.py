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
from omnictl.owner.division import ManifestEntry, Part, Piece, Workload, divide
from omnictl.owner.pieces import Assignment, OwnShards, Pieces
from omnictl.owner.scales import highest_peaks
from omnictl.recent import Recent
from omnictl.shard import shards_in
from omnictl.sources.formats import Listing
from omnictl.tensors.boxes import Box

_REMEMBERED = 4


class OwnPart(NamedTuple):
    """This rank's part of a mapping, and what it has to know of the other ranks' parts."""

    shards: OwnShards
    #: The ranks that send. Rank 0 always counts, as it has the manifest planned.
    senders: Sequence[int]
    #: On rank 0, the names that each rank holds.
    names: Sequence[Sequence[str]]
    #: Whether the source has shards, or other ranks send parts of it.
    divided: bool


@dataclasses.dataclass
class _Division:
    """A division, as one rank knows it."""

    #: A hash of the pieces of all ranks, and of what the engines ask of them.
    key: str
    assignment: Assignment
    senders: list[int]
    has_overlaps: bool
    #: On rank 0: the tensor of each overlap, the overlaps that each rank digests, and the names that each holds.
    overlaps: Sequence[str] = ()
    digested: Sequence[np.ndarray] = ()
    names: Sequence[Sequence[str]] = ()


@dataclasses.dataclass
class _KnownPieces:
    """The pieces that this rank held in an earlier update, and how they were divided then."""

    pieces: list[Piece]
    fingerprint: str
    settled: _Division | None = None


class _SingleRank:
    """Stands in for the `Ranks` of a single process."""

    rank = 0

    def gather(self, step: str, value: Any) -> list[Any]:
        return [value]

    def scatter(self, step: str, values: Sequence[Any]) -> Any:
        return values[0]

    def broadcast(self, step: str, value: Any) -> Any:
        return value


class Divider:
    """Divides mappings among the ranks, and remembers the last few divisions."""

    def __init__(self) -> None:
        self._recent: Recent[str, _KnownPieces] = Recent(_REMEMBERED)

    def own_part(self, source: Mapping[str, Any], ranks: Ranks | None, engine: Listing | None) -> OwnPart:
        """Returns this rank's part, or refuses a hole or an overlap with other values.

        Every rank must call this. Only rank 0's `engine` counts.
        """
        pieces = Pieces(source)
        group = ranks or _SingleRank()
        settled = _settle(self._recognise(pieces.described), group, engine)
        if settled.has_overlaps:
            digests = group.gather("overlaps", _text(settled.assignment.overlap_digests(pieces)))
            if digests:
                _compare(settled, [_array(text, np.uint64) for text in digests])
        shards = settled.assignment.own(pieces, functools.partial(_highest, group))
        divided = len(settled.senders) > 1 or any(map(shards_in, source.values()))
        return OwnPart(shards, settled.senders, settled.names, divided)

    def _recognise(self, pieces: list[Piece]) -> _KnownPieces:
        known = next((known for known in reversed(self._recent.values()) if known.pieces == pieces), None)
        if known is None:
            known = _KnownPieces(pieces, _fingerprint(pieces))
        self._recent[known.fingerprint] = known
        return known


def _settle(known: _KnownPieces, group: Ranks | _SingleRank, engine: Listing | None) -> _Division:
    """Has rank 0 divide the pieces of all ranks, unless every rank remembers the division."""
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
    senders = [rank for rank, workload in enumerate(division.workloads) if workload.sends or not rank]
    common = group.broadcast("manifest", _packed([division.manifest, senders, bool(division.overlaps)]))
    own = group.scatter(
        "workload", [_packed([workload.sends, workload.overlaps, workload.zeros]) for workload in division.workloads]
    )

    entries, senders, has_overlaps = _unpacked(common)
    manifest = [ManifestEntry(name, tuple(shape), dtype, arithmetic) for name, shape, dtype, arithmetic in entries]
    workload = Workload(*([Part(number, piece, _box(box)) for number, piece, box in parts] for parts in _unpacked(own)))
    digested = [np.array([part.number for part in workload.overlaps], np.int64) for workload in division.workloads]
    names = [[piece.name for piece in pieces] for pieces in held]
    known.settled = _Division(
        key, Assignment(manifest, workload), senders, has_overlaps, division.overlaps, digested, names
    )
    return known.settled


def _compare(settled: _Division, digests: Sequence[np.ndarray]) -> None:
    """Raises unless the ranks that hold an overlap have the same digest for it."""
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


def _highest(group: Ranks | _SingleRank, numbers: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Returns the highest peak that any rank has for each of this rank's fp8 blocks."""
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
    """Compresses a value, since a store takes at most 8 MiB, and a large model's names take more."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)).decode()


def _unpacked(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: type) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
