"""Cuts a bucket into payloads: the boxes that workers on other hosts read, packed so that each payload is one send."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from omnictl.internal.v1 import link_pb2 as pb
from omnictl.internal.v1 import remote_pb2
from omnictl.tensors.boxes import Box, row_major
from omnictl.tensors.copy import Copier, Memory, Move, Region
from omnictl.tensors.dtypes import from_wire
from omnictl.transport.base import Offer, Packed

#: The indices of the plans whose workers all get a payload. Empty for every plan.
Readers = tuple[int, ...]

_ALIGNMENT = 16
#: Small boxes that several plans read, such as norms, are sent once for each, up to this share of a bucket. That saves
#: a payload which would have to pass every worker.
_REPEATED_SHARE = 1 / 32


def key_of(name: str, shape: Sequence[int]) -> int:
    """The number under which a table of slices lists a tensor."""
    return int.from_bytes(hashlib.blake2b(f"{name}{list(shape)}".encode(), digest_size=8).digest(), "little")


class Slices:
    """What the workers with one plan read of each tensor."""

    def __init__(self, message: remote_pb2.Slices) -> None:
        self.id = message.id
        self.share = message.share if message.id else 1.0
        self._keys = np.frombuffer(message.keys, "<u8")
        self._choices = np.array(message.choices, np.int32)
        self._boxes = [tuple(boxes.numbers) for boxes in message.boxes]

    def look_up(self, keys: np.ndarray) -> list[tuple[int, ...] | None]:
        """The numbers of each tensor's boxes, or None where the whole tensor is read."""
        if not len(self._keys):
            return [None] * len(keys)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        choices = np.where(self._keys[places] == keys, self._choices[places], -1)
        return [self._boxes[choice] if choice >= 0 else None for choice in choices.tolist()]


class PayloadSpan(NamedTuple):
    """Where a payload lies in the owner's outgoing memory, and the id of the buffer that takes it at each reader."""

    readers: Readers
    start: int
    size: int
    buffer: int


@dataclasses.dataclass
class SplitBucket:
    """A bucket's payloads. It is made once for an offer, and holds while the workers' plans do."""

    spans: list[PayloadSpan]
    #: What to tell the workers of each plan.
    offers: list[Offer]
    #: The moves that pack the payloads. None for a bucket that goes as it is.
    moves: list[Move] | None = None
    _copier: Copier | None = None

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    def copier(self, source: Memory, target: Memory) -> Copier:
        if self._copier is None:
            self._copier, self.moves = Copier(self.moves or (), source, target), []
        return self._copier


