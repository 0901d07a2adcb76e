"""The Triton kernels of block fp8. One program takes one block."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from omnictl.tensors.fp8 import BLOCK, Matrix, Variant
from omnictl.tensors.moves import Memory
from omnictl.tensors.triton_kernel import FLOATS, key

_WARPS = 4
#: Where every address, stride and edge is a multiple of this many elements, the kernel moves 16 bytes at a time.
_VECTOR = 16


class Table:
    """The matrices of one launch, on their device."""

    def __init__(self, variant: Variant, rows: np.ndarray) -> None:
        fields = Matrix(*rows.T)
        down = (fields.bottom - 1) // BLOCK - fields.top // BLOCK + 1
        across = (fields.right - 1) // BLOCK - fields.left // BLOCK + 1
        counts = np.asarray(down * across)
        table = np.column_stack([rows, np.cumsum(counts) - counts, across])
        matrix_of = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
        self._matrices, self._matrix_of = (torch.from_numpy(part).to(variant.device) for part in (table, matrix_of))
        self._variant, self._sources, self._targets = variant, fields.source, fields.target
        sizes = fields.source_offset, fields.row_stride, fields.target_offset, fields.target_stride
        self._regular = not (np.array([*sizes, fields.left, fields.right]) % _VECTOR).any()
        self._regular &= bool(np.all(fields.column_stride == 1))

    def run(self, sources: Memory, targets: Memory, sums: torch.Tensor, stream: Any) -> None:
        variant = self._variant
        aligned = self._regular and not (sources.pointers[self._sources] % 16).any()
        aligned = aligned and not (variant.stores and (targets.pointers[self._targets] % 16).any())
        # Triton 3.6 gives wrong digests from a launch that also stores 16 bytes at a time, so that takes two.
        both = variant.stores and variant.digests
        launches = [(True, False), (False, True)] if both else [(variant.stores, variant.digests)]
        with torch.cuda.device(self._matrices.get_device()):
            for stores, digests in launches:
                _boxes[(len(self._matrix_of),)](
                    self._matrix_of,
                    self._matrices,
                    sources.table(variant.device, stream),
                    targets.table(variant.device, stream),
                    sums,
                    FLOATS[variant.source],
                    FLOATS[variant.arithmetic],
                    stores,
                    digests,
                    _VECTOR if aligned else 1,
                    BLOCK,
                    num_warps=_WARPS,
                )


def quantise(weight: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, arithmetic: torch.dtype) -> None:
    """Reads a matrix once, for both its scales and its values."""
    with torch.cuda.device(weight.get_device()):
        _whole[(scales.numel(),)](
            weight,
            values,
            scales,
            *weight.shape,
            *weight.stride(),
            FLOATS[arithmetic],
            torch.finfo(arithmetic).eps,
            BLOCK,
            num_warps=_WARPS,
        )


@triton.jit
def _rounded(values, ARITHMETIC: tl.constexpr):  # type: ignore[no-untyped-def]
    return values.to(tl.float32).to(ARITHMETIC).to(tl.float32)


@triton.jit
def _peak_bits(values):  # type: ignore[no-untyped-def]
    """Magnitudes are in the order of their bits, and a NaN is above all, so it reaches the scale."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit
def _divided(values, scale, ARITHMETIC: tl.constexpr):  # type: ignore[no-untyped-def]
    if (scale > 1e-18) & (scale <= 1.0):
        # The steps of a rounded division, without its test of each element's range: such a scale needs none.
        reciprocal = tl.math.div_rn(1.0, scale)
        guesses = values * reciprocal
        quotients = tl.fma(tl.fma(-guesses, scale, values), reciprocal, guesses)
    else:
        quotients = tl.math.div_rn(values, scale)
    quotients = _rounded(quotients, ARITHMETIC) + 0.0
    return tl.clamp(quotients, -448.0, 448.0).to(tl.float8e4nv)


