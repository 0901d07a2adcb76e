"""Llama as a stage model, since none of the models that Omni ships is small enough."""

import torch
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.llama import LlamaForCausalLM


class TinyOmniLlama(LlamaForCausalLM):
    """Ignores the extra arguments that Omni's runner passes."""

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None, **_):
        return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states, **_):
        return super().compute_logits(hidden_states)


class _Part(TinyOmniLlama):
    def load_weights(self, weights):
        return super().load_weights((name.partition(".")[2], tensor) for name, tensor in weights)


class TinyOmniStages(torch.nn.Module, SupportsLoRA):
    """Built like Qwen3-Omni: stages share a checkpoint, and each holds and loads the part under its own name."""

    packed_modules_mapping = LlamaForCausalLM.packed_modules_mapping

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        self.stage = vllm_config.model_config.model_stage
        self.add_module(self.stage, _Part(vllm_config=vllm_config, prefix=self.stage))

    @property
    def part(self):
        return getattr(self, self.stage)

    def embed_input_ids(self, input_ids):
        return self.part.embed_input_ids(input_ids)

    def forward(self, input_ids, positions, **kwargs):
        return self.part(input_ids, positions, **kwargs)

    def compute_logits(self, hidden_states, **_):
        # The ratio is 1 unless the copy is stale.
        return self.part.compute_logits(hidden_states * (self.norm_copy / self.part.model.norm.weight))

    def load_weights(self, weights):
        loaded = self.part.load_weights(item for item in weights if item[0].startswith(f"{self.stage}."))
        # Like the talker's special-token embeddings, this is computed from the weights after they are loaded.
        self.norm_copy = self.part.model.norm.weight.detach().clone()
        return {f"{self.stage}.{name}" for name in loaded}
