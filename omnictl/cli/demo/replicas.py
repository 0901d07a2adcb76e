"""The demo's replicas: `omnictl serve`, each in a process of its own."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason


class ReplicaProcess:
    def __init__(self, model: Path, log: Path) -> None:
        self._log = log
        options = ["--listen", "127.0.0.1:0", "--dtype", "bfloat16"]
        # The replicas generate at the same time, and too many threads on too few cores are far slower than one.
        threads = str(max(1, min(4, (os.cpu_count() or 2) // 2)))
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "omnictl", "serve", model, *options],
                env={"OMP_NUM_THREADS": threads, **os.environ, "HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def address(self) -> str:
        """Waits until the replica says where it listens."""
        deadline = Deadline(DEFAULT_SECONDS)
        while self._process.poll() is None:
            for line in self._log.read_text(errors="replace").splitlines(keepends=True):
                if line.startswith("serving ") and line.endswith("\n"):
                    return line.split()[-1]
            deadline.check("a replica to start")
            time.sleep(0.1)
        raise Error(Reason.ENGINE_FAILED, f"a replica did not start:\n{self._log.read_text(errors='replace')[-2000:]}")

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def starting(model: Path, count: int, logs: Path) -> Iterator[list[ReplicaProcess]]:
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(ReplicaProcess(model, logs / f"{number}.log")))
            for number in range(count)
        ]
