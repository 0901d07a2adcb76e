"""Moves within one GPU: lays them out as tables for the kernel, one launch for each kind of cast."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from omnictl.tensors import torch_path
from omnictl.tensors.batches import Batch, Side
from omnictl.tensors.digest import ALARMS, row_numbers
from omnictl.tensors.moves import Memory, Sums

if TYPE_CHECKING:
    from omnictl.tensors.triton_kernel import Variant

logger = logging.getLogger(__name__)

_MOST_MATRICES = 1024  # for one box of more than two dimensions
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class KernelPath:
    """Runs batches on one accelerator: in the kernel where it can, else in plain torch."""

    #: The device types on which Triton has not failed.
    usable = frozenset({"cuda"})

    def __init__(self, device: torch.device, batches: Sequence[Batch], sources: Memory, targets: Memory | None) -> None:
        self._device, self._batches = device, batches
        self._compile(sources, targets)

    def run(self, sources: Memory, targets: Memory | None, sums: Sums, stream: Any) -> None:
        if self._alignment != _alignment(sources, targets):
            self._compile(sources, targets)
        for variant, matrix_of, matrices in self._launches:
            pointers = sources.table(self._device), (targets or sources).table(self._device)
            self._launch(variant, len(matrix_of), matrix_of, matrices, *pointers, sums.on(self._device, stream))
        for batch in self._others:
            torch_path.run(batch, sources, targets, sums, stream)

    def _compile(self, sources: Memory, targets: Memory | None) -> None:
        self._alignment = _alignment(sources, targets)
        self._launches: list[tuple[Variant, torch.Tensor, torch.Tensor]] = []
        self._others = self._batches
        if self._device.type in KernelPath.usable and self._batches:
            try:
                self._launches, self._others = self._tables(sources, targets)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton also needs a C compiler, a writable cache and a GPU that it knows
                KernelPath.usable -= {self._device.type}
                logger.warning("Triton is not usable, so updates are copied in plain torch, slowly: %r", error)

    def _tables(self, sources: Memory, targets: Memory | None) -> tuple[list, list[Batch]]:
        from omnictl.tensors import triton_kernel

        self._launch, tiling = triton_kernel.launch, triton_kernel.TILING
        groups: dict[Variant, list[np.ndarray]] = {}
        others = []
        for batch in self._batches:
            if found := _for_kernel(batch, sources, targets):
                groups.setdefault(found[0], []).append(found[1])
            else:
                others.append(batch)

        launches = []
        for variant, parts in groups.items():
            table = np.concatenate(parts)
            pieces = -(-table[:, 1] // tiling.band) * -(-table[:, 2] * variant.vector // tiling.columns)
            table[:, 0] = np.cumsum(pieces) - pieces
            matrix_of = torch.from_numpy(np.repeat(np.arange(len(table), dtype=np.int32), pieces)).to(self._device)
            matrices = torch.from_numpy(table).to(self._device)
            self._launch(variant, 0, matrix_of, *[matrices] * 4)
            launches.append((variant, matrix_of, matrices))
        return launches, others


def _alignment(sources: Memory, targets: Memory | None) -> tuple[bytes, bytes]:
    return sources.alignment, targets.alignment if targets else b""


def _for_kernel(batch: Batch, sources: Memory, targets: Memory | None) -> tuple[Variant, np.ndarray] | None:
    from omnictl.tensors.triton_kernel import Variant

    sides = [(batch.source, sources), *([(batch.target, targets)] if batch.target and targets else [])]
    if len({side.device for side, _ in sides}) > 1:
        return None
    # The largest power of two, up to 16, that divides every row's address.
    starts = [int(np.bitwise_or.reduce(side.addresses(memory))) for side, memory in sides]
    aligned = math.gcd(16, *starts, *(stride for side, _ in sides for stride in side.strides[:-1]))
    if any(start % side.dtype.itemsize for start, (side, _) in zip(starts, sides, strict=True)):
        return None
    dense = aligned == 16 and all(side.strides[-1] == side.dtype.itemsize for side, _ in sides)

    old, new, size, width = batch.source.dtype, batch.cast_to, batch.source.dtype.itemsize, batch.extent[-1]
    if old != new:
        strides = [stride // side.dtype.itemsize for side, _ in sides for stride in side.strides[:-1]]
        vector = 8 if dense and math.gcd(width, *strides) % 8 == 0 else 1
    elif dense and width * size % 16 == 0 and batch.origin[-1] * size % 4 == 0:
        # As words, every type takes the same kernel, and a 16-bit one half the multiplications.
        old, new, vector, width = torch.int32, torch.int32, 4, width * size // 4
    elif size in _RAW:
        old, new, vector = _RAW[size], _RAW[size], 1
    else:
        return None
    variant = Variant(old, new, bool(batch.target), batch.dtype != batch.source.dtype, vector)
    matrices = _matrices(batch, variant, width)
    return None if matrices is None else (variant, matrices)


def _matrices(batch: Batch, variant: Variant, width: int) -> np.ndarray | None:
    """The kernel's table: a row for each matrix of each move."""
    target = batch.target or batch.source
    # Outer dimensions join the rows while they continue them, in the tensor and in both memories.
    axis, height = len(batch.extent) - 2, batch.extent[-2]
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
    outer, gaps = batch.extent[:axis], _gaps(batch.source.dtype)
    if gaps is None or math.prod(outer) > _MOST_MATRICES or max(height, width) >= 2**30:
        return None

    def place(side: Side, dtype: torch.dtype) -> list[Any]:
        distances = np.zeros(1, np.int64)
        for count, stride in zip(outer, side.strides, strict=False):
            distances = (distances[:, None] + np.arange(count) * stride).ravel()
        strides = side.strides[-2] // (dtype.itemsize * variant.vector), side.strides[-1] // dtype.itemsize
        return [side.bases[:, None], side.offsets[:, None] + distances, *strides]

    fields = [
        0,  # its first program, once that is known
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
    """A mask that drops signs, then how far below the sign bit NaN, too big and infinity start, for a whole word."""
    alarms = ALARMS.get(dtype)
    if alarms is None:
        return 0, 0, 0, 0
    if alarms.size > 4 or alarms.mask < 0:
        return None
    sign = alarms.mask + 1
    (_, nan, _), (_, big, largest) = (*alarms.ranges, (0, sign, alarms.mask))[:2]
    everywhere = 0xFFFFFFFF // (2 * sign - 1)
    return tuple(everywhere * value for value in (alarms.mask, sign - nan, sign - big, alarms.mask - largest))
