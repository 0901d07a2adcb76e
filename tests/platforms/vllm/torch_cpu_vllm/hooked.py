"""A model with a post-load hook of its own. If the hook is skipped, or runs twice, the model answers wrongly."""

from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM


class HookedMoe(Qwen3MoeForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # Newer releases run the hook of any module, and older ones only the model's.
        owner = self.model.norm if hasattr(weight_utils, "finalize_model_weights") else self
        owner.process_weights_after_loading = lambda: self.model.norm.weight.data.mul_(2)

    def compute_logits(self, hidden_states):
        return super().compute_logits(hidden_states / 2)
