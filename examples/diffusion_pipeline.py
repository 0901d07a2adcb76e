"""Saves a tiny Qwen-Image pipeline with random weights, for trying diffusion_lora.py without a download.

python examples/diffusion_pipeline.py FOLDER
"""

import argparse

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel


def tiny_transformer():
    sizes = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (16, 8, 8)}
    return diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, joint_attention_dim=32, **sizes)


def tiny_pipeline(transformer):
    words = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 264, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, **tokens, "num_hidden_layers": 1, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32},
    )
    return diffusers.QwenImagePipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer=transformers.Qwen2Tokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[]),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    torch.manual_seed(0)
    tiny_pipeline(tiny_transformer()).save_pretrained(parser.parse_args().folder)
