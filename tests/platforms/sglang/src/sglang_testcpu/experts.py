"""With adapters, SGLang runs experts only by its Triton kernels. The interpreter runs those, given sorted tokens."""

import torch
from sglang.kernels.ops.lora.moe import fused_moe_lora_kernel
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
from sglang.srt.lora import lora_moe_runners


def sort_into_blocks(chosen, block_size, experts, *_, **__):
    """The choices by expert, each expert's padded to whole blocks; each block's expert; and the padded length."""
    choices, owners = [], []
    for expert in range(experts):
        own = (chosen.flatten() == expert).nonzero().flatten().tolist()
        own += [chosen.numel()] * (-len(own) % block_size)
        choices += own
        owners += [expert] * (len(own) // block_size)
    return tuple(torch.tensor(values, dtype=torch.int32) for values in (choices, owners, [len(choices)]))


def register():
    fused_moe.moe_align_block_size = sort_into_blocks
    fused_moe_triton_config.get_device_name = lambda: "cpu"
    fused_moe_lora_kernel.fused_moe_lora = fused_moe_lora_kernel._fused_moe_lora  # the operator is only for GPUs
    lora_moe_runners._is_xpu = True  # which sorts an adapter's tokens in plain torch
