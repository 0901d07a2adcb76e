"""Private memory at either end of a broadcast."""

from __future__ import annotations

import contextlib
import mmap

import torch

from omnictl.errors import Error, Reason
from omnictl.transport import cuda_ipc, shm
from omnictl.transport.buffer import Arena, Buffer


class Mirror(Buffer):
    """Memory that each worker allocates for itself, and that broadcasts fill."""

    def __init__(self, size: int, on_host: bool) -> None:
        super().__init__(size)
        self.message.mirror.on_host = self.on_host = on_host


class MirroredArena(Mirror, Arena):
    """What the sender packs at an offset here lands at the same offset there."""

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device.type == "cpu")
        self.tensor = allocate(size, device)


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that go back to the system when their last view is gone. Host pages are taken as they are written."""
    if cuda_ipc.gpu_uuid(device):
        return cuda_ipc.DeviceArena(size, device).tensor
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    if size > (free := shm.available()):
        raise Error(Reason.OUT_OF_MEMORY, f"no {size:,} bytes of memory ({free:,} are free); lower max_staging_bytes")
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
