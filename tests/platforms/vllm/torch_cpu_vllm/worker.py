"""The platform's worker."""

from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu_worker import CPUWorker

from torch_cpu_vllm.sleep import PoisonedSleep


class TorchCpuWorker(PoisonedSleep, CPUWorker):
    def load_model(self, **options):
        super().load_model(**options)
        if self.vllm_config.weight_transfer_config:
            from torch_cpu_vllm import nccl

            nccl.install()
        if not get_pp_group().is_first_rank:
            # vLLM makes a pipeline's buffers in its warm-up run, which an eager CPU worker skips.
            runner = self.model_runner
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, self.model_config.dtype, self.device
            )
