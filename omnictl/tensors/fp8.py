"""Quantises to fp8 with one scale for each square block of a matrix, bit for bit as compressed-tensors does.

A block's peak is its largest magnitude, and its scale is that over 448. The arithmetic runs in the dtype that the
engine's checkpoint has for the scales. A block may lie across shards and buckets, so `Quantiser` takes two steps:
it finds the peaks of any boxes, and quantises any boxes once their scales are known.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl.tensors import copy
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums

BLOCK = 128
DTYPE = torch.float8_e4m3fn
LARGEST = 448.0
#: torch works on this many elements at a time, so that its temporary tensors stay small.
_BAND_ELEMENTS = 1 << 20


class Blocks(NamedTuple):
    """Where the scales and peaks are kept of the blocks that one shard touches."""

    #: An index into the sources' Memory, of a float32 tensor whose two rows are the scales and the peaks.
    base: int
    #: The column at which the shard's blocks begin. They follow in row-major order of `box`, a box of the grid.
    first: int
    box: Box
    #: The type in which the arithmetic runs.
    dtype: torch.dtype


class Matrix(NamedTuple):
    """A move's box at one index of its leading dimensions. The kernel reads these fields in this order."""

    source: int
    source_offset: int  # in bytes
    row_stride: int
    column_stride: int
    target: int
    target_offset: int
    target_stride: int
    top: int
    bottom: int
    left: int
    right: int
    slot: int
    rows_before: int  # in the whole tensor, ahead of this matrix
    blocks: int
    first_block: int
    block_stride: int
    peaks_distance: int


class Variant(NamedTuple):
    """What the matrices of one launch have in common."""

    device: torch.device
    source: torch.dtype
    arithmetic: torch.dtype
    stores: bool
    digests: bool
    #: Whether the target is on another device, which a kernel cannot write.
    crosses: bool


class Quantiser:
    """A `Copier` for moves of which some become fp8.

    A move with no target and no slot only finds its blocks' peaks. A move that is digested finds them too, which
    shows whether the scales are still those of the values.
    """

    def __init__(self, moves: Sequence[tuple[Move, Blocks | None]], sources: Memory, targets: Memory | None) -> None:
        self._plain = Copier([move for move, blocks in moves if blocks is None], sources, targets)
        self._matrices: dict[Variant, list[Matrix]] = {}
        for move, blocks in moves:
            if blocks is not None:
                device = sources.devices[move.source.base]
                crosses = bool(move.target and targets and targets.devices[move.target.base] != device)
                variant = Variant(device, move.source.dtype, blocks.dtype, bool(move.target), move.slot >= 0, crosses)
                columns = sources.tensors[blocks.base].shape[1]
                self._matrices.setdefault(variant, []).extend(_matrices(move, blocks, columns))
        self._tables: dict[Variant, Any] = {}
        self._events: list[Any] = []

    @torch.inference_mode()
    def run(self, sources: Memory, targets: Memory | None, sums: Sums) -> None:
        self._plain.run(sources, targets, sums)
        self._events = []
        for variant, matrices in self._matrices.items():
            device = variant.device
            stream = None if device.type == "cpu" else torch.get_device_module(device).current_stream(device)
            if not variant.crosses and (kernel := kernel_for(device)):
                if variant not in self._tables:
                    self._tables[variant] = kernel.Table(variant, np.array(matrices, np.int64))
                self._tables[variant].run(sources, targets or sources, sums.on(device, stream), stream)
            else:
                for matrix in matrices:
                    _run_in_torch(variant, matrix, sources, targets, sums)
            if stream is not None:
                self._events.append(stream.record_event())

    def wait(self) -> None:
        self._plain.wait()
        for event in self._events:
            event.synchronize()


