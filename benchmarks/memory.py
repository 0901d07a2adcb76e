"""How much more memory is in use than before, in the trainer and the engine together."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


class MemoryMeter:
    """Counts from when it is made, so buffers that are kept from one update to the next are included."""

    def __init__(self, device: str, engine_pid: int) -> None:
        self._device, self._engine_pid = device, engine_pid
        self._before = self._used()

    def peak_during(self, function: Callable[[], object]) -> int:
        done = threading.Event()

        def watch() -> int:
            peak = self._used()
            while not done.wait(0.0005):
                peak = max(peak, self._used())
            return max(peak, self._used())

        with ThreadPoolExecutor(1) as pool:
            peak = pool.submit(watch)
            try:
                function()
            finally:
                done.set()
        return max(0, peak.result() - self._before)

    def _used(self) -> int:
        if self._device == "cuda":
            free, total = torch.cuda.mem_get_info()
            return total - free
        private = sum(_field(f"/proc/{pid}/status", "RssAnon") for pid in ("self", self._engine_pid))
        return private + _field("/proc/meminfo", "Shmem")


def _field(path: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) << 10 if found else 0
