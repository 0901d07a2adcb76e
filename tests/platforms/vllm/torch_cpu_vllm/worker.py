"""The platform's worker."""

from vllm.v1.worker.cpu_worker import CPUWorker

from torch_cpu_vllm.sleep import PoisonedSleep


class TorchCpuWorker(PoisonedSleep, CPUWorker):
    pass
