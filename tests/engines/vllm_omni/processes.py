"""Starts a user's program, and every process that Omni spawns from it, as forks of one that has imported Omni.

That import is nearly all of a start, and a pipeline of three stages would pay for it six times.
"""

import functools
import os
import signal
import sys
from multiprocessing import context, forkserver

import torch

from tests.engines.vllm.program import ProgramProcess, enter
from tests.engines.vllm_omni.host import Host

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
    enter(log, env, group)

    def start(process):
        process._target = functools.partial(_run, log, os.getpgrp(), dict(os.environ), process._target)
        return context.ForkServerProcess._Popen(process)

    context.SpawnProcess._Popen = staticmethod(start)
    forkserver._forkserver.ensure_running = lambda: None  # This process came from it, and has its address.


def _run(log, group, env, target, /, *args, **kwargs):
    os.environ.clear()
    _enter(log, group, env)
    target(*args, **kwargs)


@functools.cache
def _host():
    return Host()


def _begin(log, env):
    _enter(log, 0, env)
    signal.signal(signal.SIGTERM, lambda *_: (_host().end(), sys.exit()))


class HostProcess(ProgramProcess):
    def __init__(self, log, env=None):
        preload = [] if torch.cuda.is_available() else PRELOAD  # CUDA dies in a fork.
        super().__init__(_host, log, env, preload, begin=_begin)
