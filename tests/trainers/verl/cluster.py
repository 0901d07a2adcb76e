"""Runs a verl job on a Ray of its own, where only loopback exists."""

import importlib.util

from tests.engines.vllm import host as vllm
from tests.helpers import ray_isolation

ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "tests.trainers.verl.cpu_platform",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # the key of verl's FSDP engine in its registry
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
ENGINE = "vllm" if importlib.util.find_spec("vllm") else "sglang"
PRELOAD = {
    "vllm": ["verl.workers.rollout.vllm_rollout.vllm_async_server", *vllm.PRELOAD],
    # Without SGLang's models, which patch the transformers that the job judges by.
    "sglang": ["verl.workers.rollout.sglang_rollout.async_sglang_server", "omnictl.worker.server"],
}[ENGINE]


def run(log, *args, module="tests.trainers.verl.job", seconds=1100, env=None, preload=PRELOAD):
    """Returns all that it printed."""
    preload = ["verl.workers.engine", "verl.workers.engine_workers", "verl.workers.rollout.llm_server", *preload]
    return ray_isolation.run(log, module, *args, preload=preload, env=ENVIRONMENT | (env or {}), seconds=seconds)
