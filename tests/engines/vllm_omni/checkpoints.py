"""Seeded tiny diffusers pipelines and their adapters.

Weights "a" and "b" differ in the transformer alone. Weights "c" are "a" with another VAE and other text encoders.
"""

import functools
import shutil
import string
import zlib
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from examples import diffusion_pipeline
from tests import models

ADAPTER_STD = 0.12
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj"]
T5 = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
#: In each cached folder's name, so that a change to the example builds them again.
_EXAMPLE = zlib.crc32(Path(diffusion_pipeline.__file__).read_bytes())


def _sd3_transformer():
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "caption_projection_dim": 32}
    text = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.SD3Transformer2DModel(
        sample_size=4, in_channels=4, out_channels=4, pos_embed_max_size=32, qk_norm="rms_norm", **sizes, **text
    )


def _sd3_pipeline(transformer):
    letters = list(string.ascii_lowercase)
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    clip_words = transformers.CLIPTokenizer(vocab={w: i for i, w in enumerate(words)}, merges=[], model_max_length=16)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(vocab_size=64, num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes)
    t5 = transformers.T5Config(**T5)
    vae = diffusers.AutoencoderKL(
        block_out_channels=[4] * 4,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        norm_num_groups=2,
        shift_factor=0.0,
        scaling_factor=1.0,
        mid_block_add_attention=False,
    )
    vae.register_buffer("tint", torch.rand(3, 1, 1) - 0.5)  # See `own_code.TintedPipeline`.
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.CLIPTextModelWithProjection(clip),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
        text_encoder_3=transformers.T5EncoderModel(t5),
        tokenizer=clip_words,
        tokenizer_2=clip_words,
        tokenizer_3=_t5_tokenizer(),
    )


def _t5_tokenizer():
    words = ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)
    return transformers.T5Tokenizer(vocab=[(word, 0.0) for word in words], extra_ids=0)


def _flux_transformer():
    heads = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (16, 8, 8)}
    text = {"joint_attention_dim": 32, "pooled_projection_dim": 16, "guidance_embeds": True}
    return diffusers.FluxTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=1, **heads, **text)


def _flux_pipeline(transformer):
    parts = _sd3_pipeline(_sd3_transformer())
    del parts.vae.tint
    return diffusers.FluxPipeline(
        scheduler=parts.scheduler,
        vae=parts.vae,
        text_encoder=transformers.CLIPTextModel(parts.text_encoder.config),
        tokenizer=parts.tokenizer,
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**T5, feed_forward_proj="gated-relu")),
        tokenizer_2=_t5_tokenizer(),
        transformer=transformer,
    )


def _wan_transformer():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "num_layers": 2}
    return diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=24, **sizes)


def _wan_pipeline(transformer):
    latents = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **latents)
    vae.decoder.conv_out.weight.data.mul_(8)
    return diffusers.WanPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        tokenizer=_t5_tokenizer(),
        transformer=transformer,
    )


FAMILIES = {
    "flux": (_flux_transformer, _flux_pipeline),
    "wan": (_wan_transformer, _wan_pipeline),
    "qwen": (diffusion_pipeline.tiny_transformer, diffusion_pipeline.tiny_pipeline),
    "sd3": (_sd3_transformer, _sd3_pipeline),
}


def transformer(family, weights):
    """A new module, as a trainer holds it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(weights == "b")
        module = FAMILIES[family][0]()
        for parameter in module.parameters():
            # Stronger than the default, so that each layer shows in the image.
            parameter.data.mul_(2) if parameter.ndim > 1 else parameter.data.add_(torch.randn_like(parameter) / 8)
    return module.eval()


def peft_model(family, weights, adapter, std=ADAPTER_STD):
    from peft import LoraConfig

    if adapter == "x":
        config = LoraConfig(r=8, lora_alpha=16, target_modules=[*ATTENTION, "net.0.proj", "net.2"])
    else:
        ranks = {"to_v": 2, "transformer_blocks.1.attn.to_out.0": 12}
        targets = ["to_q", "to_v", "to_out.0", "add_v_proj"]
        config = LoraConfig(
            r=4, lora_alpha=6, use_rslora=True, target_modules=targets, rank_pattern=ranks, alpha_pattern={"to_q": 3}
        )
    return models.with_adapter(transformer(family, weights), config, seed="xy".index(adapter), std=std)


@functools.cache
def pipeline(family, weights, adapter=None, dtype=torch.float32):
    """The pipeline's folder, with the adapter merged in."""

    def build(folder):
        module = peft_model(family, weights, adapter).merge_and_unload() if adapter else transformer(family, weights)
        torch.manual_seed(2 + (weights == "c"))
        FAMILIES[family][1](module).to(dtype).save_pretrained(folder)

    return models.cached(f"{family}-{weights}{adapter or ''}-{dtype}-{_EXAMPLE}", build, __file__)


def stages():
    """The folder of the test platform's pipeline of three stages: Llama "a", Llama "b" and Qwen-Image "a"."""

    def build(folder):
        shutil.copytree(pipeline("qwen", "a"), folder, dirs_exist_ok=True)
        shutil.copytree(models.checkpoint("llama", "a"), folder / "language")
        tensors = {
            f"{stage}.{name}": tensor
            for stage, weights in (("thinker", "a"), ("talker", "b"))
            for name, tensor in load_file(models.checkpoint("llama", weights) / "model.safetensors").items()
        }
        save_file(tensors, folder / "language" / "model.safetensors")

    return models.cached(f"stages-{_EXAMPLE}", build, __file__)
