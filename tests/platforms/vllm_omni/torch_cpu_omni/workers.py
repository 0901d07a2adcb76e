"""Omni's workers on a CPU. They sleep by Omni's own code, over the poisoning allocator."""

import functools
import gc
import sys
from unittest import mock

import torch
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm_omni.diffusion.worker import diffusion_worker
from vllm_omni.worker.base import OmniGPUWorkerBase
from vllm_omni.worker.gpu_ar_model_runner import GPUARModelRunner
from vllm_omni.worker.mixins import OmniWorkerMixin

from torch_cpu_omni import allocator

allocator.install()
gc.freeze()  # Omni collects garbage several times in a start, and each pass over all that it imports takes a second.


class ARRunner(GPUARModelRunner, CPUModelRunner):
    def load_model(self, *args, **kwargs):
        self.compilation_config.max_cudagraph_capture_size = 0  # Omni sizes a talker's buffers by it.
        super().load_model(*args, **kwargs)


class ARWorker(OmniWorkerMixin, CPUWorker):
    sleep = OmniGPUWorkerBase.sleep
    wake_up = OmniGPUWorkerBase.wake_up
    _maybe_get_memory_pool_context = OmniGPUWorkerBase._maybe_get_memory_pool_context

    def init_device(self):
        with mock.patch("vllm.v1.worker.cpu_worker.CPUModelRunner", ARRunner):
            super().init_device()

    def discard(self, tags):
        allocator.ALLOCATOR.discard(tags)


class CpuDiffusionWorker(diffusion_worker.DiffusionWorker):
    def init_device(self):
        # The multiprocess executor copies results out on a side stream of "the accelerator".
        torch.accelerator.current_accelerator = functools.partial(_accelerator, torch.accelerator.current_accelerator)
        pack = diffusion_worker.pack_diffusion_output_shm
        diffusion_worker.pack_diffusion_output_shm = lambda output, **_: pack(output)
        super().init_device()


def _accelerator(real, *args, **kwargs):
    asked_by_omni = sys._getframe(1).f_globals is vars(diffusion_worker)
    return torch.device("cpu") if asked_by_omni else real(*args, **kwargs)
