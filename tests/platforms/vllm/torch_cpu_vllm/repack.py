"""`--quantization repack`: changes the weights' layout after loading, as real methods do, and loses nothing.

Linear layers are transposed and get a scale. Experts use vLLM's CPU backend, which packs them. A layer that is
processed twice, or not at all, answers wrongly. With `repack_online`, some layers are processed while they load.
"""

import types

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from torch_cpu_vllm.moe import UnpackedExperts


class RepackedLinear(LinearMethodBase):
    create_weights = UnquantizedLinearMethod.create_weights

    def process_weights_after_loading(self, layer):
        # A power of two, so that dividing by it is exact.
        scale = layer.weight.abs().max().log2().ceil().exp2()
        if get_tp_group().world_size > 1:  # Online fp8 too has the ranks agree on a layer's scale.
            torch.distributed.all_reduce(scale, torch.distributed.ReduceOp.MAX, get_tp_group().cpu_group)
        layer.weight = torch.nn.Parameter((layer.weight / scale).T.contiguous(), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(scale, requires_grad=False)

    def apply(self, layer, x, bias=None):
        out = x @ layer.weight * layer.weight_scale
        return out if bias is None else out + bias


class Repack(QuantizationConfig):
    def get_name(self):
        return "repack"

    def get_supported_act_dtypes(self):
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
        if isinstance(layer, RoutedExperts):
            method = UnquantizedFusedMoEMethod(layer.moe_config)
            method.unquantized_backend, method.experts_cls = UnquantizedMoeBackend.CPU, CPUUnquantizedExperts
            return method
        return RepackedLinear() if isinstance(layer, LinearBase) else None


class OnlineLinear(RepackedLinear):
    """Starts on the meta device and is processed as soon as it is whole, as with online fp8.

    It computes with a copy that only its kernel holds, as an fp8 MoE does with its scales.
    """

    uses_meta_device = True

    def create_weights(self, layer, *args, **kwargs):
        from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

        with torch.device("meta"):
            super().create_weights(layer, *args, **kwargs)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer):
        if not getattr(layer, "_already_called_process_weights_after_loading", False):
            super().process_weights_after_loading(layer)
            layer._already_called_process_weights_after_loading = True
            self.kernel = types.SimpleNamespace(weight=layer.weight * layer.weight_scale)

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, self.kernel.weight.T, bias)


class DoubledExperts(UnpackedExperts):
    def apply(self, output, hidden_states, w1, w2, **rest):
        super().apply(output, hidden_states, w1, w2 / 2, **rest)


class DoublingMethod(UnquantizedFusedMoEMethod):
    """Processes experts that can also take adapters, as fp8's can."""

    def __init__(self, config):
        super().__init__(config)
        self.experts_cls = DoubledExperts

    def process_weights_after_loading(self, layer):
        layer.w2_weight.data.mul_(2)
        super().process_weights_after_loading(layer)


class RepackOnline(Repack):
    def get_name(self):
        return "repack_online"

    def get_quant_method(self, layer, prefix):
        if isinstance(layer, RoutedExperts):
            return DoublingMethod(layer.moe_config)
        return OnlineLinear() if prefix.endswith("qkv_proj") else super().get_quant_method(layer, prefix)


def register():
    register_quantization_config("repack_online")(RepackOnline)
    register_quantization_config("repack")(Repack)