def grid_of(shape: Sequence[int]) -> Shape:
    """The shape of a weight's scales."""
    return *shape[:-2], -(-shape[-2] // BLOCK), -(-shape[-1] // BLOCK)


def scales_of(peaks: torch.Tensor, arithmetic: torch.dtype) -> torch.Tensor:
    """The float32 scales of blocks with these peaks."""
    # A GPU would multiply by the reciprocal of a Python number, which rounds differently.
    scales = peaks.to(arithmetic) / torch.full((), LARGEST, dtype=arithmetic, device=peaks.device)
    return scales.masked_fill_(scales == 0, torch.finfo(arithmetic).eps).float()


@torch.no_grad()
def quantise(weight: torch.Tensor, arithmetic: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp8 values and float32 scales of a whole weight, or of a box of one that starts at a block's corner."""
    values = torch.empty(weight.shape, dtype=DTYPE, device=weight.device)
    scales = torch.empty(grid_of(weight.shape), dtype=torch.float32, device=weight.device)
    kernel = kernel_for(weight.device)
    if weight.ndim > 2:
        for index, matrix in enumerate(weight):
            values[index], scales[index] = quantise(matrix, arithmetic)
    elif kernel:
        kernel.quantise(weight, values, scales, arithmetic)
    else:
        for top, bottom in _bands(0, *weight.shape):
            blocks = _as_blocks(weight[top:bottom], 0, 0, arithmetic)
            own = scales[top // BLOCK : -(-bottom // BLOCK)]
            own.copy_(scales_of(blocks.abs().amax((1, 3)), arithmetic))
            values[top:bottom] = _divided(blocks, own)[: bottom - top, : weight.shape[1]]
    return values, scales


def kernel_for(device: torch.device) -> Any:
    """The Triton kernels, or None where torch does the work."""
    return _load_kernel(device) if device.type == "cuda" and "cuda" in copy.with_kernel else None


@functools.cache
def _load_kernel(device: torch.device) -> Any:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (9, 0):  # Triton's casts round twice there
        return None
    try:
        from omnictl.tensors import fp8_kernel
    except ImportError:  # the copier warns of that
        return None
    return fp8_kernel


def _matrices(move: Move, blocks: Blocks, columns: int) -> Iterator[Matrix]:
    box = Box(move.origin, move.extent)
    source = move.source
    steps = row_major(blocks.box.extent)
    target = move.target or Region(0, 0, (0,) * len(move.shape), DTYPE)
    (top, left), (height, width) = box.origin[-2:], box.extent[-2:]
    for index in itertools.product(*(range(part.start, part.stop) for part in box.slices()[:-2])):
        corner = Box((*index, top, left), ())
        block = Box((*index, top // BLOCK, left // BLOCK), ())
        yield Matrix(
            source.base,
            source.offset + box.offset(corner, source.strides) * source.dtype.itemsize,
            source.strides[-2],
            source.strides[-1],
            target.base,
            target.offset + box.offset(corner, target.strides),
            target.strides[-2],
            top,
            top + height,
            left,
            left + width,
            move.slot,
            sum(at * step for at, step in zip(index, row_major(move.shape[:-1]), strict=False)),
            blocks.base,
            blocks.first + blocks.box.offset(block, steps),
            steps[-2],
            columns,
        )


def _run_in_torch(variant: Variant, matrix: Matrix, sources: Memory, targets: Memory | None, sums: Sums) -> None:
    size = (matrix.bottom - matrix.top, matrix.right - matrix.left)
    state = sources.tensors[matrix.blocks].data
    source = _view(
        sources.tensors[matrix.source], matrix.source_offset, size, (matrix.row_stride, matrix.column_stride)
    )
    for top, bottom in _bands(matrix.top, matrix.bottom, size[1]):
        rows = slice(top - matrix.top, bottom - matrix.top)
        above = top % BLOCK
        before = matrix.left % BLOCK
        blocks = _as_blocks(source[rows], above, before, variant.arithmetic)
        first = matrix.first_block + (top // BLOCK - matrix.top // BLOCK) * matrix.block_stride
        scales, peaks = state.as_strided((2, *blocks.shape[::2]), (state.stride(0), matrix.block_stride, 1), first)
        if variant.digests or not variant.stores:
            peaks.copy_(torch.maximum(peaks, blocks.abs().amax((1, 3))))
        if not (variant.digests or variant.stores):
            continue
        values = _divided(blocks, scales)[above : above + bottom - top, before : before + size[1]]
        if variant.stores and targets:
            target = _view(targets.tensors[matrix.target], matrix.target_offset, size, (matrix.target_stride, 1))
            target[rows].copy_(values.view(torch.uint8))
        if variant.digests:
            shape = (matrix.rows_before + bottom, matrix.right)
            origin = (matrix.rows_before + top, matrix.left)
            move = Move(matrix.slot, shape, origin, values.shape, Region(0, 0, values.stride(), DTYPE), None, DTYPE)
            memory = Memory([values])
            Copier([move], memory).run(memory, None, sums)


def _view(tensor: torch.Tensor, offset: int, size: Shape, strides: Shape) -> torch.Tensor:
    return tensor.detach().as_strided(size, strides, tensor.storage_offset() + offset // tensor.itemsize)


def _bands(top: int, bottom: int, width: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that end between blocks."""
    step = max(1, _BAND_ELEMENTS // (BLOCK * max(width, 1))) * BLOCK
    return itertools.pairwise([top, *range(top // BLOCK * BLOCK + step, bottom, step), bottom])


def _as_blocks(values: torch.Tensor, above: int, before: int, arithmetic: torch.dtype) -> torch.Tensor:
    """Pads with zeros to whole blocks, which then lie along dimensions 1 and 3."""
    padding = before, -(before + values.shape[1]) % BLOCK, above, -(above + values.shape[0]) % BLOCK
    padded = torch.nn.functional.pad(values.to(arithmetic), padding) if any(padding) else values.to(arithmetic)
    return padded.reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK)


def _divided(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The fp8 values of whole blocks, as a matrix."""
    quotients = blocks / scales.to(blocks.dtype)[:, None, :, None]
    # compressed-tensors adds its zero point, which turns -0 into 0.
    return quotients.add_(0.0).clamp_(-LARGEST, LARGEST).to(DTYPE).reshape(len(blocks) * BLOCK, -1).contiguous()
