"""Gives an adapter one meaning for every engine: a pair of matrices for each module, with every scale folded in."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from omnictl.errors import Error, Reason, listing
from omnictl.shim.model import LoraPair
from omnictl.sources.lora_config import MERGE, Scale, Scales, as_config

_KEY = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB])")
_LINEAR = ("lora_A.weight", "lora_B.weight")
_EMBEDDING = ("lora_embedding_A", "lora_embedding_B")
_KOHYA = re.compile(r"\.(?:lora[._](?:up|down)\.weight|alpha)$")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Half(NamedTuple):
    key: str
    matrix: torch.Tensor
    factor: float


def fold(
    peft_config: str, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype = torch.float32
) -> dict[str, LoraPair]:
    """Each module's pair, in fresh memory on the CPU. Anything that a pair cannot express is BAD_ADAPTER.

    A linear layer's `a` is [rank, in] and its `b` is [out, rank]. An embedding's `a` is [rank, width] and its `b` is
    [vocabulary, rank], so that its table too changes by `b @ a`.
    """
    scales = Scales(as_config(peft_config))
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    others = []
    for key, tensor in tensors.items():
        if match := _KEY.fullmatch(key):
            modules[match[1]][match[2]] = tensor
        else:
            others.append(key)
    if any(map(_KOHYA.search, others)):
        raise _bad(
            f"{listing(others, 3)} are in kohya's format; send them through omnictl's client, which converts them, "
            "or load them with diffusers' load_lora_weights and save them with save_lora_weights"
        )
    if others:
        raise _bad(f"the adapter holds trained tensors that are not LoRA pairs: {listing(others)}; {MERGE}")
    if not modules:
        raise _bad("the adapter has no tensors")
    pairs = {module: _checked(module, halves, scales.of(module)) for module, halves in modules.items()}
    folded = _scaled([half for pair in pairs.values() for half in pair], dtype)
    return {module: LoraPair(folded[a.key], folded[b.key]) for module, (a, b) in pairs.items()}


def _checked(module: str, halves: dict[str, torch.Tensor], scale: Scale) -> tuple[_Half, _Half]:
    keys = _LINEAR if halves.keys() & _LINEAR else _EMBEDDING
    if halves.keys() != set(keys):
        raise _bad(f"{module} has {listing(halves)}, but a pair is {keys[0]} and {keys[1]}")
    if "base_layer" in module.split("."):
        raise _bad(f"{module} is an adapter on a bare parameter, such as packed experts (target_parameters); {MERGE}")
    for key in keys:
        tensor, name = halves[key], f"{module}.{key}"
        if tensor.ndim > 2:
            raise _bad(f"{name} has the shape {list(tensor.shape)}, and only matrices can be served; {MERGE}")
        if tensor.ndim < 2 or not tensor.numel() or tensor.is_meta:
            raise _bad(f"{name} ({list(tensor.shape)}) is no whole matrix; gather a sharded adapter before saving it")
        if tensor.dtype not in _DTYPES:
            raise _bad(f"{name} is {tensor.dtype}; an adapter must be fp32, bf16 or fp16")
    a, b = (halves[key] for key in keys)
    if not a.shape[0] == b.shape[1] == scale.rank:
        raise _bad(
            f"{module} has {keys[0]} {list(a.shape)} and {keys[1]} {list(b.shape)}, "
            f"but the config's r and rank_pattern give it rank {scale.rank}"
        )
    if keys is _EMBEDDING:
        a, b, keys = b.T, a.T, keys[::-1]
    return _Half(f"{module}.{keys[0]}", a, 1.0), _Half(f"{module}.{keys[1]}", b, scale.factor)


@torch.no_grad()
def _scaled(halves: list[_Half], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """An adapter has hundreds of small matrices in a few shapes, so those that are alike are handled as one."""
    alike = defaultdict(list)
    for half in halves:
        alike[half.matrix.shape, half.matrix.dtype, half.matrix.device, half.factor].append(half)
    folded: dict[str, torch.Tensor] = {}
    for group in alike.values():
        stack, factor = torch.stack([half.matrix for half in group]).contiguous(), group[0].factor
        stack = (stack if factor == 1 else stack.float().mul_(factor)).to("cpu", dtype)
        # The sum is several times quicker, and is finite unless a value is not or it overflows.
        if not stack.sum().isfinite() and not (finite := stack.flatten(1).isfinite().all(1)).all():
            raise _bad(f"{group[int(finite.byte().argmin())].key} holds NaN or infinity, or overflows {dtype}")
        folded.update(zip((half.key for half in group), stack.unbind(), strict=True))
    return folded


def _bad(message: str) -> Error:
    return Error(Reason.BAD_ADAPTER, message)
