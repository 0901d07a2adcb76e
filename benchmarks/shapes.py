"""The models that are handed over: their tensors' shapes, and values that any process can make again."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch


@dataclass(frozen=True)
class Shapes:
    """A Qwen3 model, which is a mixture of experts if it has any."""

    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    experts: int = 0
    vocabulary: int = 151936
    head_size: int = 128
    tied: bool = False

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """By checkpoint name."""
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "self_attn.q_norm": (self.head_size,),
            "self_attn.k_norm": (self.head_size,),
            "post_attention_layernorm": (hidden,),
        }
        if self.experts:
            layer["mlp.gate"] = (self.experts, hidden)
        for mlp in [f"mlp.experts.{expert}" for expert in range(self.experts)] or ["mlp"]:
            layer[f"{mlp}.gate_proj"] = layer[f"{mlp}.up_proj"] = (self.inner, hidden)
            layer[f"{mlp}.down_proj"] = (hidden, self.inner)
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (self.vocabulary, hidden)}
        for index, (name, shape) in itertools.product(range(self.layers), layer.items()):
            shapes[f"model.layers.{index}.{name}.weight"] = shape
        shapes["model.norm.weight"] = (hidden,)
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocabulary, hidden)
        return shapes

    def config(self) -> Any:
        import transformers

        sizes = {
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "tie_word_embeddings": self.tied,
        }
        if not self.experts:
            return transformers.Qwen3Config(**sizes, architectures=["Qwen3ForCausalLM"])
        experts = {"num_experts": self.experts, "num_experts_per_tok": min(8, self.experts)}
        return transformers.Qwen3MoeConfig(
            **sizes, **experts, moe_intermediate_size=self.inner, architectures=["Qwen3MoeForCausalLM"]
        )

    def tiny(self) -> Shapes:
        experts = min(self.experts, 4)
        return replace(self, layers=2, hidden=256, inner=128, heads=4, kv_heads=2, experts=experts, vocabulary=512)


QWEN3_8B = Shapes(layers=36, hidden=4096, inner=12288, heads=32, kv_heads=8)
QWEN3_30B_A3B_PART = Shapes(layers=12, hidden=2048, inner=768, heads=32, kv_heads=4, experts=128)
QWEN3_06B = Shapes(layers=28, hidden=1024, inner=3072, heads=16, kv_heads=8, tied=True)

_PERIOD = 2_097_169  # a prime, so that no two rows of a matrix are alike


def fill(tensors: Iterable[tuple[str, torch.Tensor]], step: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives each tensor in turn its values after `step` steps: a stretch of one random sequence, chosen by both."""
    for name, tensor in tensors:
        start = (zlib.crc32(name.encode()) + 7919 * step) % _PERIOD
        values, flat = _sequence(tensor.device)[start : start + _PERIOD], tensor.detach().view(-1)
        repeats, rest = divmod(len(flat), _PERIOD)
        if repeats:
            flat[: repeats * _PERIOD].view(repeats, _PERIOD).copy_(values)
        flat[repeats * _PERIOD :].copy_(values[:rest])
        yield name, tensor


def blank(shapes: Shapes, dtype: torch.dtype, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, torch.empty(shape, dtype=dtype, device=device)) for name, shape in shapes.tensors().items())


@torch.no_grad()
def wrong_parameters(model: Any, shapes: Shapes, step: int) -> list[str]:
    """The parameters whose bytes differ from what the model's loader makes of a step's values. It loads those."""
    held = {name: parameter.clone() for name, parameter in model.named_parameters()}
    model.load_weights(fill(blank(shapes, torch.bfloat16, str(next(model.parameters()).device)), step))
    return [name for name, new in model.named_parameters() if not torch.equal(_bytes(new), _bytes(held[name]))]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


@lru_cache
def _sequence(device: torch.device) -> torch.Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).mul_(0.02).repeat(2).to(device)
