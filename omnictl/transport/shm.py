"""Shared memory: anonymous files, passed by descriptor. They have no name to leak, and /dev/shm does not limit them."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.transport.buffer import Arena

# Without it Linux refuses a private mapping that is larger than its memory. Python names it only from 3.13.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_RESERVED_AT_ONCE = 4 << 20
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class SharedArena(Arena):
    """It takes memory only as far as it has been reserved."""

    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("omnictl", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, descriptor)
        super().__init__(size, descriptor=descriptor)
        self._file, self._reserved = descriptor, 0
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            self.tensor = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        except OSError as cause:
            raise _too_little(size, cause.strerror) from None

    def reserve(self, start: int, end: int) -> None:
        """A write to a page that the system cannot supply would be SIGBUS, or the end by the OOM killer."""
        if end <= self._reserved:
            return
        end = min(self.size, max(end, self._reserved + _RESERVED_AT_ONCE))
        if end - self._reserved > (free := available()):
            raise _too_little(end, f"{free:,} are free")
        try:
            os.posix_fallocate(self._file, self._reserved, end - self._reserved)
        except OSError as cause:
            raise _too_little(end, cause.strerror) from None
        self._reserved = end


def available() -> int:
    """How much more memory this process may use, within its container's limit."""
    free = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    for folder, limit, used, reclaimable in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):
            left = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            free = min(free, left + _field(Path(folder, "memory.stat"), reclaimable))
    return max(free, 0)


def open_buffer(buffer: pb.Buffer, descriptor: int | None) -> torch.Tensor:
    """The worker's view of an arena or of a checkpoint's file."""
    status = None if descriptor is None else os.fstat(descriptor)
    if (
        descriptor is None
        or status is None
        or not stat.S_ISREG(status.st_mode)
        or not 0 < buffer.size <= status.st_size
    ):
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} came without a file of {buffer.size:,} bytes")
    writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    if writable and not _cannot_shrink(descriptor):
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} is not sealed, so it could shrink while it is read")
    mapping = mmap.mmap(descriptor, buffer.size, mmap.MAP_SHARED if writable else mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


@contextlib.contextmanager
def closing(descriptor: int | None) -> Iterator[None]:
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _cannot_shrink(descriptor: int) -> bool:
    try:
        return bool(fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK)
    except OSError:
        return False


def _field(path: Path, name: str) -> int:
    return next((int(line.split()[1]) for line in path.read_text().splitlines() if line.startswith(f"{name} ")), 0)


def _too_little(size: int, cause: str | None) -> Error:
    return Error(Reason.OUT_OF_MEMORY, f"no {size:,} bytes of shared memory ({cause}); lower max_staging_bytes")
