"""The kernel that copies, casts, digests and checks a table of matrices in one launch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tiling(NamedTuple):
    """A program owns `columns` elements of `band` rows, and walks down them `rows` at a time."""

    rows: int
    columns: int
    band: int
    warps: int
    stages: int


TILING = Tiling(rows=8, columns=256, band=128, warps=8, stages=1)

_FLOATS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_BITS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    source: torch.dtype
    cast_to: torch.dtype
    stores: bool
    digests_cast: bool
    vector: int  # addresses, row strides and widths are multiples of this many elements; above 1, rows are dense


def launch(variant: Variant, programs: int, *tables: torch.Tensor) -> None:
    """Queues the kernel on the current stream. With no programs, it is only compiled and loaded."""
    cast = variant.source != variant.cast_to
    with torch.cuda.device(tables[0].device if tables[0].is_cuda else -1):
        _move[(programs,)](
            *tables,
            _BITS[variant.source.itemsize],
            _BITS[variant.cast_to.itemsize],
            _FLOATS[variant.source] if cast else None,
            _FLOATS[variant.cast_to] if cast else None,
            *variant[2:],
            (variant.cast_to if variant.digests_cast else variant.source).itemsize,
            TILING.rows,
            TILING.columns,
            TILING.band,
            TILING.stages,
            num_warps=TILING.warps,
        )


@triton.jit
def _key(n):  # type: ignore[no-untyped-def]
    z = (n.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return (z ^ (z >> 31)) | 1


@triton.jit
def _tile(side, pointers, rows, columns, BITS: tl.constexpr, VECTOR: tl.constexpr):  # type: ignore[no-untyped-def]
    """The addresses of a tile, and the distance from one row to the next."""
    first = (tl.load(pointers + tl.load(side)) + tl.load(side + 1)).to(tl.pointer_type(BITS))
    stride = tl.load(side + 2) * VECTOR  # in this form the compiler can see what it is a multiple of
    if VECTOR > 1:
        first = tl.multiple_of(first, 16)
    else:
        columns = columns.to(tl.int64) * tl.load(side + 3)
    return first + rows[:, None] * stride + columns[None, :], stride


@triton.jit
def _move(  # type: ignore[no-untyped-def]
    matrix_of,
    matrices,
    sources,
    targets,
    sums,
    OLD_BITS: tl.constexpr,
    NEW_BITS: tl.constexpr,
    OLD: tl.constexpr,
    NEW: tl.constexpr,
    STORES: tl.constexpr,
    DIGESTS_CAST: tl.constexpr,
    VECTOR: tl.constexpr,
    DIGESTED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
    STAGES: tl.constexpr,
):
    # A matrix's fields are those of kernel_path._matrices, in order.
    matrix = matrices + 18 * tl.load(matrix_of + tl.program_id(0)).to(tl.int64)
    piece = tl.program_id(0) - tl.load(matrix).to(tl.int32)
    height, width = tl.load(matrix + 1).to(tl.int32), tl.load(matrix + 2).to(tl.int32) * VECTOR
    slot, first_row, first_byte = tl.load(matrix + 3), tl.load(matrix + 4), tl.load(matrix + 5)
    magnitude, nan_gap = tl.load(matrix + 6).to(tl.uint32), tl.load(matrix + 7).to(tl.uint32)
    big_gap, inf_gap = tl.load(matrix + 8).to(tl.uint32), tl.load(matrix + 9).to(tl.uint32)

    across = tl.cdiv(width, COLUMNS)
    top = piece // across * BAND
    rows = top + tl.arange(0, ROWS)
    columns = piece % across * COLUMNS + tl.arange(0, COLUMNS)
    source, source_stride = _tile(matrix + 10, sources, rows, columns, OLD_BITS, VECTOR)
    target, target_stride = _tile(matrix + 14, targets, rows, columns, NEW_BITS, VECTOR)

    total = tl.zeros((ROWS, COLUMNS), tl.uint64)
    nan = tl.zeros((ROWS, COLUMNS), tl.uint32)
    big = tl.zeros((ROWS, COLUMNS), tl.uint32)
    for down in tl.range(0, tl.minimum(BAND, height - top), ROWS, num_stages=STAGES):
        inside = (rows + down < height)[:, None] & (columns < width)[None, :]
        old = tl.load(source + down * source_stride, inside, other=0)
        new = old if NEW is None else old.to(OLD, bitcast=True).to(tl.float32).to(NEW).to(NEW_BITS, bitcast=True)
        if STORES:
            tl.store(target + down * target_stride, new, inside)
        total += (new if DIGESTS_CAST else old).to(tl.uint64) * _key(2 * (first_row + down + rows))[:, None]
        # A word may pack several numbers. Adding a gap carries into the sign bit of each that reaches a threshold.
        bits = old.to(tl.uint32) & magnitude
        nan |= bits + nan_gap
        big |= (bits + big_gap) & ((bits + inf_gap) ^ 0xFFFFFFFF)

    if slot >= 0:
        at = first_byte + columns.to(tl.int64) * DIGESTED_SIZE
        keys = _key(2 * (at >> 2) + 1) << (8 * (at & 3)).to(tl.uint64)
        tl.atomic_add(sums + 2 * slot, tl.sum(total * keys[None, :]).to(tl.int64), sem="relaxed")
        signs = magnitude ^ 0xFFFFFFFF
        # Counts, in the two halves of one sum.
        counts = tl.sum(((nan & signs) != 0).to(tl.int32) + (((big & signs) != 0).to(tl.int32) << 16))
        flags = ((counts & 0xFFFF) != 0).to(tl.int64) + 2 * ((counts >> 16) != 0).to(tl.int64)
        tl.atomic_or(sums + 2 * slot + 1, flags, flags != 0, sem="relaxed")
