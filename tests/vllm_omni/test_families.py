"""Pipelines whose layers Omni fuses or renames without telling its LoRA manager. Each is judged against a merge."""

import string

import diffusers
import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

import omnictl
from tests import models
from tests.conformance import refusal
from tests.conformance.process import DEADLINE
from tests.vllm_omni import checkpoints
from tests.vllm_omni.host import Host
from tests.vllm_omni.processes import HostProcess

LETTERS = list(string.ascii_lowercase)
T5 = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def t5_tokenizer():
    return transformers.T5Tokenizer(
        vocab=[(word, 0.0) for word in ("<pad>", "</s>", "<unk>", "▁", *LETTERS)], extra_ids=0
    )


def flux():
    words = ["<|startoftext|>", "<|endoftext|>", *LETTERS, *(f"{letter}</w>" for letter in LETTERS)]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(vocab_size=64, num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = {"norm_num_groups": 2, "shift_factor": 0.0, "scaling_factor": 1.0, "mid_block_add_attention": False}
    heads = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (16, 8, 8)}
    text = {"joint_attention_dim": 32, "pooled_projection_dim": 16, "guidance_embeds": True}
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=[4] * 4, **blocks, **vae),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=transformers.CLIPTokenizer(dict(zip(words, range(64), strict=False)), [], model_max_length=16),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**T5, feed_forward_proj="gated-relu")),
        tokenizer_2=t5_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16, num_layers=1, num_single_layers=1, **heads, **text
        ),
    )


def wan():
    latents = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **latents)
    vae.decoder.conv_out.weight.data.mul_(8)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "num_layers": 2}
    return diffusers.WanPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        tokenizer=t5_tokenizer(),
        transformer=diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=24, **sizes),
    )


async def pixels(host, adapter=None):
    picture = await host.paint(adapter=adapter)
    return picture.astype(float) * (1 if picture.dtype == np.uint8 else 255)


@pytest.mark.parametrize("family", [flux, wan])
def test_an_adapter_on_attention_and_feed_forward_layers_equals_its_merge(tmp_path, family):
    torch.manual_seed(0)
    pipeline = family()
    for parameter in pipeline.transformer.parameters():
        parameter.data.mul_(2)
    pipeline.save_pretrained(tmp_path / "model")
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_v", "to_out.0", "net.0.proj", "net.2"])
    adapted = models.with_adapter(pipeline.transformer, config, seed=0, std=0.2)
    with HostProcess(tmp_path / "omni.log") as process:
        process.run(Host.build, tmp_path / "model")
        with omnictl.connect(process.run(Host.attach), timeout=DEADLINE) as fleet:
            fleet.wait_ready()
            fleet.add_lora("policy", adapted, component="transformer")
            base, with_adapter = process.run(pixels), process.run(pixels, "policy")
            fleet.update_weights(adapted, merge=True, component="transformer")
            merged = process.run(pixels)
    assert np.abs(with_adapter - merged).max() <= 1
    assert np.abs(base - merged).max() > 5


def test_a_pipeline_with_a_fused_adapter_is_refused_as_an_update_would_drop_it(tmp_path):
    tensors = get_peft_model_state_dict(checkpoints.peft_model("qwen", "a", "x"))
    file = tmp_path / "distilled.safetensors"
    save_file({name.replace("base_model.model", "transformer"): tensor for name, tensor in tensors.items()}, file)
    with HostProcess(tmp_path / "omni.log") as process:
        process.run(Host.build, checkpoints.pipeline("qwen", "a"), lora_backend="distill", lora_path=str(file))
        with refusal("UNIMPLEMENTED", "--lora-backend distill", "merge it into the checkpoint"):
            process.run(Host.attach)
