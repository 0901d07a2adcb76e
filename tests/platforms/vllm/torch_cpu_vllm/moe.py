"""Unquantised experts that keep the checkpoint's layout, as vLLM's Triton backend does on a GPU."""

import torch
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from torch_cpu_vllm.kernels import run_experts


class UnpackedExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer):
        """Packs nothing."""

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map=None, **_):
        if expert_map is not None:  # With expert parallelism, another rank's experts add nothing here.
            local = expert_map[topk_ids]
            topk_weights, topk_ids = topk_weights * (local >= 0), local.clamp(min=0)
        run_experts(output, hidden_states, w1, w2, topk_weights, topk_ids)
        if (held := self._lora_context) is None:
            return
        slots = held.punica_wrapper.token_lora_indices[: len(hidden_states)]
        for slot in slots.unique().tolist():
            if slot >= 0 and held.adapter_enabled[slot]:
                rows = slots == slot
                inward = _change(held.w13_lora_a_stacked, held.w13_lora_b_stacked, slot)
                outward = _change(held.w2_lora_a_stacked, held.w2_lora_b_stacked, slot)
                adapted = torch.empty_like(output[rows])
                run_experts(adapted, hidden_states[rows], w1 + inward, w2 + outward, topk_weights[rows], topk_ids[rows])
                output[rows] = adapted


def _change(firsts, seconds, slot):
    """What the adapter in one of vLLM's slots adds to each expert's weight."""
    return torch.cat([b[slot] @ a[slot] for a, b in zip(firsts, seconds, strict=True)], 1)


def register():
    choice = UnquantizedMoeBackend.TRITON, UnpackedExperts
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: choice