@triton.jit
def _whole(  # type: ignore[no-untyped-def]
    weight,
    quantised,
    scales,
    height,
    width,
    row_stride,
    column_stride,
    ARITHMETIC: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
):
    across = tl.cdiv(width, BLOCK)
    rows = (tl.program_id(0) // across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    inside = (rows < height) & (columns < width)
    values = _rounded(tl.load(weight + rows * row_stride + columns * column_stride, inside, other=0.0), ARITHMETIC)
    scale = _rounded(tl.math.div_rn(_peak_bits(values).to(tl.float32, bitcast=True), 448.0), ARITHMETIC)
    scale = tl.where(scale == 0, EPSILON, scale)
    tl.store(scales + tl.program_id(0), scale)
    tl.store(quantised + rows * width + columns, _divided(values, scale, ARITHMETIC), inside)


@triton.jit
def _multiple(field, VECTOR: tl.constexpr):  # type: ignore[no-untyped-def]
    """In this form the compiler can see what a field is a multiple of."""
    return tl.load(field) // VECTOR * VECTOR


@triton.jit
def _address(pointers, fields, ELEMENT: tl.constexpr, VECTOR: tl.constexpr):  # type: ignore[no-untyped-def]
    first = (tl.load(pointers + tl.load(fields)) + tl.load(fields + 1)).to(tl.pointer_type(ELEMENT))
    if VECTOR > 1:
        first = tl.multiple_of(first, 16)
    return first


@triton.jit
def _boxes(  # type: ignore[no-untyped-def]
    matrix_of,
    matrices,
    sources,
    targets,
    sums,
    SOURCE: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    STORES: tl.constexpr,
    DIGESTS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # The fields are those of a Matrix, then its first program, and how many blocks wide it is.
    matrix = matrices + 19 * tl.load(matrix_of + tl.program_id(0)).to(tl.int64)
    number, across = tl.program_id(0) - tl.load(matrix + 17).to(tl.int32), tl.load(matrix + 18).to(tl.int32)
    top, bottom = tl.load(matrix + 7).to(tl.int32), tl.load(matrix + 8).to(tl.int32)
    left, right = _multiple(matrix + 9, VECTOR).to(tl.int32), _multiple(matrix + 10, VECTOR).to(tl.int32)
    first_column = (left // BLOCK + number % across) * BLOCK
    rows, columns = (top // BLOCK + number // across) * BLOCK + tl.arange(0, BLOCK), first_column + tl.arange(0, BLOCK)
    inside = ((rows >= top) & (rows < bottom))[:, None] & ((columns >= left) & (columns < right))[None, :]
    down, along = (rows - top).to(tl.int64)[:, None], (columns - left).to(tl.int64)[None, :]

    source = _address(sources, matrix, SOURCE, VECTOR) + down * _multiple(matrix + 2, VECTOR)
    source += along if VECTOR > 1 else along * tl.load(matrix + 3)
    values = _rounded(tl.load(source, inside, other=0.0), ARITHMETIC)

    block = tl.load(sources + tl.load(matrix + 13)).to(tl.pointer_type(tl.int32))
    block += tl.load(matrix + 14) + number // across * tl.load(matrix + 15) + number % across
    if DIGESTS or not STORES:
        tl.atomic_max(block + tl.load(matrix + 16), _peak_bits(values), sem="relaxed")
    if DIGESTS or STORES:
        quantised = _divided(values, tl.load(block).to(tl.float32, bitcast=True), ARITHMETIC).to(tl.uint8, bitcast=True)
        if STORES:
            target = _address(targets, matrix + 4, tl.uint8, VECTOR) + down * _multiple(matrix + 6, VECTOR)
            tl.store(target + along, quantised, inside)
        if DIGESTS:  # what lies outside the box was loaded as zeros, which add nothing
            shifted = quantised.to(tl.uint32) << (8 * (columns & 3)).to(tl.uint32)[None, :]
            words = tl.sum(tl.reshape(shifted, (BLOCK, BLOCK // 4, 4)), 2).to(tl.uint64)
            by_row = tl.sum(words * key(2 * (first_column // 4 + tl.arange(0, BLOCK // 4)) + 1)[None, :], 1)
            digest = tl.sum(by_row * key(2 * (tl.load(matrix + 12) + rows)))
            tl.atomic_add(sums + 2 * tl.load(matrix + 11), digest.to(tl.int64), sem="relaxed")
