"""Divides an update among the ranks of a trainer, so that each element has one sender. It sees no values."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omnictl.errors import Error, Reason, listing
from omnictl.sources.formats import Listing, is_padded
from omnictl.tensors.boxes import Box, Shape
from omnictl.tensors.dtypes import from_wire, to_wire
from omnictl.v1.types_pb2 import DTYPE_FLOAT8_E4M3FN, DTYPE_FLOAT32

#: Each rank of DDP keeps its own, and takes rank 0's at the next forward pass.
_BATCH_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


class Piece(NamedTuple):
    """A box of a tensor that a rank holds. Dtypes here are the wire's."""

    name: str
    shape: Shape
    dtype: int
    box: Box


class Entry(NamedTuple):
    """A tensor of the manifest."""

    name: str
    shape: Shape
    dtype: int
    #: For a weight that its owners quantise, the dtype of the arithmetic. The next entry is then its scales.
    arithmetic: int = 0


class Part(NamedTuple):
    """A box within one of a rank's pieces."""

    #: An index into the manifest. For an overlap, its number.
    number: int
    piece: int
    box: Box


@dataclasses.dataclass
class Duty:
    """What one rank does with its pieces."""

    sends: list[Part] = dataclasses.field(default_factory=list)
    #: Boxes that other pieces hold too, and whose digests must agree.
    overlaps: list[Part] = dataclasses.field(default_factory=list)
    #: A vocabulary's extra rows, which must be zero.
    zeros: list[Part] = dataclasses.field(default_factory=list)


class Division(NamedTuple):
    manifest: list[Entry]
    duties: list[Duty]
    #: The name of the tensor that each overlap lies in.
    overlaps: list[str]


class _Tiling(NamedTuple):
    """Boxes are named by their position in the list that was tiled."""

    #: Boxes without overlap, each with the box that it is a part of.
    cells: list[tuple[Box, int]]
    #: Where two boxes overlap, with both.
    overlaps: list[tuple[Box, int, int]]


#: A rank, and the index of one of its pieces.
_Holder = tuple[int, int]


def divide(held: Sequence[Sequence[Piece]], engine: Listing | None) -> Division:
    """`held` has each rank's pieces. Raises unless they cover every tensor that they name."""
    division = Division([], [Duty() for _ in held], [])
    # Data parallelism leaves all to rank 0, which spares the others their links to the workers.
    balance, loads, holes = any(pieces and pieces != held[0] for pieces in held), [0] * len(held), []
    for holders in _by_tensor(held):
        name, whole, dtype, _ = _agreed(held, holders)
        shape, index = engine.unpadded(name, whole) if engine else whole, len(division.manifest)
        boxes: dict[Box, list[_Holder]] = {}
        for rank, piece in holders:
            box = held[rank][piece].box
            if inside := box.size and box.overlap(Box.whole(shape)):
                boxes.setdefault(inside, []).append((rank, piece))
            if shape != whole and not is_padded(whole[0], shape[0]):
                extra = box.without(inside) if inside else [box]
                division.duties[rank].zeros += [Part(index, piece, part) for part in extra if part.size]
        tiling, copies = _tile(tuple(boxes)), list(boxes.values())
        if sum(cell.size for cell, _ in tiling.cells) != math.prod(shape):
            holes.append(name)
        statistics = name.endswith(_BATCH_STATISTICS)
        for cell, source in tiling.cells:
            candidates = copies[source] if balance and not statistics else copies[source][:1]
            rank, piece = min(candidates, key=lambda holder: loads[holder[0]])
            loads[rank] += cell.size
            division.duties[rank].sends.append(Part(index, piece, cell))
        shared = [(box, same) for box, same in boxes.items() if len(same) > 1 and not statistics]
        shared += [(box, [copies[first][0], copies[second][0]]) for box, first, second in tiling.overlaps]
        for box, sharers in shared:
            for rank, piece in sharers:
                division.duties[rank].overlaps.append(Part(len(division.overlaps), piece, box))
            division.overlaps.append(name)
        division.manifest.extend(_entries(name, shape, dtype, engine))
    if holes:
        way_out = "give each rank's shards" if len(held) > 1 else "pass connect() the process_group that has the rest"
        raise Error(Reason.MISSING_TENSOR, f"the shards of {listing(holes)} leave a hole; {way_out}, and check offsets")
    return division


def _by_tensor(held: Sequence[Sequence[Piece]]) -> list[list[_Holder]]:
    """The holders of each tensor, in the order in which the tensors arrive if all ranks send at one pace.

    An engine takes the layers that it repacks in the manifest's order, so others would pile up in its memory.
    """
    holders: dict[str, list[_Holder]] = {}
    progress: dict[str, float] = {}
    for rank, pieces in enumerate(held):
        sizes = [piece.box.size for piece in pieces]
        total, done = sum(sizes) or 1, 0
        for index, (piece, size) in enumerate(zip(pieces, sizes, strict=True)):
            holders.setdefault(piece.name, []).append((rank, index))
            done += size
            if size or piece.name not in progress:
                progress[piece.name] = done / total
    return [holders[name] for name in sorted(holders, key=progress.__getitem__)]


def _agreed(held: Sequence[Sequence[Piece]], holders: Sequence[_Holder]) -> Piece:
    first_rank, first = holders[0][0], held[holders[0][0]][holders[0][1]]
    for rank, index in holders:
        other = held[rank][index]
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"{first.name} is {list(first.shape)} in {from_wire(first.dtype)} on rank {first_rank}, and "
                f"{list(other.shape)} in {from_wire(other.dtype)} on rank {rank}; give each part of a tensor as an "
                "omnictl.Shard with the whole tensor's shape, all in one dtype",
            )
    return first


def _entries(name: str, shape: Shape, dtype: int, engine: Listing | None) -> list[Entry]:
    scales = engine.scales_for(name, shape, from_wire(dtype)) if engine else None
    if not (engine and scales):
        return [Entry(name, shape, dtype)]
    weight = Entry(name, shape, DTYPE_FLOAT8_E4M3FN, to_wire(scales.dtype))
    return [weight, Entry(scales.name, tuple(engine[scales.name]), DTYPE_FLOAT32)]


# A model has thousands of tensors, and a trainer cuts them in a dozen ways.
@functools.lru_cache(256)
def _tile(boxes: tuple[Box, ...]) -> _Tiling:
    tiling = _Tiling([], [])
    starts = np.array([box.origin for box in boxes], np.int64)
    ends = starts + np.array([box.extent for box in boxes], np.int64)
    for number, box in enumerate(boxes):
        meets, rest = ((starts[:number] < ends[number]) & (ends[:number] > starts[number])).all(axis=1), [box]
        for earlier in np.flatnonzero(meets).tolist():
            if overlap := box.overlap(boxes[earlier]):
                tiling.overlaps.append((overlap, earlier, number))
                rest = [part for cell in rest for part in cell.without(overlap)]
        tiling.cells.extend((cell, number) for cell in rest)
    return tiling
