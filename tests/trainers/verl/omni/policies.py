"""The adapters "x" and "y" as two states of one trainer's adapter, and their cold starts' images."""

import numpy as np
import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer

from tests.engines.vllm_omni import checkpoints, cold, host

CONFIG = LoraConfig(r=16, lora_alpha=32, target_modules=[*checkpoints.ATTENTION, "net.0.proj", "net.2"])


@torch.no_grad()
def adapted(which):
    """The transformer "a" with an adapter of `CONFIG`, whose spare ranks and modules add nothing."""
    transformer = checkpoints.transformer("qwen", "a")
    transformer.add_adapter(CONFIG)
    for name, source in checkpoints.peft_model("qwen", "a", which).base_model.model.named_modules():
        if isinstance(source, LoraLayer):
            layer, rank = transformer.get_submodule(name), source.r["default"]
            scale = source.scaling["default"] / layer.scaling["default"]
            layer.lora_A["default"].weight[:rank] = source.lora_A["default"].weight
            layer.lora_B["default"].weight[:, :rank] = source.lora_B["default"].weight * scale
    return transformer


def without_cuda_ipc():
    """verl's sender ends with this call, which torch has only for accelerators."""
    torch.cpu.ipc_collect = lambda: None


def with_a_nan(tensors):
    name = next(name for name in tensors if "lora_B" in name)
    return {**tensors, name: torch.full_like(tensors[name], torch.nan)}


def assert_painted_by(image, weights, adapter=None, steps=host.STEPS):
    gaps = {start: int(np.abs(cold.images("qwen", *start)[steps].astype(int) - image).max()) for start in cold.STARTS}
    print(f"largest gap to each cold start, expecting {weights}{adapter or ''}: {gaps}")
    assert gaps.pop((weights, adapter)) <= 1 and min(gaps.values()) > 2
