"""Runs an engine in a process group of its own."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

from tests.helpers.paths import ROOT

#: Generous, because a loaded machine must pass too.
DEADLINE = 120


_claims = []


def free_port() -> int:
    """Below the ports that the kernel hands out, and claimed against other test runs until this one ends."""
    for port in random.SystemRandom().sample(range(20000, 29000), 1000):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0omnictl-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise AssertionError("no free port")


def eventually(condition, what, seconds=DEADLINE, interval=0.02):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(interval)
    return value


class EngineProcess:
    """Starts `argv` at once, with its output in `log` and this repository importable. `env` adds to ours."""

    def __init__(self, argv, log, env=None):
        self.log = Path(log)
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **(env or {})}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling an engine's source takes longer than its start.
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(
                [str(word) for word in argv],
                env=environment,
                cwd=self.log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.pid = self._process.pid
        self._stopped = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def tail(self, characters=6000) -> str:
        return self.log.read_text(errors="replace")[-characters:]

    def wait_until(self, ready, seconds=480):
        """Returns the first true value of `ready()`. Fails with the log if the engine exits or takes too long."""

        def poll():
            assert self.alive, f"the engine exited with {self._process.returncode}"
            return ready()

        try:
            return eventually(poll, "the engine to start", seconds, interval=0.25)
        except AssertionError as error:
            raise AssertionError(f"{error}; {self.log} ends:\n{self.tail()}") from None

    def terminate(self, seconds=30):
        """Asks the first process alone to end, as a supervisor would, and waits for it."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def stop(self):
        """Ends the whole group."""
        if self._stopped:
            return
        self._stopped = True
        self.terminate(seconds=10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait(DEADLINE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
