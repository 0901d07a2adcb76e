"""Adapters on experts, for the models whose checkpoints pack them, such as Qwen3.5, Qwen3-VL and GPT-OSS.

For those, vLLM takes not a pair for each expert, but two pairs for the layer, as PEFT stacks them.
"""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence

import torch

from omnictl.shim import LoraPair
from omnictl.shim.checkpoints import is_interleaved
from omnictl.shim.errors import Error, Reason

#: Matches an expert's projection. The groups are the layer's experts, the expert's number, and the projection.
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)")


def stacked(
    layer: str, count: int, pairs: Mapping[str, LoraPair], catalog: Container[str]
) -> tuple[LoraPair, LoraPair]:
    """Stacks all `pairs` of a layer's experts into two: one for the gate and up projections, one for the down."""
    names = [[f"{layer}.{expert}.{part}_proj" for expert in range(count)] for part in ("gate", "up", "down")]
    if pairs.keys() != {name for projection in names for name in projection}:
        raise _bad(f"vLLM adapts all three projections of the {count} {layer} or none, and the adapter has others")
    gate, up, down = (_stack([pairs[name] for name in projection]) for projection in names)
    if not torch.equal(gate.a, up.a):
        raise _bad(
            f"the gates and the up projections of {layer} have their own lora_A, and vLLM holds one for both in this "
            "model; start it with --enable-mixed-moe-lora-format"
        )
    outputs = torch.stack([gate.b, up.b], 1 if is_interleaved(layer, catalog) else 0).flatten(0, 1)
    return LoraPair(gate.a, outputs), down


def _stack(pairs: Sequence[LoraPair]) -> LoraPair:
    if len({(a.shape, b.shape) for a, b in pairs}) > 1:
        raise _bad("vLLM needs one rank for all of a layer's experts")
    return LoraPair(torch.cat([a for a, _ in pairs]), torch.stack([b for _, b in pairs], 2).flatten(1))


def _bad(message: str) -> Error:
    return Error(Reason.BAD_ADAPTER, message)
