"""Moves within host memory that the kernel does not take: numpy, on pieces that fit the cache."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl.tensors.batches import Batch, Shape, Side
from omnictl.tensors.digest import ALARMS, Alarms, column_keys, row_keys
from omnictl.tensors.moves import Memory, Sums

_CACHED_BYTES = 1 << 20  # read once from memory, then again from the cache
_TASK_BYTES = 16 << 20
_SMALL_BYTES = 64 << 10  # smaller boxes are gathered and handled many at a time
_THREAD_BYTES = 4 << 20
_MOST_THREADS = 16
_SERIAL_ELEMENTS = 32768  # torch starts threads of its own for more


class _Task(NamedTuple):
    batch: Batch
    moves: slice  # several only if the boxes are small
    start: Shape
    extent: Shape


class HostPath:
    def __init__(self, batches: Sequence[Batch]) -> None:
        self._tasks = [task for batch in batches for task in _tasks(batch)]
        self._bytes = sum(batch.nbytes for batch in batches)

    def run(self, sources: Memory, targets: Memory | None, sums: Sums) -> None:
        in_threads(lambda task: _run(task, sources, targets, sums), self._tasks, self._bytes)


def in_threads(function: Callable[[Any], None], tasks: Sequence[Any], size: int) -> None:
    """Shares the tasks among as many threads as `size` bytes are worth. None outlives the call to meet a fork."""
    remaining = iter(tasks)

    def work() -> None:
        for task in remaining:
            function(task)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    others = min(cores, _MOST_THREADS, size // _THREAD_BYTES) - 1
    if others < 1:
        return work()
    with ThreadPoolExecutor(others, "omnictl-copy") as pool:
        futures = [pool.submit(work) for _ in range(others)]
        work()
    for future in futures:
        future.result()


def _tasks(batch: Batch) -> Iterator[_Task]:
    size = math.prod(batch.extent[:-1]) * max(8, batch.extent[-1] * batch.itemsize)
    step = _CACHED_BYTES // size if size <= _SMALL_BYTES else 1
    # Rows are taken a few at a time only from a matrix; anything else is cut to the cache's size here.
    for start, extent in batch.pieces(_TASK_BYTES if len(batch.extent) == 2 else _CACHED_BYTES):
        for first in range(0, batch.count, step):
            yield _Task(batch, slice(first, min(first + step, batch.count)), start, extent)


def _run(task: _Task, sources: Memory, targets: Memory | None, sums: Sums) -> None:
    batch, moves, start, extent = task
    source = _Boxes(batch.source, sources, task)
    target = _Boxes(batch.target, targets, task) if batch.target and targets else None
    alarms = ALARMS.get(batch.source.dtype) if sums.wants_flags else None
    digested, cast_to = batch.slots is not None, batch.cast_to
    count = moves.stop - moves.start
    flags, row_sums = np.zeros(count, np.uint8), []
    first_byte = (batch.origin[-1] + start[-1]) * batch.dtype.itemsize
    columns = column_keys(first_byte // 4, (first_byte % 4 + extent[-1] * batch.dtype.itemsize + 3) // 4)

    step = max(1, _CACHED_BYTES // (math.prod(extent[1:]) * batch.itemsize))
    for row in range(0, extent[0], step):
        rows = slice(row, row + step)
        values = source.read(rows)
        cast = values if cast_to == batch.source.dtype else _cast(values, batch.source.dtype, cast_to)
        if digested:
            words = _words(cast if batch.dtype == cast_to else values, first_byte % 4)
            row_sums.append(np.einsum("...c,c->...", words, columns).reshape(count, -1))
            if alarms:
                _raise_flags(values, alarms, flags)
        if target:
            target.write(rows, cast)

    if batch.slots is not None:
        origin = [outer + inner for outer, inner in zip(batch.origin, start, strict=True)]
        sums.add(batch.slots[moves], np.concatenate(row_sums, 1) @ row_keys(batch.shape, origin, extent), flags)


class _Boxes:
    """One side of a task, as raw elements in an array of [move, *extent]."""

    def __init__(self, side: Side, memory: Memory, task: _Task) -> None:
        addresses = memory.pointers[side.bases[task.moves]] + side.offsets[task.moves]
        several = len(addresses) > 1
        lowest = int(addresses.min() if several else addresses[0])
        # Several boxes are picked from an array that has one starting at every byte: one call gathers them all.
        self._picked = addresses - lowest if several else slice(None)
        size = side.dtype.itemsize
        # By address, since Tensor.numpy() would stop the storage from ever being resized, which FSDP needs.
        interface = {
            "data": (lowest + side.distance(task.start), False),
            "shape": (int(addresses.max()) - lowest + 1 if several else 1, *task.extent),
            "strides": (1, *side.strides),
            "typestr": f"<i{size}" if size <= 8 else f"<c{size}",
        }
        self._array = np.asarray(SimpleNamespace(__array_interface__=interface))
        self._dense_rows = side.strides[-1] == size

    def read(self, rows: slice) -> np.ndarray:
        """The elements of a row are adjacent in the result."""
        values = self._array[self._picked, rows]
        return values if self._dense_rows and isinstance(self._picked, slice) else np.ascontiguousarray(values)

    def write(self, rows: slice, values: np.ndarray) -> None:
        self._array[self._picked, rows] = values


def _cast(values: np.ndarray, old: torch.dtype, new: torch.dtype) -> np.ndarray:
    result = np.empty(values.shape, f"i{new.itemsize}")
    source = torch.from_numpy(np.require(values, requirements=["C", "A"]).reshape(-1)).view(old)
    target = torch.from_numpy(result.reshape(-1)).view(new)
    torch._foreach_copy_(target.split(_SERIAL_ELEMENTS), source.split(_SERIAL_ELEMENTS))
    return result


def _words(values: np.ndarray, lead: int) -> np.ndarray:
    """The rows as 32-bit words, given that they start `lead` bytes into one."""
    width = values.shape[-1] * values.itemsize
    if not lead and not width % 4:
        return values.view(np.uint32)
    padded = np.zeros((*values.shape[:-1], (lead + width + 3) // 4 * 4), np.uint8)
    padded[..., lead : lead + width] = values.view(np.uint8)
    return padded.view(np.uint32)


def _raise_flags(values: np.ndarray, alarms: Alarms, flags: np.ndarray) -> None:
    bits = values.view(f"i{alarms.size}")
    # Weights are nearly all below 2, where the exponent's top bit is clear. One pass shows that.
    if alarms.size > 1 and not int(np.bitwise_or.reduce(bits, None)) >> (8 * alarms.size - 2) & 1:
        return
    bits = (bits & alarms.mask).reshape(len(flags), -1)
    largest = bits.max()
    for flag, low, high in alarms.ranges:
        if largest >= low:
            flags[((bits >= low) & (bits <= high)).any(1)] |= flag
