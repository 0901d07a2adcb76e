"""Copies boxes of tensors, casting and digesting them on the way. Every byte of an update passes through here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from omnictl.tensors import torch_path
from omnictl.tensors.batches import Batch, batches_of
from omnictl.tensors.digest import INFINITE, NAN, TOO_BIG_FOR_HALF
from omnictl.tensors.kernel_path import KernelPath
from omnictl.tensors.moves import Memory, Move, Region, Sums

__all__ = ["INFINITE", "NAN", "TOO_BIG_FOR_HALF", "Copier", "Memory", "Move", "Region", "Sums"]

_CPU = torch.device("cpu")


class Copier:
    """A list of moves, compiled once and run many times. Moves run in no set order, so targets must not overlap.

    Regions are checked against the memory given here, which is not kept. A run may be given other memory, at new
    addresses, whose tensors have the same devices and at least the same room.
    """

    def __init__(self, moves: Sequence[Move], sources: Memory, targets: Memory | None = None) -> None:
        by_device: dict[torch.device, list[Batch]] = {}
        for batch in batches_of(moves, sources, targets):
            by_device.setdefault(torch_path.working_device(batch), []).append(batch)
        self._host = KernelPath(_CPU, by_device.pop(_CPU, []), sources, targets)
        self._devices = {
            device: _DevicePath(device, batches, sources, targets) for device, batches in by_device.items()
        }
        self._events: list[Any] = []

    def run(self, sources: Memory, targets: Memory | None, sums: Sums) -> None:
        """On an accelerator this only queues the work, on the current stream."""
        self._events = []
        for device, path in self._devices.items():
            stream = torch.get_device_module(device).current_stream(device)
            path.run(sources, targets, sums, stream)
            self._events.append(stream.record_event())
        self._host.run(sources, targets, sums, None)

    def wait(self) -> None:
        """Returns when the last run has read and written everything."""
        for event in self._events:
            event.synchronize()


class _DevicePath:
    """One accelerator's moves. One that crosses devices becomes a bare copy, and a digest of its end on this one."""

    def __init__(self, device: torch.device, batches: list[Batch], sources: Memory, targets: Memory | None) -> None:
        first, arrived = [], []
        for batch in batches:
            source, target = batch.source, batch.target
            if not target or source.device == target.device or batch.slots is None:
                first.append(batch)
            elif source.device == device:
                first += [batch._replace(slots=None), batch._replace(target=None)]
            elif source.dtype == target.dtype:
                first.append(batch._replace(slots=None))
                arrived.append(batch._replace(source=target, target=None))
            else:  # flags are of the values before the cast, which never reach the target
                first.append(batch)
        self._first = KernelPath(device, first, sources, targets)
        self._arrived = KernelPath(device, arrived, targets, None) if arrived and targets else None

    def run(self, sources: Memory, targets: Memory | None, sums: Sums, stream: Any) -> None:
        self._first.run(sources, targets, sums, stream)
        if self._arrived and targets:
            self._arrived.run(targets, None, sums, stream)
