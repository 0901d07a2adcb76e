"""Lets vLLM's own block-fp8 linear layers run without AMX."""

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.platforms import PlatformEnum


def pack(weight):
    """A real change of layout, so that a layer which misses it, or gets it twice, answers wrongly."""
    return weight.view(torch.uint8).roll(1, -1).view(weight.dtype)


def multiply(tokens, packed, scales, block, bias, dtype, is_packed):
    weight = packed.float().roll(-1 if is_packed else 0, -1)
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
    return torch.nn.functional.linear(tokens, (weight * spread).to(dtype), bias)


def unpacked(packing):
    """A kernel for layers that widen. Like CUTLASS's on a GPU, it has the base class's hook, which packs nothing."""

    class Unpacked(packing):
        process_weights_after_loading = packing.__base__.process_weights_after_loading

        @classmethod
        def can_implement(cls, config):
            rows, columns = config.weight_shape
            return rows > columns, "it is for layers that widen"

        def apply_weights(self, layer, x, bias=None, **_):
            block = list(self.weight_group_shape)
            return multiply(x, layer.weight, layer.weight_scale_inv, block, bias, x.dtype, is_packed=False)

    return Unpacked


def register():
    # Had these been there when vLLM was imported, it would have taken them for compiled operators.
    torch.ops._C.convert_weight_packed, torch.ops._C.fp8_scaled_mm_cpu = pack, multiply
    kernels = linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU]
    with_unquantised_inputs = kernels[-1]
    with_unquantised_inputs.is_supported = classmethod(lambda cls, compute_capability=None: (True, None))
    kernels.insert(0, unpacked(with_unquantised_inputs))
    # In fp32, answers can be held against transformers' closely.
    Fp8Config.get_supported_act_dtypes = classmethod(lambda cls: [torch.bfloat16, torch.float32])
