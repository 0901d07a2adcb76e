"""Host memory for staging: how much of it is free, and mappings that a forked child does not keep."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

from omnictl.errors import Error, Reason

#: Where the kernel's files are.
ROOT = Path("/")
#: By the controller that /proc/self/cgroup names: the mount, and the names of the limit, the use, and the part of the
#: use that can be reclaimed. The first is cgroup v2's.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
#: Linux's value. Some of conda's Pythons lack `mmap.MADV_HUGEPAGE`.
_MADV_HUGEPAGE = 14

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _unmap_in_child() -> None:
    """Unmaps the staging memory after a fork. A forked data loader would otherwise hold it for as long as it lives."""
    for mapping in list(_mappings):
        with contextlib.suppress(BufferError):
            mapping.close()


os.register_at_fork(after_in_child=_unmap_in_child)


def available() -> int:
    """How much more memory this process may use, within the limits of its cgroup and of each one above that."""
    return max(0, min([node_free(), *_cgroup_room()]))


def node_free() -> int:
    return _field(ROOT / "proc/meminfo", "MemAvailable:") * 1024


def node() -> str:
    """An id of the machine, which is the same in all of its containers."""
    return (ROOT / "proc/sys/kernel/random/boot_id").read_text().strip()


def shared(descriptor: int, size: int) -> torch.Tensor:
    """Maps a file. It is unmapped when the last view of the tensor is gone."""
    return _tensor(mmap.mmap(descriptor, size))


def private(size: int) -> torch.Tensor:
    """Bytes that go back to the system when their last view is gone. Pages are taken as they are written."""
    if size > (free := available()):
        raise too_little(size, f"{free:,} are free")
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        mapping.madvise(_MADV_HUGEPAGE)
    return _tensor(mapping)


def too_little(size: int, cause: str | None) -> Error:
    return Error(Reason.OUT_OF_MEMORY, f"no {size:,} bytes of host memory ({cause}); lower max_staging_bytes")


def _tensor(mapping: mmap.mmap) -> torch.Tensor:
    _mappings.add(mapping)
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8)


def _cgroup_room() -> Iterator[int]:
    for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUPS.keys() & controllers.split(","):
            mount, limit, used, reclaimable = _CGROUPS[controller]
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = ROOT / mount / group
                with contextlib.suppress(OSError, ValueError):  # a group that is not mounted here, or has no limit
                    left = int((folder / limit).read_text()) - int((folder / used).read_text())
                    yield left + _field(folder / "memory.stat", reclaimable)


def _field(path: Path, name: str) -> int:
    return next((int(line.split()[1]) for line in path.read_text().splitlines() if line.startswith(f"{name} ")), 0)
