"""Copies boxes of tensors, casting and digesting them on the way. Every byte of an update passes through here."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch

from omnictl.tensors import c_kernel, torch_path
from omnictl.tensors.batches import Batch, batches_of
from omnictl.tensors.digest import INFINITE, NAN, TOO_BIG_FOR_HALF
from omnictl.tensors.moves import Memory, Move, Region, Sums
from omnictl.tensors.tables import Kernel, Launch, lay_out

__all__ = ["INFINITE", "NAN", "TOO_BIG_FOR_HALF", "Copier", "Memory", "Move", "Region", "Sums"]

#: The device types that have a kernel, less those where it has failed to load.
with_kernel = {"cpu", "cuda"}

_log = logging.getLogger("omnictl")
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
        self._host = _Pass(_CPU, by_device.pop(_CPU, []), sources, targets)
        #: For each accelerator, the pass over the sources, and the pass that digests what has arrived in the targets.
        self._devices: dict[torch.device, tuple[_Pass, _Pass | None]] = {}
        for device, batches in by_device.items():
            first, arrived = _split_crossings(device, batches)
            second = _Pass(device, arrived, targets, None) if arrived and targets else None
            self._devices[device] = _Pass(device, first, sources, targets), second
        self._events: list[Any] = []

    def run(self, sources: Memory, targets: Memory | None, sums: Sums) -> None:
        """Copies, and adds the digests to `sums`. On an accelerator it only queues the work, on the current stream."""
        self._events = []
        for device, (first, second) in self._devices.items():
            stream = torch.get_device_module(device).current_stream(device)
            first.run(sources, targets, sums, stream)
            if second and targets:
                second.run(targets, None, sums, stream)
            self._events.append(stream.record_event())
        self._host.run(sources, targets, sums, None)

    def wait(self) -> None:
        """Returns when the last run has read and written everything."""
        for event in self._events:
            event.synchronize()


def _split_crossings(device: torch.device, batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Splits each move between devices into a bare copy, and a digest of the side that is on `device`.

    Returns the batches that can run at once, and the digests that must wait for their copy.
    """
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
    return first, arrived


class _Pass:
    """Runs batches on one device: in its kernel where it has one that takes them, and otherwise in torch."""

    def __init__(self, device: torch.device, batches: Sequence[Batch], sources: Memory, targets: Memory | None) -> None:
        self._device = device
        self._batches = batches
        self._compile(sources, targets)

    def run(self, sources: Memory, targets: Memory | None, sums: Sums, stream: Any) -> None:
        if self._awaits_kernel or (self._launches and self._alignment != _alignment(sources, targets)):
            self._compile(sources, targets)
        for launch in self._launches:
            pointers = sources.table(self._device, stream), (targets or sources).table(self._device, stream)
            self._kernel.run(launch, *pointers, sums.on(self._device, stream))
        for batch in self._others:
            torch_path.run(batch, sources, targets, sums, stream)

    def _compile(self, sources: Memory, targets: Memory | None) -> None:
        self._alignment = _alignment(sources, targets)
        self._awaits_kernel = False
        self._launches: list[Launch] = []
        self._others = self._batches
        if not self._batches or self._device.type not in with_kernel:
            return
        try:
            if self._device == _CPU and not c_kernel.ready(sum(batch.nbytes for batch in self._batches)):
                self._awaits_kernel = True
                return
            self._kernel = self._new_kernel()
            launches, others = lay_out(self._kernel, self._device, self._batches, sources, targets)
            for launch in launches:
                self._kernel.load(launch)
            self._launches = launches
            self._others = others
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            with_kernel.discard(self._device.type)
            needs = "a C compiler (cc)" if self._device == _CPU else "Triton and a C compiler"
            _log.warning("Copies on %s will be slower: the fast way needs %s (%r)", self._device, needs, error)

    def _new_kernel(self) -> Kernel:
        if self._device == _CPU:
            return c_kernel.CKernel()
        from omnictl.tensors.triton_kernel import TritonKernel

        return TritonKernel()


def _alignment(sources: Memory, targets: Memory | None) -> tuple[bytes, bytes]:
    return sources.alignment, targets.alignment if targets else b""
