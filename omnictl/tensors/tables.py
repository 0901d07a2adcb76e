"""Lays batches out as the tables that a kernel reads, so that a run needs no Python for each tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from omnictl.tensors.batches import Batch, Side
from omnictl.tensors.digest import FLAG_RANGES, INFINITE, NAN, TOO_BIG_FOR_HALF, row_numbers
from omnictl.tensors.moves import Memory

_MOST_MATRICES = 1024  # for one box of more than two dimensions
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Variant(NamedTuple):
    """What a kernel is specialised for. Without a cast, the types are integers."""

    source: torch.dtype
    cast_to: torch.dtype
    stores: bool
    digests_cast: bool
    dense: bool  # the elements of a row are adjacent, and rows start and end on the kernel's alignment
    vector: int  # widths and row strides are given in units of this many elements


class Launch(NamedTuple):
    """The tables for one call of a kernel."""

    variant: Variant
    matrices: torch.Tensor  # a row for each matrix, as `_matrices` lays it out
    matrix_of: torch.Tensor  # for each piece, the row of its matrix
    nbytes: int


class Kernel(Protocol):
    """What the C kernel and the Triton kernel have in common. Each works on a matrix piece by piece."""

    alignment: int  # in bytes
    band: int  # a piece has at most this many rows
    columns: int  # and this many columns

    def takes(self, variant: Variant) -> bool: ...

    def load(self, launch: Launch) -> None:
        """Compiles what the launch needs, or raises."""

    def run(self, launch: Launch, sources: torch.Tensor, targets: torch.Tensor, sums: torch.Tensor) -> None:
        """Takes two tables of pointers, and adds to rows of (digest, flags)."""


def lay_out(
    kernel: Kernel, device: torch.device, batches: Sequence[Batch], sources: Memory, targets: Memory | None
) -> tuple[list[Launch], list[Batch]]:
    """One launch for each variant, and the batches that the kernel cannot take."""
    groups: dict[Variant, list[np.ndarray]] = {}
    others = []
    for batch in batches:
        found = _for_kernel(batch, sources, targets, kernel.alignment)
        if found and kernel.takes(found[0]):
            groups.setdefault(found[0], []).append(found[1])
        else:
            others.append(batch)

    launches = []
    for variant, parts in groups.items():
        table = np.concatenate(parts)
        pieces = -(-table[:, 1] // kernel.band) * -(-table[:, 2] * variant.vector // kernel.columns)
        table[:, 0] = np.cumsum(pieces) - pieces
        matrix_of = np.repeat(np.arange(len(table), dtype=np.int32), pieces)
        nbytes = int(table[:, 1] @ table[:, 2]) * variant.vector * variant.source.itemsize
        matrices, pieces_of = (torch.from_numpy(array).to(device) for array in (table, matrix_of))
        launches.append(Launch(variant, matrices, pieces_of, nbytes))
    return launches, others


def _for_kernel(batch: Batch, sources: Memory, targets: Memory | None, unit: int) -> tuple[Variant, np.ndarray] | None:
    """The batch's variant and its rows of the table. None if no kernel can take the batch."""
    sides = [(batch.source, sources)]
    if batch.target and targets:
        sides.append((batch.target, targets))
    if len({side.device for side, _ in sides}) > 1:
        return None
    starts = [int(np.bitwise_or.reduce(side.addresses(memory))) for side, memory in sides]
    if any(start % side.dtype.itemsize for start, (side, _) in zip(starts, sides, strict=True)):
        return None
    old = batch.source.dtype
    new = batch.cast_to
    size = batch.source.dtype.itemsize
    width = batch.extent[-1]
    strides = [stride // side.dtype.itemsize for side, _ in sides for stride in side.strides[:-1]]
    dense = (
        all(side.strides[-1] == side.dtype.itemsize for side, _ in sides)
        and math.gcd(unit, *starts) % unit == 0
        and math.gcd(width, *strides) * min(size, new.itemsize) % unit == 0
        and batch.origin[-1] * batch.dtype.itemsize % 4 == 0
    )
    if old == new and dense:
        # As words, every type takes the same kernel, and a 16-bit type needs half the multiplications.
        old, new, width = torch.int32, torch.int32, width * size // 4
    elif old == new:
        if size not in _RAW:
            return None
        old = new = _RAW[size]
    vector = unit // min(old.itemsize, new.itemsize) if dense else 1
    variant = Variant(old, new, bool(batch.target), batch.dtype != batch.source.dtype, dense, vector)
    matrices = _matrices(batch, variant, width)
    return None if matrices is None else (variant, matrices)


def _matrices(batch: Batch, variant: Variant, width: int) -> np.ndarray | None:
    """The kernel's table: a row for each matrix of each move."""
    target = batch.target or batch.source
    # Outer dimensions join the rows while they continue them, in the tensor and in both memories.
    axis = len(batch.extent) - 2
    height = batch.extent[-2]
    while (
        axis
        and batch.extent[axis] == batch.shape[axis]
        and (
            batch.extent[axis - 1] == 1
            or all(side.strides[axis - 1] == height * side.strides[-2] for side in (batch.source, target))
        )
    ):
        axis -= 1
        height *= batch.extent[axis]
    outer = batch.extent[:axis]
    gaps = _gaps(batch.source.dtype)
    if gaps is None or math.prod(outer) > _MOST_MATRICES or max(height, width) >= 2**30:
        return None

    def place(side: Side, dtype: torch.dtype) -> list[Any]:
        distances = np.zeros(1, np.int64)
        for count, stride in zip(outer, side.strides, strict=False):
            distances = (distances[:, None] + np.arange(count) * stride).ravel()
        strides = side.strides[-2] // (dtype.itemsize * variant.vector), side.strides[-1] // dtype.itemsize
        return [side.bases[:, None], side.offsets[:, None] + distances, *strides]

    fields = [
        0,  # its first piece, once that is known
        height,
        width // variant.vector,
        -1 if batch.slots is None else batch.slots[:, None],
        row_numbers(batch.shape, batch.origin, outer + (1,) * (len(batch.extent) - axis)),
        batch.origin[-1] * batch.dtype.itemsize,
        *gaps,
        *place(batch.source, variant.source),
        *place(target, variant.cast_to),
    ]
    table = np.empty((batch.count, math.prod(outer), len(fields)), np.int64)
    for index, field in enumerate(fields):
        table[..., index] = field
    return table.reshape(-1, len(fields))


def _gaps(dtype: torch.dtype) -> tuple[int, ...] | None:
    """The constants with which a kernel finds flags in a whole word.

    They are a mask that drops the signs, and how far below the sign bit NaN, too big and infinity start. None for a
    type that a kernel cannot check.
    """
    checks = FLAG_RANGES.get(dtype)
    if checks is None:
        return 0, 0, 0, 0
    if checks.size > 4 or checks.mask < 0:
        return None
    sign = checks.mask + 1
    lowest = {flag: low for flag, low, _ in checks.ranges}
    nan = lowest[NAN]
    infinite = lowest.get(INFINITE, nan)
    big = lowest.get(TOO_BIG_FOR_HALF, infinite)
    everywhere = 0xFFFFFFFF // (2 * sign - 1)
    return tuple(everywhere * value for value in (checks.mask, sign - nan, sign - big, sign - infinite))
