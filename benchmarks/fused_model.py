"""The embedded engine's model: weights laid out as an inference engine's are, behind a loader like vLLM's."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch
from torch import nn

from benchmarks.shapes import Shapes

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
_FUSED |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


class FusedModel(nn.Module):
    """Has fused QKV and gate-up matrices, and experts packed into one."""

    def __init__(self, shapes: Shapes, device: str) -> None:
        super().__init__()
        queries, keys = (heads * shapes.head_size for heads in (shapes.heads, shapes.kv_heads))
        self._first_row = {"k_proj": queries, "v_proj": queries + keys, "up_proj": shapes.inner}
        sizes: dict[str, tuple[int, ...]] = {}
        for name, shape in shapes.tensors().items():
            parameter, kind, expert = _place(name)
            rows, *columns = shape
            packed = () if expert is None else (shapes.experts,)
            sizes[parameter] = (*packed, self._first_row.get(kind, 0) + rows, *columns)
        for name, size in sizes.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(leaf, nn.Parameter(torch.zeros(size, dtype=torch.bfloat16, device=device), False))

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        parameters = dict(self.named_parameters())
        for name, tensor in weights:
            parameter, kind, expert = _place(name)
            target = parameters[parameter].data if expert is None else parameters[parameter].data[expert]
            target.narrow(0, self._first_row.get(kind, 0), tensor.shape[0]).copy_(tensor)


def _place(name: str) -> tuple[str, str, int | None]:
    """The parameter that a checkpoint's tensor goes into, its kind, and its expert."""
    kind = name.rsplit(".", 2)[-2]
    parameter = name.replace(kind, _FUSED.get(kind, kind))
    if expert := _EXPERT.search(name):
        return parameter.replace(expert[0], ".experts."), kind, int(expert[1])
    return parameter, kind, None
