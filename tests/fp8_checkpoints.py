"""Checkpoints that are already quantised, in the format of DeepSeek's and Qwen's FP8 releases."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests import models

BLOCK = 128


def quantised(original):
    """A copy of a checkpoint's folder, whose projections are e4m3 with one scale for each square block."""

    def build(folder):
        shutil.copytree(original, folder, dirs_exist_ok=True)
        tensors = load_file(folder / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale_inv"] = _by_blocks(tensors[name])
        routers = [name.removesuffix(".weight") for name in tensors if name.endswith("mlp.gate.weight")]
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {
            **{"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"},
            **{"weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": ["lm_head", *routers]},
        }
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").unlink()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return models.cached(f"{original.parent.name}-{original.name}", build, __file__)


def _by_blocks(weight):
    rows, columns = weight.shape
    blocks = weight.float().view(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
    scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (blocks / scales).to(torch.float8_e4m3fn).view(rows, columns), scales[:, 0, :, 0].contiguous()
