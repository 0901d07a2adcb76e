"""Unquantised experts that keep the checkpoint's layout, as vLLM's Triton backend does on a GPU."""

from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from torch_cpu_vllm.kernels import run_experts


class UnpackedExperts(CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer):
        """Packs nothing."""

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
        run_experts(output, hidden_states, w1, w2, topk_weights, topk_ids)


def register():
    choice = UnquantizedMoeBackend.TRITON, UnpackedExperts
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: choice
