"""Checkpoints whose values a bf16 trainer holds exactly."""

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from tests import models


def checkpoint(kind, weights):
    """Of a kind of `models`, or "biased", which has biases on its fused projections and a tied head."""

    def build(folder):
        if kind == "biased":
            torch.manual_seed("ab".index(weights))
            sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 2, "hidden_size": 64}
            config = Qwen2Config(**sizes, intermediate_size=96, vocab_size=models.VOCABULARY, tie_word_embeddings=True)
            model = AutoModelForCausalLM.from_config(config)
            for parameter in model.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
        else:
            model = models.model(kind, weights)
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()
        model.save_pretrained(folder)
        models.save_tokenizer(folder)

    return models.cached(f"{models.checkpoint('llama', 'a').parent.name}-{kind}-{weights}", build, __file__)


def model(kind, weights):
    return AutoModelForCausalLM.from_pretrained(checkpoint(kind, weights), dtype=torch.float32).eval()
