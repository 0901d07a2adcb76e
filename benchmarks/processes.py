"""Runs cases, each with a trainer and an engine in processes of their own."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from benchmarks import measure, remote, tracer
from benchmarks.cases import Case, Row
from benchmarks.engines import base
from benchmarks.measure import Options, Result

# Forking saves every case two imports of torch. It is safe because this process never touches CUDA or gRPC.
_FORK = multiprocessing.get_context("fork")
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
QUIET |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}


def run(cases: list[Case], options: Options) -> Iterator[tuple[Case, Row, Result]]:
    os.environ.update(QUIET, **{tracer.VARIABLE: "1" if options.profile else ""})
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    resource_tracker.ensure_running()  # one for all, or a receiver's reports verl's shared memory as leaked
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Real engines are slow to start, so they start side by side. Nothing is timed until all are idle.
    slow = [case for case in cases if case.engine != "embedded"]
    for together in [slow, *([case] for case in cases if case not in slow)]:
        with contextlib.ExitStack() as stack:
            pairs = [stack.enter_context(contextlib.closing(Pair(case, options))) for case in together]
            for pair in pairs:
                pair.wait_for_start()
            for pair in pairs:
                yield from pair.results()
                pair.close()


class Pair:
    """One case's trainer and engine."""

    def __init__(self, case: Case, options: Options) -> None:
        self._case, self._timeout, self._began = case, options.timeout, time.monotonic()
        self._failure: str | None = None
        # A folder in memory is the best case for an engine that loads its adapters from files.
        roomy = shutil.disk_usage("/dev/shm").free > 2 << 30
        self._folder = Path(tempfile.mkdtemp(dir="/dev/shm" if roomy else None))
        to_engine, to_trainer = _FORK.Pipe()
        self._pipe, to_parent = _FORK.Pipe()
        self._engine = _start(remote.serve, to_trainer, base.start, case, self._folder)
        self._trainer = _start(measure.main, case, options, self._folder, to_engine, to_parent)
        self._running = [self._engine, self._trainer]

    def wait_for_start(self) -> None:
        if self._receive(self._began + self._timeout):
            print(f"{self._case.name} is up after {time.monotonic() - self._began:.0f} s", file=sys.stderr, flush=True)

    def results(self) -> Iterator[tuple[Case, Row, Result]]:
        if not self._failure:
            self._pipe.send("go")
        for row in self._case.rows:
            # The trainer ends a row at the timeout by itself, unless it is stuck outside Python.
            result = self._receive(time.monotonic() + self._timeout + 10)
            yield self._case, row, result or {"error": self._failure}
        if not self._failure:
            self._trainer.join(10)

    def _receive(self, deadline: float) -> Any:
        """Returns None once either process has failed."""
        while not self._failure:
            # A process's sentinel stays open while any of its children lives, so ask rather than wait on it.
            codes = self._trainer.exitcode, self._engine.exitcode
            with contextlib.suppress(EOFError):
                if self._pipe.poll(0.1):
                    return self._pipe.recv()
            if codes[0] is not None or codes[1]:
                self._failure = "a process ended (exit codes: trainer {}, engine {})".format(*codes)
            elif time.monotonic() > deadline:
                self._failure = f"no answer in {self._timeout:.0f} s"
        return None

    def close(self) -> None:
        while self._running:
            process = self._running.pop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        shutil.rmtree(self._folder, ignore_errors=True)


def _start(function: Callable[..., None], *args: object) -> Any:
    def in_own_group() -> None:
        os.setpgrp()  # so that the processes that it starts can be ended with it
        function(*args)

    process = _FORK.Process(target=in_own_group)
    process.start()
    return process
