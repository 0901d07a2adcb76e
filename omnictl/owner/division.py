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

#: Each rank of DDP keeps its own batch statistics, and takes rank 0's at the next forward pass.
_BATCH_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


class Piece(NamedTuple):
    """A box of a tensor that a rank holds. Dtypes in this module are the protocol's numbers."""

    name: str
    shape: Shape
    dtype: int
    box: Box


class ManifestEntry(NamedTuple):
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
class Workload:
    """What one rank does with its pieces."""

    sends: list[Part] = dataclasses.field(default_factory=list)
    #: Boxes that other pieces hold too, and whose digests must agree.
    overlaps: list[Part] = dataclasses.field(default_factory=list)
    #: A vocabulary's extra rows, which must be zero.
    zeros: list[Part] = dataclasses.field(default_factory=list)


class Division(NamedTuple):
    """The update's manifest, and each rank's workload."""

    manifest: list[ManifestEntry]
    workloads: list[Workload]
    #: The name of the tensor that each overlap lies in.
    overlaps: list[str]


class _Tiling(NamedTuple):
    """How a list of boxes covers a tensor. Each box is named by its position in that list."""

    #: Boxes without overlap, each with the box that it is a part of.
    cells: list[tuple[Box, int]]
    #: Each overlap, with the two boxes that share it.
    overlaps: list[tuple[Box, int, int]]


#: A rank, and the index of one of its pieces.
_Holder = tuple[int, int]


def divide(held: Sequence[Sequence[Piece]], engine: Listing | None) -> Division:
    """Divides `held`, which has each rank's pieces. Raises unless they cover every tensor that they name."""
    division = Division([], [Workload() for _ in held], [])
    # With plain data parallelism rank 0 sends everything, which spares the other ranks their links to the workers.
    balance = any(pieces and pieces != held[0] for pieces in held)
    loads = [0] * len(held)
    holes = []
    for holders in _by_tensor(held):
        name, whole, dtype, _ = _agreed(held, holders)
        shape = engine.unpadded(name, whole) if engine else whole
        index = len(division.manifest)
        boxes: dict[Box, list[_Holder]] = {}
        for rank, piece in holders:
            box = held[rank][piece].box
            inside = box.overlap(Box.whole(shape)) if box.size else None
            if inside:
                boxes.setdefault(inside, []).append((rank, piece))
            if shape != whole and not is_padded(whole[0], shape[0]):
                extra = box.without(inside) if inside else [box]
                division.workloads[rank].zeros += [Part(index, piece, part) for part in extra if part.size]
        tiling = _tile(tuple(boxes))
        copies = list(boxes.values())
        if sum(cell.size for cell, _ in tiling.cells) != math.prod(shape):
            holes.append(name)
        statistics = name.endswith(_BATCH_STATISTICS)
        for cell, source in tiling.cells:
            candidates = copies[source] if balance and not statistics else copies[source][:1]
            rank, piece = min(candidates, key=lambda holder: loads[holder[0]])
            loads[rank] += cell.size
            division.workloads[rank].sends.append(Part(index, piece, cell))
        shared = [(box, same) for box, same in boxes.items() if len(same) > 1 and not statistics]
        shared += [(box, [copies[first][0], copies[second][0]]) for box, first, second in tiling.overlaps]
        for box, sharers in shared:
            for rank, piece in sharers:
                division.workloads[rank].overlaps.append(Part(len(division.overlaps), piece, box))
            division.overlaps.append(name)
        division.manifest.extend(_entries(name, shape, dtype, engine))
    if holes:
        way_out = "give each rank's shards" if len(held) > 1 else "pass connect() the process_group that has the rest"
        raise Error(Reason.MISSING_TENSOR, f"the shards of {listing(holes)} leave a hole; {way_out}, and check offsets")
    return division


def _by_tensor(held: Sequence[Sequence[Piece]]) -> list[list[_Holder]]:
    """Lists the holders of each tensor, in the order in which the tensors arrive if all ranks send at one pace.

    An engine takes the layers that it repacks in the manifest's order, so others would pile up in its memory.
    """
    holders: dict[str, list[_Holder]] = {}
    progress: dict[str, float] = {}
    for rank, pieces in enumerate(held):
        sizes = [piece.box.size for piece in pieces]
        total = sum(sizes) or 1
        done = 0
        for index, (piece, size) in enumerate(zip(pieces, sizes, strict=True)):
            holders.setdefault(piece.name, []).append((rank, index))
            done += size
            if size or piece.name not in progress:
                progress[piece.name] = done / total
    return [holders[name] for name in sorted(holders, key=progress.__getitem__)]


def _agreed(held: Sequence[Sequence[Piece]], holders: Sequence[_Holder]) -> Piece:
    """Returns a tensor's first piece. Raises unless all its pieces agree on the whole shape and the dtype."""
    first_rank, first_index = holders[0]
    first = held[first_rank][first_index]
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


def _entries(name: str, shape: Shape, dtype: int, engine: Listing | None) -> list[ManifestEntry]:
    """Returns a tensor's entry in the manifest, followed by its scales' entry if it is to be quantised."""
    scales = engine.scales_for(name, shape, from_wire(dtype)) if engine else None
    if not (engine and scales):
        return [ManifestEntry(name, shape, dtype)]
    weight = ManifestEntry(name, shape, DTYPE_FLOAT8_E4M3FN, to_wire(scales.dtype))
    return [weight, ManifestEntry(scales.name, tuple(engine[scales.name]), DTYPE_FLOAT32)]


# A model has thousands of tensors, and a trainer cuts them in a dozen ways.
@functools.lru_cache(256)
def _tile(boxes: tuple[Box, ...]) -> _Tiling:
    tiling = _Tiling([], [])
    starts = np.array([box.origin for box in boxes], np.int64)
    ends = starts + np.array([box.extent for box in boxes], np.int64)
    for number, box in enumerate(boxes):
        intersects = ((starts[:number] < ends[number]) & (ends[:number] > starts[number])).all(axis=1)
        rest = [box]
        for earlier in np.flatnonzero(intersects).tolist():
            if overlap := box.overlap(boxes[earlier]):
                tiling.overlaps.append((overlap, earlier, number))
                rest = [part for cell in rest for part in cell.without(overlap)]
        tiling.cells.extend((cell, number) for cell in rest)
    return tiling
