"""vLLM's CPU platform, bent towards what a GPU does."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from torch_cpu_vllm import kernels, runner  # noqa: F401  (runner adds its operators)

#: Whether this release has a CPU model runner that needs no Triton. It keeps that for other architectures than x86.
_HAS_PLAIN_RUNNER = hasattr(CpuPlatform, "uses_standalone_cpu_model_runner")


class TorchCpuPlatform(CpuPlatform):
    #: Lets the Ray executor place its workers, on GPUs that are only logical.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls):
        # With AMX, vLLM would pick packed kernels that have no stand-in, so tests would differ by machine.
        torch.cpu._is_amx_tile_supported = lambda: False
        kernels.install()
        if _HAS_PLAIN_RUNNER:  # It would want a NUMA node for each data-parallel rank.
            from vllm.utils import cpu_resource_utils

            cpu_resource_utils.get_visible_memory_node = lambda _assigned=None: cpu_resource_utils.get_memory_affinity()

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER if _HAS_PLAIN_RUNNER else super().get_cpu_architecture()

    @classmethod
    def register_triton_kernel_overrides(cls):
        if not _HAS_PLAIN_RUNNER:
            from vllm.utils import cpu_triton_utils

            # vLLM's own fallback has one argument more than the Triton kernel that it replaces, and is rejected.
            cpu_triton_utils._compute_slot_mapping_kernel_impl = kernels.slot_mapping
        super().register_triton_kernel_overrides()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "torch_cpu_vllm.worker.TorchCpuWorker"
        executor, start_method = parallel.distributed_executor_backend, os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")
        super().check_and_update_config(vllm_config)
        # The base class spawns a process for each rank to bind OpenMP threads, and each one imports vLLM again.
        parallel.distributed_executor_backend = executor
        if start_method:
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

    @classmethod
    def get_device_communicator_cls(cls):
        return "torch_cpu_vllm.communicator.Communicator"

    def is_sleep_mode_available(self):
        return True
