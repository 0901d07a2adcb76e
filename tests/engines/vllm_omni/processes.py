"""Starts a user's program. On a CPU it starts warm, as does every process that Omni spawns from it."""

import functools
import signal
import sys

import torch

from tests.engines.vllm.program import ProgramProcess, enter
from tests.engines.vllm_omni.host import Host
from tests.helpers.warm import WarmPython

PRELOAD = [
    "vllm_omni.entrypoints.cli.serve",
    "vllm_omni.entrypoints.async_omni",
    "vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image",
    "vllm_omni.diffusion.models.sd3.pipeline_sd3",
    "vllm_omni.diffusion.stage_diffusion_proc",
    "vllm_omni.engine.stage_engine_core_proc",
    "torch_cpu_omni.workers",
]


@functools.cache
def warm():
    return WarmPython(PRELOAD, scripts=["vllm"])


@functools.cache
def _host():
    return Host()


def _begin(log, env):
    enter(log, env)
    signal.signal(signal.SIGTERM, lambda *_: (_host().end(), sys.exit()))


class HostProcess(ProgramProcess):
    def __init__(self, log, env=None):
        super().__init__(_host, log, env, None if torch.cuda.is_available() else warm(), begin=_begin)
