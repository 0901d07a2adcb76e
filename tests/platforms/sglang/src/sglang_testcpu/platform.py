"""The platform: plain torch operators, with no sgl_kernel and no compiled Triton."""

import functools
import os
import sys

import torch
import torch.utils._device
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class TestCpu(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self):
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm):
        return True

    def empty_cache(self):
        """The inherited garbage collection takes far longer than a GPU's empty_cache, and would skew benchmarks."""

    def init_backend(self):
        # The LoRA layers ask for pinned memory, which a build without an accelerator refuses.
        for name in ("tensor", "zeros"):
            setattr(torch, name, _pageable(getattr(torch, name)))
        if "sglang_omni" in sys.modules:  # So does its async decode.
            torch.utils._device._device_constructors()  # `with torch.device` must go on knowing the stock function.
            torch.empty = _pageable(torch.empty)
        torch.Tensor.pin_memory = lambda tensor, *_: tensor
        # torch's CUDA build, which PyPI gives by default, names CUDA even where there is no GPU.
        torch.get_device_module = functools.partial(_cpu_by_default, torch.get_device_module)
        _spread_over_ranks_with_torch()
        if os.environ.get("TRITON_INTERPRET"):
            # Speculative decoding has no torch path. Its XPU path is all Triton, which the interpreter can run.
            from sglang.kernels.ops.speculative import cache_locs, spec_tree
            from sglang.srt.speculative import eagle_utils

            from sglang_testcpu import experts

            cache_locs._is_xpu = spec_tree._is_xpu = eagle_utils._is_xpu = True
            experts.register()

    def post_load_model(self, model):
        if "sglang_omni" in sys.modules:
            _keep_the_dtype_of_input_embeds()
        if hasattr(model, "precompile_kernels_after_loading"):
            model.precompile_kernels_after_loading = None  # it launches Triton kernels


def _spread_over_ranks_with_torch():
    """For dp-attention and expert parallelism, which have only Triton kernels and CUDA operators."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention import torch_native_backend
    from sglang.srt.layers.moe import fused_moe_native

    group = parallel_state.GroupCoordinator
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        setattr(group, name, getattr(group, f"_{name}"))
    groups = parallel_state._groups
    parallel_state.reg_reduce_scatterv = lambda *args: groups[args[-1]]()._reduce_scatterv(*args[:-1])
    parallel_state.reg_all_gatherv = lambda *args: groups[args[-1]]()._all_gatherv(*args[:-1])
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    torch_native_backend.TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _backend: 1
    all_experts = fused_moe_native.moe_forward_native

    def own_experts(layer, hidden, chosen, *args):
        """With expert parallelism, -1 stands for another rank's expert."""
        if layer.moe_ep_size == 1:
            return all_experts(layer, hidden, chosen, *args)
        result = torch.zeros_like(hidden)
        for expert, (inward, outward) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
            gate, up = (hidden @ inward.T).chunk(2, -1)
            share = (chosen.topk_weights * (chosen.topk_ids == expert)).sum(-1, keepdim=True)
            result += share * ((torch.nn.functional.silu(gate) * up) @ outward.T)
        return result

    fused_moe_native.moe_forward_native = own_experts


def _keep_the_dtype_of_input_embeds():
    """SGLang casts them to bfloat16 whatever the model's dtype, and the tests' models are float32."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    stock = ModelRunner._extend_forward_kwargs

    def arguments(runner, batch, *args):
        kwargs = stock(runner, batch, *args)
        return kwargs if batch.input_embeds is None else {**kwargs, "input_embeds": batch.input_embeds}

    ModelRunner._extend_forward_kwargs = arguments


def _cpu_by_default(get_device_module, device=None):
    return get_device_module(device or "cpu")


def _pageable(create):
    @functools.wraps(create)
    def call(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        return create(*args, **kwargs)

    return call
