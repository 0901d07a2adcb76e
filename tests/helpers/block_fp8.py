"""A toy checkpoint in block fp8, and the textbook way to quantise for it."""

import itertools

import torch

import omnictl

BLOCK, FP8 = 128, torch.float8_e4m3fn
#: Both spellings, scales in both dtypes, blocks that are cut short, and packed experts. Engine ranks share some.
SPECS = {
    "up.weight": ((300, 256), FP8, 0),
    "up.weight_scale_inv": ((3, 2), torch.float32),
    "down.weight": ((128, 330), FP8, 1),
    "down.weight_scale": ((1, 3), torch.bfloat16),
    "experts.packed": ((3, 130, 128), FP8, 0),
    "experts.packed_scale_inv": ((3, 2, 1), torch.float32, 0),
    "norm.weight": ((7,), torch.bfloat16),
}
SCALES = {name.rpartition("_scale")[0]: name for name in SPECS if "_scale" in name}


def weights(seed, dtype=torch.bfloat16, device="cpu"):
    """What the trainer has. Magnitudes vary widely, and one block is all zeros."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (shape, *_) in SPECS.items():
        if name not in SCALES.values():
            values = torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).mul(3).exp()
            tensors[name] = values.to(dtype).to(device)
    tensors["up.weight"][:BLOCK, BLOCK:] *= 0
    return tensors


def quantise(weight, arithmetic):
    """One block at a time, by compressed-tensors' formula. vLLM's tests check this against the library itself."""
    weight = weight.cpu().to(arithmetic)
    values = torch.empty(weight.shape, dtype=FP8)
    scales = torch.empty(*weight.shape[:-2], *(-(-size // BLOCK) for size in weight.shape[-2:]), dtype=arithmetic)
    for index in itertools.product(*map(range, scales.shape)):
        block = (*index[:-2], *(slice(at * BLOCK, (at + 1) * BLOCK) for at in index[-2:]))
        scales[index] = weight[block].abs().max() / 448 or torch.finfo(arithmetic).eps
        values[block] = (weight[block] / scales[index] + 0).clamp(-448, 448).to(FP8)
    return values, scales


def quantised(tensors):
    """What the engine should hold."""
    held = dict(tensors)
    for name, scales in SCALES.items():
        held[name], held[scales] = quantise(tensors[name], SPECS[scales][1])
    return held


def flat_shards(tensors, ranks):
    """Each rank's source, with ranges that end in mid-row and mid-block."""
    sources = [{} for _ in range(ranks)]
    for name, tensor in tensors.items():
        start = 0
        for source, part in zip(sources, tensor.reshape(-1).tensor_split(ranks), strict=True):
            source[name] = omnictl.Shard.flat(part, tensor.shape, start)
            start += len(part)
    return sources
