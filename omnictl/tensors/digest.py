"""The digest of a tensor, and the flags that are raised on the way.

The definition, which never changes. All arithmetic is modulo 2**64.

1. Take the tensor as a matrix: its last dimension is a row, and rows are numbered in row-major order of the other
   dimensions. A scalar is one row of one element.
2. Write each row's elements as little-endian bytes, and pad it with zeros to a multiple of four bytes.
   `word(r, c)` is the c-th little-endian, unsigned 32-bit word of row r.
3. `key(n)` is output n (from 0) of SplitMix64 seeded with 0, with its lowest bit set.
4. The digest is the sum of `word(r, c) * key(2 * r) * key(2 * c + 1)` over all r and c.

Each element adds a term of its own, so the digests of any boxes that partition a tensor add up to the tensor's. Keys
are odd, so a change within one word always shows. Other damage escapes by chance alone: at worst once in 2**32, when
only the top bits of words have changed. It is not cryptographic.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

NAN = 1
TOO_BIG_FOR_HALF = 2
INFINITE = 4


def keys(numbers: np.ndarray) -> np.ndarray:
    """`key(n)` of the definition, for each of `numbers`."""
    z = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> np.uint64(31))) | np.uint64(1)


def row_numbers(shape: Sequence[int], origin: Sequence[int], extent: Sequence[int]) -> np.ndarray:
    """The rows that a box crosses."""
    rows = np.zeros(1, np.int64)
    for size, start, count in zip(shape[:-1], origin, extent, strict=False):
        rows = (rows[:, None] * size + np.arange(start, start + count)).ravel()
    return rows


def row_keys(shape: Sequence[int], origin: Sequence[int], extent: Sequence[int]) -> np.ndarray:
    return keys(2 * row_numbers(shape, origin, extent))


def column_keys(first: int, count: int) -> np.ndarray:
    """The keys of `count` words of a row."""
    return _usual_column_keys()[first : first + count] if first + count <= 1 << 15 else _column_keys(first, count)


def _column_keys(first: int, count: int) -> np.ndarray:
    return keys(2 * np.arange(first, first + count) + 1)


@lru_cache(maxsize=1)
def _usual_column_keys() -> np.ndarray:
    return _column_keys(0, 1 << 15)


class FlagRanges(NamedTuple):
    """Which values of a floating type raise which flag, by their bits read as signed integers."""

    size: int  # of one number, in bytes: a complex element holds two
    mask: int  # drops the sign
    ranges: tuple[tuple[int, int, int], ...]  # a flag, then the lowest and the highest masked bits that raise it


_NOT_FINITE_32 = ((NAN, 0x7F800001, 0x7FFFFFFF), (INFINITE, 0x7F800000, 0x7F800000))
_NOT_FINITE_64 = ((NAN, 0x7FF0000000000001, 2**63 - 1), (INFINITE, 0x7FF0000000000000, 0x7FF0000000000000))
_BY_NAME = {
    "float32": FlagRanges(4, 0x7FFFFFFF, (*_NOT_FINITE_32, (TOO_BIG_FOR_HALF, 0x477FF000, 0x7F7FFFFF))),
    "bfloat16": FlagRanges(
        2, 0x7FFF, ((NAN, 0x7F81, 0x7FFF), (INFINITE, 0x7F80, 0x7F80), (TOO_BIG_FOR_HALF, 0x4780, 0x7F7F))
    ),
    "float16": FlagRanges(2, 0x7FFF, ((NAN, 0x7C01, 0x7FFF), (INFINITE, 0x7C00, 0x7C00))),
    "float64": FlagRanges(8, 2**63 - 1, _NOT_FINITE_64),
    "complex64": FlagRanges(4, 0x7FFFFFFF, _NOT_FINITE_32),
    "complex128": FlagRanges(8, 2**63 - 1, _NOT_FINITE_64),
    "float8_e4m3fn": FlagRanges(1, 0x7F, ((NAN, 0x7F, 0x7F),)),
    "float8_e5m2": FlagRanges(1, 0x7F, ((NAN, 0x7D, 0x7F), (INFINITE, 0x7C, 0x7C))),
    "float8_e4m3fnuz": FlagRanges(1, -1, ((NAN, -0x80, -0x80),)),
    "float8_e5m2fnuz": FlagRanges(1, -1, ((NAN, -0x80, -0x80),)),
    "float8_e8m0fnu": FlagRanges(1, -1, ((NAN, -1, -1),)),
}
FLAG_RANGES = {getattr(torch, name): checks for name, checks in _BY_NAME.items() if hasattr(torch, name)}
