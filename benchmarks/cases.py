"""What is measured."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.shapes import QWEN3_06B, QWEN3_8B, QWEN3_30B_A3B_PART, Shapes


@dataclass(frozen=True)
class Case:
    name: str
    shapes: Shapes
    device: str = "cuda"
    engine: Literal["embedded", "vllm"] = "embedded"
    source: Literal["mapping", "module", "generator"] = "mapping"
    reallocates: bool = False  # the trainer frees its tensors between updates, so it cannot say `resident`
    fp32: bool = False  # the trainer's weights; the engine's are always bf16
    ranks: int = 1  # the engine is one of this many
    max_staging_bytes: int | None = None
    peers: bool = True


def _on_both_models(suffix: str, **options: object) -> list[Case]:
    models = {"dense": QWEN3_8B, "moe": QWEN3_30B_A3B_PART}
    return [Case(name + suffix, shapes, **options) for name, shapes in models.items()]  # type: ignore[arg-type]


def _scaled(device: str, inner: int, heads: int, budget: int) -> list[Case]:
    """Streamed from a generator. Every matrix has `hidden` as one dimension, so that scales the bytes alone."""
    base = Shapes(layers=10, hidden=2560, inner=inner, heads=heads, kv_heads=1, experts=12, vocabulary=64, head_size=64)
    models = {"base": base, "tensors": replace(base, layers=100, hidden=256), "bytes": replace(base, hidden=25600)}
    return [
        Case(f"{device}-scale-{name}", shapes, device, source="generator", max_staging_bytes=budget, peers=False)
        for name, shapes in models.items()
    ]


GROUPS = {
    "vllm": _on_both_models("-vllm", engine="vllm"),
    "cuda": [
        *_on_both_models("-resident"),
        *_on_both_models("-reallocated", reallocates=True),
        *_on_both_models("-module", source="module"),
        *_on_both_models("-fp32", fp32=True),
        *_on_both_models("-rank", ranks=2),
        *_scaled("cuda", inner=768, heads=24, budget=512 << 20),
    ],
    "cpu": [Case("cpu-shm", QWEN3_06B, "cpu"), *_scaled("cpu", inner=64, heads=1, budget=64 << 20)],
}
CASES = {case.name: case for group in GROUPS.values() for case in group}
