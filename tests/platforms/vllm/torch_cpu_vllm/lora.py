"""vLLM marks a token without an adapter by slot -1. Its GPU kernels skip those, and its CPU ones use the last slot."""

from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu


def skipping(multiply):
    def kernel(inputs, weights, output, slots, *args, **kwargs):
        multiply(inputs * (slots >= 0)[:, None], weights, output, slots, *args, **kwargs)

    return kernel


def register():
    for name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice"):
        kernel = skipping(getattr(lora_ops, name))
        setattr(lora_ops, name, kernel)
        setattr(punica_cpu, name, kernel)
