"""Runs a user's program, which builds an engine and attaches omnictl to it, in a process group of its own."""

import asyncio
import contextlib
import inspect
import multiprocessing
import os
import signal
import threading
from multiprocessing import resource_tracker, spawn
from multiprocessing.managers import BaseManager
from pathlib import Path


class Program:
    """Lives in the engine's process."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def run(self, function, *args, **kwargs):
        """Calls `function(self, ...)`, on the engine's loop if that gives a coroutine."""
        import omnictl

        try:
            result = function(self, *args, **kwargs)
            if inspect.iscoroutine(result):
                return asyncio.run_coroutine_threadsafe(result, self.loop).result()
            return result
        except omnictl.Error as error:
            # A subclass of ours would make the test's process import vLLM.
            raise omnictl.Error(error.reason, str(error)) from None

    def detach(self):
        if replica := vars(self).pop("replica", None):
            replica.close()


class _Programs(BaseManager):
    pass


def _made_by(make):
    return make()


_Programs.register("program", _made_by, exposed=["run"])


def enter(log, env):
    """The first thing that a new process does."""
    os.setpgid(0, 0)
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)


def _group_of(_program):
    return os.getpgrp()


@contextlib.contextmanager
def _spawning_from(python):
    resource_tracker.ensure_running()
    stock = spawn.get_executable()
    spawn.set_executable(python.executable if python else stock)
    try:
        yield
    finally:
        spawn.set_executable(stock)


class ProgramProcess:
    """The test's end, with the part of `EngineProcess` that the conformance suite uses. Safe across threads."""

    def __init__(self, make, log, env, python=None, begin=enter):
        """In the new process, `begin(log, env)` runs first, and `make()` then gives the `Program`.

        `python` is a `WarmPython` that has imported the engine.
        """
        self.log = Path(log)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling vLLM's source takes longer than an engine's start.
        programs = self._programs = _Programs(ctx=multiprocessing.get_context("spawn"))
        with _spawning_from(python):
            programs.start(begin, (str(log), {**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})}))
        self._process, self._program = programs._process, programs.program(make)
        self._group = self.run(_group_of)

    def run(self, function, *args, **kwargs):
        """Calls `function(program, ...)` in the engine's process. It must be importable there."""
        return self._program.run(function, *args, **kwargs)

    @property
    def alive(self):
        return self._process.is_alive()

    def tail(self, characters=6000):
        return self.log.read_text(errors="replace")[-characters:]

    def terminate(self):
        self._process.terminate()
        self._process.join(30)

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        if failed:
            print(self.tail())
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGKILL)
        self._process.join()
