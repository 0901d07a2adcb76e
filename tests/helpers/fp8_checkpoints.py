"""Checkpoints that are quantised by compressed-tensors, in the format of DeepSeek's and Qwen's FP8 releases."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests import models

BLOCK = 128
CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def unquantised(weights):
    """Weights "a" or "b" of a Llama whose fused layers consist of whole blocks, as engines require."""

    def build(folder):
        from transformers import AutoModelForCausalLM

        torch.manual_seed("ab".index(weights))
        config = models.config("tied")
        config.num_key_value_heads = config.num_attention_heads
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
        models.save_tokenizer(folder)

    return models.cached(f"whole-blocks-{weights}", build, __file__)


def quantised(original):
    """A copy of a checkpoint's folder, whose projections are e4m3 with one scale for each square block."""

    def build(folder):
        shutil.copytree(original, folder, dirs_exist_ok=True)
        tensors = load_file(folder / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale_inv"] = by_compressed_tensors(tensors[name].float())
        routers = [name.removesuffix(".weight") for name in tensors if name.endswith("mlp.gate.weight")]
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = CONFIG | {"modules_to_not_convert": ["lm_head", *routers]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").unlink()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return models.cached(f"{original.parent.name}-{original.name}", build, __file__)


def by_compressed_tensors(weight):
    """The values and the scales of a matrix of whole blocks. The library computes in the weight's dtype."""
    from compressed_tensors.quantization import QuantizationArgs, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=[BLOCK, BLOCK])
    blocks = weight.view(len(weight) // BLOCK, BLOCK, -1, BLOCK)
    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    return quantize(weight, scales, zero_points, args, dtype=torch.float8_e4m3fn).contiguous(), scales


def dequantised(original):
    """A transformers model whose projections have the values that they get in block fp8."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(original)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            values, scales = by_compressed_tensors(parameter.detach())
            parameter.data = values.float() * scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return model
