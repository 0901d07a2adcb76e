"""The kernel that copies, casts, digests and checks a table of matrices in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from omnictl.tensors.tables import Launch, Variant

FLOATS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_BITS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}


class TritonKernel:
    """One program takes one piece, and walks down it `rows` at a time."""

    alignment = 16
    rows, columns, band, warps, stages = 1, 512, 128, 1, 4

    def takes(self, variant: Variant) -> bool:
        return True

    def load(self, launch: Launch) -> None:
        self._queue(0, launch, *[launch.matrices] * 3)

    def run(self, launch: Launch, sources: torch.Tensor, targets: torch.Tensor, sums: torch.Tensor) -> None:
        self._queue(launch.matrix_of.numel(), launch, sources, targets, sums)

    def _queue(self, programs: int, launch: Launch, *tables: torch.Tensor) -> None:
        (old, new, stores, digests_cast, _, vector), matrices, matrix_of, _ = launch
        with torch.cuda.device(matrices.get_device()):
            _move[(programs,)](
                matrix_of,
                matrices,
                *tables,
                _BITS[old.itemsize],
                _BITS[new.itemsize],
                FLOATS.get(old),
                FLOATS.get(new),
                stores,
                digests_cast,
                vector,
                (new if digests_cast else old).itemsize,
                self.rows,
                self.columns,
                self.band,
                self.stages,
                num_warps=self.warps,
            )


@triton.jit
def key(n):  # type: ignore[no-untyped-def]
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
    # A matrix's fields are those of tables._matrices, in order.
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
    inf = tl.zeros((ROWS, COLUMNS), tl.uint32)
    for down in tl.range(0, tl.minimum(BAND, height - top), ROWS, num_stages=STAGES):
        inside = (rows + down < height)[:, None] & (columns < width)[None, :]
        old = tl.load(source + down * source_stride, inside, other=0)
        new = old if NEW is None else old.to(OLD, bitcast=True).to(tl.float32).to(NEW).to(NEW_BITS, bitcast=True)
        if STORES:
            tl.store(target + down * target_stride, new, inside)
        total += (new if DIGESTS_CAST else old).to(tl.uint64) * key(2 * (first_row + down + rows))[:, None]
        # A word may pack several numbers. Adding a gap carries into the sign bit of each that reaches a threshold.
        bits = old.to(tl.uint32) & magnitude
        nan |= bits + nan_gap
        big |= (bits + big_gap) & ((bits + inf_gap) ^ 0xFFFFFFFF)
        inf |= (bits + inf_gap) & ((bits + nan_gap) ^ 0xFFFFFFFF)

    if slot >= 0:
        at = first_byte + columns.to(tl.int64) * DIGESTED_SIZE
        keys = key(2 * (at >> 2) + 1) << (8 * (at & 3)).to(tl.uint64)
        tl.atomic_add(sums + 2 * slot, tl.sum(total * keys[None, :]).to(tl.int64), sem="relaxed")
        signs = magnitude ^ 0xFFFFFFFF
        # Three counts of ten bits each, in one sum.
        counts = ((nan & signs) != 0).to(tl.int32) + (((big & signs) != 0).to(tl.int32) << 10)
        counts = tl.sum(counts + (((inf & signs) != 0).to(tl.int32) << 20))
        flags = ((counts & 1023) != 0).to(tl.int64) + 2 * ((counts >> 10 & 1023) != 0).to(tl.int64)
        flags += 4 * ((counts >> 20) != 0).to(tl.int64)
        tl.atomic_or(sums + 2 * slot + 1, flags, flags != 0, sem="relaxed")
