"""Moves in plain torch, a piece at a time: between devices, with odd strides, and wherever there is no kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from omnictl.tensors.batches import Batch, Side
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.digest import FLAG_RANGES, column_keys, row_keys
from omnictl.tensors.moves import Memory, Sums

_PIECE_BYTES = 8 << 20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def working_device(batch: Batch) -> torch.device:
    """Where values are cast and digested: an accelerator if either side is on one."""
    return batch.target.device if batch.target and batch.target.device.type != "cpu" else batch.source.device


@torch.inference_mode()
def run(batch: Batch, sources: Memory, targets: Memory | None, sums: Sums, stream: Any) -> None:
    device = working_device(batch)
    cast_to = batch.cast_to
    bare = batch.slots is None and cast_to == batch.source.dtype
    dense = bare and all(side and side.strides == _row_major(batch) for side in (batch.source, batch.target))
    pieces = [Box.whole(batch.extent)] if dense else batch.pieces(_PIECE_BYTES)
    for start, extent in pieces:
        origin = [outer + inner for outer, inner in zip(batch.origin, start, strict=True)]
        first_word, lead = divmod(origin[-1] * batch.dtype.itemsize, 4)
        if batch.slots is not None:
            rows = _upload(row_keys(batch.shape, origin, extent), device)
            columns = _upload(column_keys(first_word, (lead + extent[-1] * batch.dtype.itemsize + 3) // 4), device)

        for move in range(batch.count):
            source = _view(batch.source, sources, move, start, extent)
            target = _view(batch.target, targets, move, start, extent) if batch.target and targets else None
            if bare and target is not None and target.dtype == source.dtype:
                target.copy_(source, non_blocking=True)
                continue
            values = torch.empty(source.shape, dtype=source.dtype, device=device).copy_(source).view(-1)
            cast = values if cast_to == batch.source.dtype else values.view(batch.source.dtype).to(cast_to)
            if target is not None:
                target.copy_(cast.view(target.dtype).view(target.shape))
            if batch.slots is not None:
                total = sums.on(device, stream)[int(batch.slots[move])]
                total[0] += _digest(cast if batch.dtype == cast_to else values, lead, rows, columns)
                if sums.wants_flags and (checks := FLAG_RANGES.get(batch.source.dtype)):
                    bits = values.view(_INTEGERS[checks.size]) & checks.mask
                    for flag, low, high in checks.ranges:
                        total[1] |= ((bits >= low) & (bits <= high)).any() * flag


def _row_major(batch: Batch) -> Shape:
    """The strides of a side that is one run of bytes, which a device copies with no memory of its own."""
    size = batch.source.dtype.itemsize
    strides = [
        step * size if count > 1 else 0 for step, count in zip(row_major(batch.extent), batch.extent, strict=True)
    ]
    return (*strides[:-1], size)


def _upload(keys: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(keys.view(np.int64)).to(device)


def _view(side: Side, memory: Memory, move: int, start: Shape, extent: Shape) -> torch.Tensor:
    """A piece as integers, with a last dimension of more than one where an element is unaligned or too wide."""
    base = int(side.bases[move])
    storage = memory.tensors[base].untyped_storage()
    address = int(memory.pointers[base] + side.offsets[move]) + side.distance(start)
    offset = address - storage.data_ptr()
    size = side.dtype.itemsize
    unit = 1 if offset % size or address % size else min(size, 8)
    strides = (*(stride // unit for stride in side.strides), 1)
    empty = torch.empty(0, dtype=_INTEGERS[unit], device=side.device)
    return empty.set_(storage, offset // unit, (*extent, size // unit), strides)


def _digest(values: torch.Tensor, lead: int, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The digest of a piece whose rows begin `lead` bytes into a word. `rows` and `columns` are its keys."""
    data = values.view(torch.uint8).view(len(rows), -1)
    if data.shape[1] != 4 * len(columns):
        data = torch.nn.functional.pad(data, (lead, 4 * len(columns) - lead - data.shape[1]))
    words = data.view(-1).view(torch.int32).view(len(rows), -1).long().bitwise_and_(0xFFFFFFFF)
    return words.mul_(columns).sum(1).mul_(rows).sum()
