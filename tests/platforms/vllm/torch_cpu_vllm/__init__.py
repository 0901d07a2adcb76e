"""A vLLM platform for tests. It is active wherever it is installed.

Only kernels and the sleep allocator are stood in for. Schedulers, executors, loaders and LoRA managers are vLLM's.
"""

import os

QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without these, vLLM and gloo look for an address that other hosts can reach.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Even an eager engine compiles some helper functions, which takes a C++ compiler minutes.
    "TORCHDYNAMO_DISABLE": "1",
}


def platform_class():
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    return "torch_cpu_vllm.platform.TorchCpuPlatform"


def register_layers():
    from vllm import ModelRegistry
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
    from vllm.model_executor.models import registry

    from torch_cpu_vllm import fp8, lora, moe, repack

    # After each message every rank would spin for a second, and there may be more ranks than cores.
    SpinCondition.__init__.__defaults__ = (0,)
    # To keep CUDA uninitialised, vLLM looks at each model's class in a new process, which imports all of it again.
    registry._run_in_subprocess = lambda function: function()
    fp8.register()
    lora.register()
    moe.register()
    repack.register()
    ModelRegistry.register_model("HookedMoe", "torch_cpu_vllm.hooked:HookedMoe")
