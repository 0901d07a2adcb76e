"""What is measured. A case is one engine, and its rows are measured on it in turn."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.shapes import QWEN3_06B, QWEN3_8B, QWEN3_30B_A3B_PART, Shapes


@dataclass(frozen=True)
class Row:
    name: str
    #: A name in `methods.METHODS` or `floors.FLOORS`.
    method: str = "update"
    source: Literal["generator", "mapping", "module", "pinned", "sharded", "adapter"] = "generator"
    resident: bool = False
    transport: str | None = None
    #: The peers' rows that this one is compared with.
    peers: tuple[str, ...] = ()

    @property
    def ours(self) -> bool:
        return self.method in ("update", "add_lora", "sleep")


@dataclass(frozen=True)
class Case:
    name: str
    engine: Literal["embedded", "vllm", "sglang"]
    shapes: Shapes
    #: Floors and peers come first, since an engine refuses its own updates once omnictl is attached.
    rows: tuple[Row, ...]
    device: str = "cuda"
    quantization: str | None = None
    #: Whether the engine is in block fp8, as from such a checkpoint. The trainer stays in bf16.
    block_fp8: bool = False
    lora_rank: int = 0
    post_load_hook: bool = False
    max_staging_bytes: int | None = None

    def tiny(self, device: str) -> Case:
        """For trying the benchmark. A CPU has no online fp8, so the test platform's quantisation stands in."""
        quantization = "repack" if self.quantization and device == "cpu" else self.quantization
        rows = tuple(row for row in self.rows if device == "cuda" or not _needs_gpu(row))
        return replace(self, shapes=self.shapes.tiny(), device=device, quantization=quantization, rows=rows)


def _needs_gpu(row: Row) -> bool:
    return row.source == "pinned" or row.method in ("vllm-ipc", "ring")


def _sources(*peers: str) -> tuple[Row, ...]:
    return (
        Row("generator", peers=peers),
        Row("mapping", source="mapping", peers=peers),
        Row("module", source="module", peers=peers),
        Row("resident", source="mapping", resident=True, peers=peers),
        Row("resident-module", source="module", resident=True, peers=peers),
    )


_FLAT, _RING, _VERL = Row("floor-copy", "copy"), Row("floor-ring", "ring"), Row("verl", "verl")
_VLLM_PEERS = (_VERL, Row("vllm-ipc", "vllm-ipc"), Row("own-sleep", "own-sleep"))
_VLLM_OURS = (*_sources("verl", "vllm-ipc"), Row("sleep", "sleep", peers=("own-sleep",)))
_HOST_PEERS = (Row("floor-pinned", "copy", "pinned"), Row("verl-pinned", "verl", "pinned"))
_HOST_OURS = (Row("shm", transport="shm"), Row("pinned", source="pinned", peers=("verl-pinned",)))
_ADD_LORA = Row("replace", "add_lora", "adapter", peers=("save-and-load", "own-tensors"))
_SAVE_AND_LOAD = Row("save-and-load", "save-and-load", "adapter")
_ADAPTER = (Row("floor-copy", "copy", "adapter"), _SAVE_AND_LOAD, _ADD_LORA)
_SGLANG = (_FLAT, Row("own-tensors", "sglang-tensors"), *_sources("own-tensors")[:2])
_SGLANG_ADAPTER = (_SAVE_AND_LOAD, Row("own-tensors", "sglang-adapter", "adapter"), _ADD_LORA)

#: 2 GiB in 32 layers of 64 MiB.
_LAYERED = Shapes(layers=32, hidden=2048, inner=4096, heads=8, kv_heads=8, vocabulary=2048)


def _memory(device: str) -> list[Case]:
    """Each row has an engine of its own, so that its first update is the engine's."""
    case = Case("memory/first", "embedded", _LAYERED, (Row("generator"),), device, max_staging_bytes=128 << 20)
    return [
        case,
        replace(case, name="memory/sharded", rows=(Row("two-ranks", source="sharded"),)),
        replace(case, name="memory/hook", engine="vllm", post_load_hook=True),
    ]


def _scaled(device: str) -> list[Case]:
    """Every matrix has `hidden` as one dimension, so that scales the bytes alone."""
    inner, heads, budget = (768, 24, 512 << 20) if device == "cuda" else (64, 1, 64 << 20)
    base = Shapes(layers=10, hidden=2560, inner=inner, heads=heads, kv_heads=1, experts=12, vocabulary=64, head_size=64)
    models = {"base": base, "tensors": replace(base, layers=100, hidden=256), "bytes": replace(base, hidden=25600)}
    return [
        Case(f"scale/{name}", "embedded", shapes, (_FLAT, Row("generator")), device, max_staging_bytes=budget)
        for name, shapes in models.items()
    ]


def all_cases(device: str) -> list[Case]:
    """`device` is for the cases that run on either."""
    return [
        # The adapter's engine is first: it needs no trainer's model, and once it has gone the rest fit in 80 GB.
        Case("vllm/adapter", "vllm", QWEN3_8B, _ADAPTER, lora_rank=64),
        Case("vllm/dense", "vllm", QWEN3_8B, (_FLAT, _RING, *_VLLM_PEERS, *_HOST_PEERS, *_VLLM_OURS, *_HOST_OURS)),
        Case("vllm/moe", "vllm", QWEN3_30B_A3B_PART, (_FLAT, _RING, *_VLLM_PEERS, *_VLLM_OURS)),
        Case("vllm/fp8", "vllm", QWEN3_8B, (Row("layerwise", "verl"), *_sources("layerwise")), quantization="fp8"),
        Case("vllm/block-fp8", "vllm", QWEN3_8B, (_FLAT, *_sources()[:3]), block_fp8=True),
        Case("sglang/dense", "sglang", QWEN3_8B, _SGLANG),
        Case("sglang/moe", "sglang", QWEN3_30B_A3B_PART, _SGLANG),
        Case("cpu/embedded", "embedded", QWEN3_06B, (_FLAT, _VERL, *_sources("verl")[:2]), "cpu"),
        Case("cpu/vllm", "vllm", QWEN3_06B, _ADAPTER, "cpu", lora_rank=16),
        Case("cpu/sglang", "sglang", QWEN3_06B, _SGLANG_ADAPTER, "cpu", lora_rank=16),
        *_memory(device),
        *_scaled(device),
    ]
