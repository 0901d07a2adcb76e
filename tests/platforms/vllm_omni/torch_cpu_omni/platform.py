"""The platform, with as many devices as the tests ask for."""

import contextlib

import torch
from torch_cpu_vllm.platform import TorchCpuPlatform
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum

MEMORY = 8 << 30


def _always(value):
    return classmethod(lambda *args, **kwargs: value)


class _Stream:
    """A stream, or an event. Work on a CPU is done by the time that anyone waits for it."""

    def wait_stream(self, _other):
        pass

    wait_event = record = wait_stream


class TorchCpuOmniPlatform(OmniPlatform, TorchCpuPlatform):
    _omni_enum = OmniPlatformEnum.OOT
    # The CPU platform's own variable lists NUMA nodes, and this machine may have only one.
    device_control_env_var = "TORCH_CPU_OMNI_DEVICES"

    get_omni_ar_worker_cls = _always("torch_cpu_omni.workers.ARWorker")
    get_diffusion_worker_cls = _always("torch_cpu_omni.workers.CpuDiffusionWorker")
    get_diffusion_attn_backend_cls = _always("torch_cpu_omni.attention.Backend")
    get_default_stage_config_path = _always("vllm_omni/deploy")
    supports_torch_inductor = _always(False)

    get_torch_device = _always(torch.device("cpu"))
    get_device_count = _always(4)
    get_device_version = synchronize = empty_cache = reset_peak_memory_stats = _always(None)

    Stream = Event = current_stream = _Stream
    stream = contextlib.nullcontext

    get_free_memory = get_device_total_memory = _always(MEMORY)
    get_device_memory = _always((MEMORY, MEMORY))
    get_current_memory_usage = max_memory_allocated = max_memory_reserved = _always(0)
