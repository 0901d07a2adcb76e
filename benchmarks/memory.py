"""How much more memory is in use than before."""

from __future__ import annotations

import contextlib
import gc
import mmap
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import torch


def trim() -> None:
    """Returns cached memory, so that what is taken next shows."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


class MemoryMeter:
    """Counts from when it is made, so buffers that are kept from one update to the next are included.

    `peaks` has the bytes of the whole GPU as "device", of the host's shared memory as "shared", and of private host
    memory for each named group of processes.
    """

    def __init__(self, device: str, processes: dict[str, list[int]]) -> None:
        self._device, self._processes = device, processes
        self._before = self._used()
        self.peaks = dict.fromkeys(self._before, 0)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.002):
                self._sample()

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        self._sample()

    def _sample(self) -> None:
        for kind, used in self._used().items():
            self.peaks[kind] = max(self.peaks[kind], used - self._before[kind])

    def _used(self) -> dict[str, int]:
        used = {name: sum(map(_private_bytes, pids)) for name, pids in self._processes.items()}
        used["shared"] = int(re.findall(r"Shmem:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
        if self._device == "cuda":
            free, total = torch.cuda.mem_get_info()
            used["device"] = total - free
        return used


def _private_bytes(pid: int) -> int:
    _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE
