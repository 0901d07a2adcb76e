"""The models that are handed over: their tensors' shapes, and values that any process can make again."""

from __future__ import annotations

import itertools
import math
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

    def adapter(self, rank: int) -> dict[str, tuple[int, ...]]:
        """An adapter on every projection, by PEFT's names."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, shape in self.tensors().items():
            if name.endswith("_proj.weight"):
                stem = f"base_model.model.{name.removesuffix('.weight')}"
                shapes |= {f"{stem}.lora_A.weight": (rank, shape[1]), f"{stem}.lora_B.weight": (shape[0], rank)}
        return shapes

    def layer_bytes(self) -> int:
        return bf16_bytes({name: shape for name, shape in self.tensors().items() if ".layers.0." in name})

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
QWEN3_4B = Shapes(layers=36, hidden=2560, inner=9728, heads=32, kv_heads=8, tied=True)
QWEN3_06B = Shapes(layers=28, hidden=1024, inner=3072, heads=16, kv_heads=8, tied=True)

#: The step whose values an engine starts with.
COLD = 0
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_PERIOD = 2_097_169  # a prime, so that no two rows of a matrix are alike


def bf16_bytes(shapes: dict[str, tuple[int, ...]]) -> int:
    return 2 * sum(map(math.prod, shapes.values()))


def lora_config(rank: int) -> dict[str, Any]:
    return {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": PROJECTIONS}


def fill(tensors: Iterable[tuple[str, torch.Tensor]], step: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives each tensor in turn its values after `step` steps: a stretch of one random sequence, chosen by both."""
    # A device's copy is not kept: one made while an engine loads lies among the weights, which a sleep discards.
    sequence = _sequence()
    for name, tensor in tensors:
        sequence = sequence.to(tensor.device)
        start = (zlib.crc32(name.encode()) + 7919 * step) % _PERIOD
        values, flat = sequence[start : start + _PERIOD], tensor.detach().view(-1)
        repeats, rest = divmod(len(flat), _PERIOD)
        if repeats:
            flat[: repeats * _PERIOD].view(repeats, _PERIOD).copy_(values)
        flat[repeats * _PERIOD :].copy_(values[:rest])
        if tensor.dim() == 1:  # A norm's weights are near 1, or its layer would hardly show in the outputs.
            flat.add_(1)
        yield name, tensor


def seeded(shapes: dict[str, tuple[int, ...]], step: int, device: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """New bf16 tensors with a step's values, made one at a time."""
    blank = ((name, torch.empty(shape, dtype=torch.bfloat16, device=device)) for name, shape in shapes.items())
    return fill(blank, step)


def checksums(parameters: Iterable[torch.Tensor]) -> list[int]:
    """Of every parameter's bits, for what one prompt does not reach: most experts, and most of the embedding."""
    sums = []
    for parameter in parameters:
        words = parameter.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32}[parameter.element_size()])
        sums += [piece.sum() for piece in words.reshape(-1).split(1 << 22)]
    return torch.stack(sums).tolist()


@torch.no_grad()
def wrong_parameters(model: Any, shapes: Shapes, step: int) -> list[str]:
    """The parameters whose bytes differ from what the model's loader makes of a step's values. It loads those."""
    held = {name: parameter.clone() for name, parameter in model.named_parameters()}
    model.load_weights(seeded(shapes.tensors(), step, next(model.parameters()).device))
    return [name for name, new in model.named_parameters() if not torch.equal(_bytes(new), _bytes(held[name]))]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


@lru_cache
def _sequence() -> torch.Tensor:
    # An engine that is loading has changed the default dtype and device.
    values = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return values.mul_(0.02).repeat(2)