class _Piece(NamedTuple):
    shard: pb.Shard
    #: The shard's own box, and the part of it that is sent.
    held: Box
    box: Box

    @property
    def size(self) -> int:
        return -(-self.box.size * from_wire(self.shard.dtype).itemsize // _ALIGNMENT) * _ALIGNMENT


def split_bucket(
    bucket: Packed,
    plans: Sequence[Slices],
    prefix: str | None,
    payload_size: int,
    buffer_for: Callable[[Readers, int], int],
) -> SplitBucket:
    """Cuts a bucket into payloads of about `payload_size` or less, for each set of plans that read the same boxes.

    `prefix` is what the update's component puts before each name. With None, every worker gets every byte.
    `buffer_for` gives the id of a buffer, from a payload's readers and its number among theirs.
    """
    message = bucket.offer.message
    if prefix is None or message.HasField("delta"):
        return _unsplit(bucket, len(plans), buffer_for((), 0))
    specs = [bucket.specs[shard.tensor] for shard in message.shards]
    keys = np.array([key_of(prefix + spec.name, spec.shape) for spec in specs], np.uint64)
    wanted = [plan.look_up(keys) for plan in plans]
    if all(numbers is None for row in wanted for numbers in row):
        return _unsplit(bucket, len(plans), buffer_for((), 0))

    offers = [pb.Offer() for _ in plans]
    pieces: dict[Readers, list[_Piece]] = collections.defaultdict(list)
    for shard, spec, *choices in zip(message.shards, specs, *wanted, strict=True):
        held = Box(tuple(shard.origin), tuple(shard.extent)) if shard.extent else Box.whole(spec.shape)
        readers_of: dict[Box, list[int]] = collections.defaultdict(list)
        for plan, numbers in enumerate(choices):
            boxes, unread = _overlaps(numbers, held)
            for box in boxes:
                readers_of[box].append(plan)
            if unread:
                offers[plan].unsent_tensors.append(shard.tensor)
                offers[plan].unsent_elements.append(unread)
        for box, indices in readers_of.items():
            pieces[tuple(indices)].append(_Piece(shard, held, box))
    _repeat_small_pieces(pieces, int(len(bucket.data) * _REPEATED_SHARE))

    spans = []
    moves = []
    start = 0
    payloads = (
        (readers, number, payload)
        for readers, own in pieces.items()
        for number, payload in enumerate(_payloads(own, payload_size))
    )
    for readers, number, payload in payloads:
        buffer = buffer_for(() if len(readers) == len(plans) else readers, number)
        size = 0
        for piece in payload:
            moves.append(_move(piece, bucket, start + size))
            shard = pb.Shard(tensor=piece.shard.tensor, dtype=piece.shard.dtype, buffer=buffer, offset=size)
            shard.origin[:], shard.extent[:] = piece.box
            for plan in readers:
                offers[plan].shards.append(shard)
            size += piece.size
        spans.append(PayloadSpan(readers, start, max(size, _ALIGNMENT), buffer))
        start += spans[-1].size
    return SplitBucket(spans, list(map(Offer, offers)), moves)


def _unsplit(bucket: Packed, plans: int, buffer: int) -> SplitBucket:
    """The whole bucket as one payload, for every worker."""
    message = pb.Offer()
    message.CopyFrom(bucket.offer.message)
    for shard in message.shards:
        shard.buffer, shard.offset = buffer, shard.offset - bucket.offset
    if message.HasField("delta"):
        message.delta.buffer = buffer
    return SplitBucket([PayloadSpan((), 0, max(len(bucket.data), _ALIGNMENT), buffer)], [Offer(message)] * plans)


# A model has thousands of tensors, and cuts them in a dozen ways.
@functools.lru_cache(1 << 14)
def _overlaps(numbers: tuple[int, ...] | None, held: Box) -> tuple[tuple[Box, ...], int]:
    """The parts of `held` that are read, and how many of its elements are not."""
    if numbers is None or not held.size:
        return (held,), 0
    rank = len(held.extent)
    starts = range(0, len(numbers), 2 * rank or 1)
    boxes = (Box(numbers[start : start + rank], numbers[start + rank : start + 2 * rank]) for start in starts)
    parts = tuple(part for box in boxes if (part := box.overlap(held)))
    return parts, held.size - sum(part.size for part in parts)


def _repeat_small_pieces(pieces: dict[Readers, list[_Piece]], allowance: int) -> None:
    """Moves the cheapest shared pieces into each reader's own payload, at up to `allowance` more bytes."""
    shared = [readers for readers in pieces if len(readers) > 1]
    costs = {readers: (len(readers) - 1) * sum(piece.size for piece in pieces[readers]) for readers in shared}
    for readers in sorted(shared, key=costs.__getitem__):
        allowance -= costs[readers]
        if allowance < 0:
            return
        repeated = pieces.pop(readers)
        for plan in readers:
            pieces[(plan,)] += repeated


def _payloads(pieces: list[_Piece], size: int) -> list[list[_Piece]]:
    """Deals the pieces out to payloads of nearly equal sizes, close to `size`."""
    total = sum(piece.size for piece in pieces)
    count = round(total / size)
    if count <= 1:
        return [pieces]
    share = -(-total // count)
    payloads: list[list[_Piece]] = [[] for _ in range(count)]
    done = 0
    for piece in pieces:
        for band in _bands(piece, share):
            payloads[min((done + band.size // 2) // share, count - 1)].append(band)
            done += band.size
    return [payload for payload in payloads if payload]


def _bands(piece: _Piece, size: int) -> Iterator[_Piece]:
    """Cuts a piece along its first dimension that is longer than 1, until the parts have about `size` bytes or less."""
    if piece.size <= size or piece.box.size <= 1:
        yield piece
        return
    origin, extent = piece.box
    axis = next(axis for axis, length in enumerate(extent) if length > 1)
    step = max(1, extent[axis] * size // piece.size)
    for first in range(0, extent[axis], step):
        box = Box(
            (*origin[:axis], origin[axis] + first, *origin[axis + 1 :]),
            (*extent[:axis], min(step, extent[axis] - first), *extent[axis + 1 :]),
        )
        yield from _bands(piece._replace(box=box), size)


def _move(piece: _Piece, bucket: Packed, offset: int) -> Move:
    shard, held, box = piece
    dtype = from_wire(shard.dtype)
    strides = row_major(held.extent)
    source = Region(0, shard.offset - bucket.offset + held.offset(box, strides) * dtype.itemsize, strides, dtype)
    # Nothing is digested, so the box stands for a tensor of its own, and boxes of one size share a batch.
    return Move(-1, box.extent, *Box.whole(box.extent), source, Region(0, offset, row_major(box.extent), dtype), dtype)
