"""Starts a user's program, and every process that Omni spawns from it, as forks of one that has imported Omni.

That import is nearly all of a start, and a pipeline of three stages would pay for it six times.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
from multiprocessing import context, forkserver
from multiprocessing.managers import BaseManager
from pathlib import Path

import torch

from tests.vllm_omni.host import Host

PRELOAD = [
    "vllm_omni.entrypoints.async_omni",
    "vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image",
    "vllm_omni.diffusion.models.sd3.pipeline_sd3",
    "vllm_omni.diffusion.stage_diffusion_proc",
    "vllm_omni.engine.stage_engine_core_proc",
    "torch_cpu_omni.workers",
]


def _enter(log, group, env):
    """Gives a fork what a spawned process inherits, and makes its own "spawn" a fork too."""
    os.setpgid(0, group)
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)

    def start(process):
        process._target = functools.partial(_run, log, os.getpgrp(), dict(os.environ), process._target)
        return context.ForkServerProcess._Popen(process)

    context.SpawnProcess._Popen = staticmethod(start)
    forkserver._forkserver.ensure_running = lambda: None  # This process came from it, and has its address.


def _run(log, group, env, target, /, *args, **kwargs):
    _enter(log, group, env)
    target(*args, **kwargs)


@functools.cache
def _host():
    return Host()


def _begin(log, env):
    _enter(log, 0, env)
    signal.signal(signal.SIGTERM, lambda *_: (_host().end(), sys.exit()))


class _Hosts(BaseManager):
    pass


_Hosts.register("Host", _host, exposed=["run"])


class HostProcess:
    """A `Host` in a process group of its own, with the part of `EngineProcess` that the conformance suite uses."""

    def __init__(self, log, env=None):
        self.log = Path(log)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling Omni's source takes longer than its start.
        multiprocessing.set_forkserver_preload([] if torch.cuda.is_available() else PRELOAD)  # CUDA dies in a fork.
        hosts = self._hosts = _Hosts(ctx=multiprocessing.get_context("forkserver"))
        hosts.start(_begin, (str(log), {**os.environ, **(env or {})}))
        self._process, self._host = hosts._process, hosts.Host()

    def run(self, function, *args, **kwargs):
        """Calls `function(host, ...)` there. Safe across threads."""
        return self._host.run(function, *args, **kwargs)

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
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
