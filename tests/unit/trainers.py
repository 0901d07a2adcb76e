"""Very small transformers and PEFT models, as a trainer holds them."""

import peft
import torch
import transformers

from omnictl.sources.formats import Listing
from omnictl.sources.module import module_tensors
from omnictl.sources.source import Selection, TensorMap, opened

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES, attention_bias=True),
    "tied": lambda: transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True),
    "mixtral": lambda: transformers.MixtralConfig(**_SIZES, num_local_experts=3),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(
        **_SIZES, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=4
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(**_SIZES, head_dim=8, num_local_experts=3, num_experts_per_tok=2),
    "granite": lambda: transformers.GraniteMoeConfig(**_SIZES, num_local_experts=3),
    "phi": lambda: transformers.PhimoeConfig(**_SIZES, num_local_experts=3),
    "ernie": lambda: transformers.Ernie4_5_MoeConfig(**_SIZES, moe_num_experts=3, moe_k=2, moe_intermediate_size=4),
    "neox": lambda: transformers.GPTNeoXConfig(**_SIZES),
    "nemotron": lambda: transformers.NemotronHConfig(
        **{**_SIZES, "layers_block_type": ["attention", "moe"], "n_routed_experts": 3, "moe_intermediate_size": 4}
    ),
    "qwen3-vl-moe": lambda: transformers.Qwen3VLMoeConfig(
        text_config={
            **{**_SIZES, "head_dim": 8, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4},
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
        },
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
        | {"num_position_embeddings": 4, "deepstack_visual_indexes": []},
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2
    ),
    "llava": lambda: transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_SIZES), vision_config=transformers.CLIPVisionConfig(**_VISION)
    ),
}
KINDS = tuple(_CONFIGS)


def model(kind="llama"):
    torch.manual_seed(0)
    config = _CONFIGS[kind]()
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


def adapted(base=None, **config):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], **config})
    return train(peft.get_peft_model(model() if base is None else base, config)).eval()


def sent(source, known=None, **selection):
    """Copies of the tensors that an update would send to an engine that holds the tensors in `known`."""
    shapes = {name: tensor.shape for name, tensor in (known or {}).items()}
    with opened(source, Selection(**selection), lambda: Listing(shapes, {}), False) as tensors:
        pairs = tensors.tensors.items() if isinstance(tensors, TensorMap) else tensors.tensors
        return {name: tensor.detach().clone() for name, tensor in pairs}


@torch.no_grad()
def train(module):
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) / 10)
    return module


@torch.no_grad()
def assert_pefts_numbers(pairs, peft_model, base):
    """Adds `pairs` to `base` by checkpoint name, and compares its logits with those of PEFT's own forward pass."""
    tokens = torch.arange(3, 12)[None]
    expected = peft_model(input_ids=tokens).logits
    assert not torch.allclose(base(input_ids=tokens).logits, expected, atol=1e-5)
    weights = module_tensors(base)
    for name, (a, b) in pairs.items():
        weights[f"{name}.weight"] += b @ a
    torch.testing.assert_close(base(input_ids=tokens).logits, expected, rtol=0, atol=2e-6)
