"""What a copier is told to do, the memory that it does it in, and where its results add up."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch


class Region(NamedTuple):
    """Where the first element of a box is, and how to reach the others."""

    base: int  # an index into a Memory
    offset: int  # in bytes, from that tensor's data_ptr()
    strides: tuple[int, ...]  # in elements
    dtype: torch.dtype


class Move(NamedTuple):
    """One box of a tensor, to copy and to digest."""

    slot: int  # which digest and flags it adds to; -1 for none
    shape: tuple[int, ...]  # of the whole tensor
    origin: tuple[int, ...]
    extent: tuple[int, ...]
    source: Region
    target: Region | None  # None to digest only
    dtype: torch.dtype  # the digest is of the source's values in this type: the source's own, or the target's


class Memory:
    """The tensors that regions refer to. A region may address anything in its tensor's storage."""

    def __init__(self, tensors: Sequence[torch.Tensor], pointers: Sequence[int] | None = None) -> None:
        self.tensors = tensors
        self.pointers = np.array([tensor.data_ptr() for tensor in tensors] if pointers is None else pointers, np.int64)
        self._tables: dict[Any, torch.Tensor] = {}

    def measured(self) -> Memory:
        """Reads the tensors' devices and bounds now, so that moves can be compiled while the tensors are empty."""
        _ = self.devices, self.bounds
        return self

    @cached_property
    def devices(self) -> list[torch.device]:
        return [tensor.device for tensor in self.tensors]

    @cached_property
    def bounds(self) -> np.ndarray:
        """For each tensor, the offsets at which its storage starts and ends. They hold if the storage has moved."""
        starts = np.array([-tensor.storage_offset() * tensor.itemsize for tensor in self.tensors], np.int64)
        sizes = np.array([tensor.untyped_storage().nbytes() for tensor in self.tensors], np.int64)
        return np.stack([starts, starts + sizes], 1)

    @cached_property
    def alignment(self) -> bytes:
        """How far past a multiple of 16 bytes each tensor starts."""
        return (self.pointers & 15).astype(np.uint8).tobytes()

    def table(self, device: torch.device, stream: Any) -> torch.Tensor:
        """The pointers, for a kernel on that stream to read. The upload does not wait for the stream's earlier work."""
        if stream not in self._tables:
            self._tables[stream] = torch.from_numpy(self.pointers).to(device, non_blocking=True)
        return self._tables[stream]


class Sums:
    """A digest and flags for each slot, added up over runs on any devices. Runs on the CPU must take turns."""

    def __init__(self, slots: int, flags: bool = True) -> None:
        self.wants_flags = flags  # if not, flags may be left unset, which saves the CPU a pass
        self._slots = slots
        self._partial: dict[Any, torch.Tensor] = {}
        self._lock = threading.Lock()

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The digests (uint64) and the flags (uint8). Waits for the devices."""
        return self.fetch()()

    def fetch(self) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        """Starts to `read`, and returns the function that finishes.

        That function, on any thread, waits only for the work that has been queued so far.
        """
        with self._lock:
            partial = dict(self._partial)
        arriving: list[tuple[torch.Tensor, Any]] = []
        for stream, tensor in partial.items():
            if stream is None:
                arriving.append((tensor, None))
                continue
            with torch.get_device_module(tensor.device).stream(stream):
                arriving.append((tensor.to("cpu", non_blocking=True), stream.record_event()))

        def result() -> tuple[np.ndarray, np.ndarray]:
            digests = np.zeros(self._slots, np.uint64)
            flags = np.zeros(self._slots, np.uint8)
            for tensor, event in arriving:
                if event is not None:
                    event.synchronize()
                values = tensor.numpy()[:-1]
                digests += values[:, 0].view(np.uint64)
                flags |= values[:, 1].astype(np.uint8)
            return digests, flags

        return result

    def on(self, device: torch.device, stream: Any) -> torch.Tensor:
        """Rows of (digest, flags) for work on one stream to add to. A spare last row keeps it from being empty."""
        with self._lock:
            if stream not in self._partial:
                self._partial[stream] = torch.zeros(self._slots + 1, 2, dtype=torch.int64, device=device)
            return self._partial[stream]
