"""Tiny checkpoints of the model families that teams train, named and packed as the published ones are.

Weights "a" and "b" differ in every tensor, norms and biases too. Their values are exact in bfloat16.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import models

PROMPT = [token for token in models.PROMPT if token < 250][:12]

_TEXT = {
    **{"vocab_size": models.VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 1024},
    **{"initializer_range": 0.05, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
    "tie_word_embeddings": False,
}
# Every token uses every expert, so that rounding cannot tip the routing.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "norm_topk_prob": True}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
_ROUTED = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "first_k_dense_replace": 1},
    **{"n_group": 2, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
}
_IMAGE_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
_LINEAR_ATTENTION = {
    **{"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": {**_IMAGE_ROPE, "partial_rotary_factor": 1.0},
    "partial_rotary_factor": 1.0,  # SGLang reads this one.
}
_MARKS = ("vision_start", "vision_end", "image", "video")


def _with_images(**text):
    tower = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "num_position_embeddings": 16}
    return {
        "text_config": {**_TEXT, "rope_parameters": _IMAGE_ROPE, **text},
        "vision_config": {**tower, "out_hidden_size": _TEXT["hidden_size"], "deepstack_visual_indexes": []},
        **{f"{mark}_token_id": 250 + number for number, mark in enumerate(_MARKS)},
    }


#: Each family's class in transformers, and its config.
FAMILIES = {
    "qwen3": ("Qwen3ForCausalLM", {**_TEXT, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**_TEXT, **_EXPERTS}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _with_images(**_LINEAR_ATTENTION)),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _with_images(**_LINEAR_ATTENTION, **_EXPERTS, shared_expert_intermediate_size=128),
    ),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", _with_images()),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", _with_images(**_EXPERTS | {"moe_intermediate_size": 192})),
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            **_TEXT,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 128,
            "tie_word_embeddings": True,
        },
    ),
    "gpt_oss": ("GptOssForCausalLM", {**_TEXT, **_LOCAL_EXPERTS, "swiglu_limit": 7.0}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {
            **{**_TEXT, **_ROUTED, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128},
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
            | {"original_max_position_embeddings": 512, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", {**_TEXT, **_ROUTED}),
    "mixtral": ("MixtralForCausalLM", {**_TEXT, **_LOCAL_EXPERTS}),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {
            **{**_TEXT, "num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "mlp"]},
            **{"mamba_num_heads": 16, "mamba_head_dim": 32, "n_groups": 8, "ssm_state_size": 16},
        },
    ),
}


def checkpoint(family, weights, dtype=torch.float32):
    def build(folder):
        name, settings = FAMILIES[family]
        kind = getattr(transformers, name)
        torch.manual_seed("ab".index(weights))
        model = kind(kind.config_class(**json.loads(json.dumps(settings))))
        for tensor in model.state_dict().values():
            tensor.copy_((tensor + torch.randn_like(tensor) / 20).bfloat16())
        model.to(dtype).save_pretrained(folder)
        _save_tokenizer(folder)
        if family == "nemotron_h":
            _spell_layers_as_a_pattern(folder)
        if "vision_config" in settings:
            _save_processor(folder)
            _pack_experts(folder, model, transposed=family == "qwen3_vl_moe")

    return models.cached(f"{family}-{weights}-{dtype}", build, __file__)


def module(family, weights, dtype=torch.float32):
    """A new model, as a trainer loads it."""
    kind = getattr(transformers, FAMILIES[family][0])
    return kind.from_pretrained(checkpoint(family, weights, dtype), dtype=dtype).eval()


def peft_model(family, weights, dtype=torch.float32):
    """The usual targets. For two families, PEFT's shorthand, which on a MoE also adapts the routers."""
    from peft import LoraConfig

    targets = {
        "qwen3": "all-linear",
        "qwen3_moe": "all-linear",
        "deepseek_v3": ["q_b_proj", "o_proj"],
    }.get(family, models.ATTENTION)
    config = LoraConfig(r=models.MAX_RANK // 2, lora_alpha=models.MAX_RANK, target_modules=targets)
    return models.with_adapter(module(family, weights, dtype), config, seed=0, std=0.1)


def _pack_experts(folder, model, transposed):
    """These families publish two tensors for all of a layer's experts, which transformers would save one by one."""
    tensors = {
        name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if ".experts." not in name
    }
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            tensors[name] = (tensor.mT if transposed else tensor).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _spell_layers_as_a_pattern(folder):
    """The published configs do so. SGLang 0.5.22 does not know the names that transformers would save."""
    config = json.loads((folder / "config.json").read_text())
    del config["layers_block_type"], config["mtp_layers_block_type"]
    (folder / "config.json").write_text(json.dumps({**config, "hybrid_override_pattern": "M*-"}))


def _save_tokenizer(folder):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = [*(f"t{token}" for token in range(250)), *marks, "t254", "t255"]
    table = Tokenizer(WordLevel({word: token for token, word in enumerate(words)}, unk_token="t0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=table, eos_token="t2", extra_special_tokens=marks)
    tokenizer.save_pretrained(folder)


def _save_processor(folder):
    patches = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2, "processor_class": "Qwen3VLProcessor"}
    patches["size"] = {"shortest_edge": 4096, "longest_edge": 16384}
    images, videos = (
        {"image_processor_type": "Qwen2VLImageProcessor"},
        {"video_processor_type": "Qwen3VLVideoProcessor"},
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(patches | images))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(patches | videos))
