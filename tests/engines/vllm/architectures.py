"""Tiny checkpoints of the kinds of model that vLLM treats specially. Weights "a" and "b" differ in every tensor."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import models

IMAGE_TOKEN = 255
WIDE_LAYERS, WIDE_LAYER_BYTES = 12, 12 << 20
_MOE_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("max_position_embeddings", "initializer_range", "num_experts_per_tok", "intermediate_size"),
)


def tensors(folder):
    return load_file(folder / "model.safetensors")


def wide_moe(weights, packed=False):
    """Large enough for its memory to show. With `packed`, the file has two tensors for all of a layer's experts."""

    def build(folder):
        torch.manual_seed("ab".index(weights))
        config = models.config("moe")
        config.update({"num_hidden_layers": WIDE_LAYERS, "moe_intermediate_size": 2048, "initializer_range": 0.05})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.model.norm.weight.data.uniform_(0.7, 1.3)
        model.save_pretrained(folder)
        models.save_tokenizer(folder)
        if packed:
            save_file(model.state_dict(), folder / "model.safetensors")

    return models.cached(f"wide-moe-{weights}-{packed}", build, __file__)


def llava(weights):
    def build(folder):
        torch.manual_seed("ab".index(weights))
        vision = transformers.CLIPVisionConfig(
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=32,
            hidden_act="silu",
            patch_size=16,
        )
        config = transformers.LlavaConfig(
            vision_config=vision,
            text_config=models.config("llama"),
            image_token_index=IMAGE_TOKEN,
            vision_feature_layer=-1,
        )
        config.text_config.architectures = ["LlamaForCausalLM"]
        transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
        # vLLM knows the names of the published checkpoints, and transformers no longer writes those.
        published = {
            re.sub(r"^vision_tower\.(?!vision)", r"\g<0>vision_model.", k): v for k, v in tensors(folder).items()
        }
        save_file(published, folder / "model.safetensors")
        models.save_tokenizer(folder)
        transformers.LlavaProcessor(
            transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
            transformers.AutoTokenizer.from_pretrained(folder),
            patch_size=16,
            image_token=f"t{IMAGE_TOKEN}",
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        ).save_pretrained(folder)

    return models.cached(f"llava-{weights}", build, __file__)


def deepseek(weights):
    """Latent attention, routed and shared experts, and a multi-token prediction layer, which is a draft model."""

    def build(folder):
        torch.manual_seed("ab".index(weights))
        config = transformers.DeepseekV3Config(
            **{"vocab_size": models.VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3},
            **{"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "max_position_embeddings": 256},
            **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
            **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "topk_method": "noaux_tc"},
            **{"moe_layer_freq": 1, "scoring_func": "sigmoid"},
            rope_parameters={"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128},
        )
        transformers.DeepseekV3ForCausalLM(config).save_pretrained(folder)
        models.save_tokenizer(folder)
        # transformers has no such layer. It is one more decoder layer, with these beside it.
        config.num_hidden_layers, config.num_nextn_predict_layers = 2, 1
        config.save_pretrained(folder)
        saved = {name: torch.randn_like(tensor) for name, tensor in tensors(folder).items()}
        extra = {
            **{name: torch.randn(64) for name in ("enorm", "hnorm", "shared_head.norm")},
            "eh_proj": torch.randn(64, 128),
            # vLLM gives the draft the target's in place of these, so they must never be written.
            **{name: torch.randn(models.VOCABULARY, 64) for name in ("embed_tokens", "shared_head.head")},
        }
        saved.update({f"model.layers.2.{name}.weight": tensor for name, tensor in extra.items()})
        save_file(saved, folder / "model.safetensors")

    return models.cached(f"deepseek-{weights}", build, __file__)


def qwen3_vl_moe():
    """As on the hub, where the experts are packed and transposed."""

    def build(folder):
        torch.manual_seed(0)
        text = {name: value for name, value in models.config("moe").to_dict().items() if name in _MOE_SIZES}
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6], "mrope_interleaved": True}
        vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
        config = transformers.Qwen3VLMoeConfig(
            text_config={**text, "num_experts": 4, "moe_intermediate_size": 96, "rope_parameters": rope}
            | {"norm_topk_prob": True, "tie_word_embeddings": False},
            vision_config={**vision, "num_position_embeddings": 16, "deepstack_visual_indexes": []},
            **{f"{name}_token_id": 250 + n for n, name in enumerate(["vision_start", "vision_end", "image", "video"])},
        )
        model = transformers.Qwen3VLMoeForConditionalGeneration(config)
        model.save_pretrained(folder)
        published = {name: (t.mT if ".experts." in name else t).contiguous() for name, t in model.state_dict().items()}
        save_file(published, folder / "model.safetensors", {"format": "pt"})
        models.save_tokenizer(folder)

    return models.cached("qwen3-vl-moe", build, __file__)
