"""Shared memory: anonymous files, passed by descriptor. They have no name to leak, and /dev/shm does not limit them.

Between GPUs the memory is pinned at both ends, and the owner's copy engine fills one bucket while the worker reads
another. A worker that shares the model with other ranks has its kernels read just its slices. One that needs every byte
fetches them with its own copy engine, which is faster.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import weakref
from collections.abc import Callable

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.transport import cuda, host_memory, memfd
from omnictl.transport.base import STAGING, Buffer, Packed, Transport, allocate, coarse

#: Takes an offset and a size, and brings those bytes of a buffer to the worker's own copy of it.
Fetch = Callable[[int, int], None]

_RESERVED_AT_ONCE = 4 << 20
#: The default budget of a source on a GPU. Pinning is slow, and staging more would only take away the overlap.
_PINNED_BYTES = 512 << 20

_buffers: weakref.WeakSet[SharedBuffer] = weakref.WeakSet()


def _close_in_child() -> None:
    for buffer in list(_buffers):
        buffer.close_file()


os.register_at_fork(after_in_child=_close_in_child)


class SharedMemory(Transport):
    """Stages in a buffer that the workers on this host map."""

    name = "shm"
    largest_bucket = 128 << 20

    def budget(self, size: int | None, source: torch.device) -> int:
        budget = coarse(host_memory.available() // 4)
        return budget if self.device.type == "cpu" else min(budget, _PINNED_BYTES)

    def allocate(self, size: int, *, lazily: bool) -> Buffer:
        buffer = SharedBuffer(size)
        if not lazily or (self.device.type != "cpu" and size <= _PINNED_BYTES):
            buffer.reserve(size)
            buffer.message.shared.reserved = True
            assert buffer.tensor is not None
            buffer.pinned = cuda.pin(buffer.tensor, self.device)
            sole_workers = len({link.destination.replica.incarnation for link in self.links}) == len(self.links)
            buffer.message.shared.fetch = sole_workers and buffer.pinned is not None and size <= _PINNED_BYTES
        return buffer

    def carry(self, bucket: Packed, buffer: Buffer, deadline: Deadline) -> None:
        assert buffer.tensor is not None
        data, offset = bucket.data, bucket.offset
        buffer.reserve(offset + len(data))
        cuda.copy_aside(buffer.tensor[offset : offset + len(data)], data)


class SharedBuffer(Buffer):
    """A sealed memfd, which takes memory only as far as it has been reserved."""

    def __init__(self, size: int) -> None:
        self._file = memfd.create("omnictl")
        self.close_file = weakref.finalize(self, os.close, self._file)
        self._reserved = 0
        #: Keeps the memory pinned.
        self.pinned: torch.Tensor | None = None
        try:
            os.fchmod(self._file, 0o600)
            os.ftruncate(self._file, size)
            memfd.seal_size(self._file)
            tensor = host_memory.shared(self._file, size)
        except OSError as cause:
            raise host_memory.too_little(size, cause.strerror) from None
        super().__init__(pb.Buffer(id=STAGING, size=size, shared=pb.SharedMemory()), tensor, self._file)
        _buffers.add(self)

    def reserve(self, end: int) -> None:
        """Takes the pages now.

        A write to a page that the system cannot supply would end in SIGBUS or the OOM killer.
        """
        if end <= self._reserved:
            return
        end = min(self.size, max(end, self._reserved + _RESERVED_AT_ONCE))
        if end - self._reserved > (free := host_memory.available()):
            raise host_memory.too_little(end, f"{free:,} are free")
        try:
            os.posix_fallocate(self._file, self._reserved, end - self._reserved)
        except OSError as cause:
            raise host_memory.too_little(end, cause.strerror) from None
        self._reserved = end


def open_buffer(buffer: pb.Buffer, descriptor: int | None, device: torch.device) -> tuple[torch.Tensor, Fetch | None]:
    """The view that a worker on `device` has of an owner's buffer, and what fills that view if it is a copy."""
    status = None if descriptor is None else os.fstat(descriptor)
    if descriptor is None or status is None or not (stat.S_ISREG(status.st_mode) and 0 < buffer.size <= status.st_size):
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} came without a file of {buffer.size:,} bytes")
    if not memfd.cannot_shrink(descriptor):
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} is not sealed, so it could shrink while it is read")
    tensor = host_memory.shared(descriptor, buffer.size)
    pinned = cuda.pin(tensor, device) if buffer.shared.reserved else None
    if pinned is None:
        return tensor, None
    if buffer.shared.fetch:
        with contextlib.suppress(Error):  # the GPU may have no room
            copy = allocate(buffer.size, device)
            return copy, functools.partial(_fetch, copy, tensor, pinned)
    return pinned, None


def _fetch(copy: torch.Tensor, shared: torch.Tensor, _keeps_it_pinned: torch.Tensor, start: int, size: int) -> None:
    cuda.copy_aside(copy[start : start + size], shared[start : start + size])
