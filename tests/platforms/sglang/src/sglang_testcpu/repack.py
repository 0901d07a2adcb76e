"""`--quantization repack`: treats weights as online fp8 does, but loses no bits, so outputs can be checked exactly.

Processing replaces the weight with a transposed and scaled one that has no loader, and derives a scale from its
values, which only the method holds, as with mxfp4. Skipping it, repeating it or keeping the old scale each give wrong
outputs.
"""

import types

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.server_args import add_quantization_method_choices


class RepackMethod(UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer):
        weight = layer.weight.data
        scale = weight.abs().amax(dim=1).clamp_min(2**-20).log2().ceil().exp2()
        layer.weight = torch.nn.Parameter((weight / scale[:, None]).t().contiguous(), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(scale.clone(), requires_grad=False)  # Online fp8 adds one too.
        self.kernel = types.SimpleNamespace(scale=scale)

    def apply(self, layer, x, bias=None):
        output = x @ layer.weight * self.kernel.scale
        return output if bias is None else output + bias


class RepackConfig(QuantizationConfig):
    @classmethod
    def get_name(cls):
        return "repack"

    @classmethod
    def get_supported_act_dtypes(cls):
        return [torch.float32, torch.bfloat16]

    @classmethod
    def get_min_capability(cls):
        return 0

    @staticmethod
    def get_config_filenames():
        return []

    @classmethod
    def from_config(cls, config):
        return cls()

    def get_quant_method(self, layer, prefix):
        return RepackMethod() if isinstance(layer, LinearBase) else None

    def get_scaled_act_names(self):
        return []


def register():
    QUANTIZATION_METHODS["repack"] = RepackConfig
    add_quantization_method_choices(["repack"])
