"""The trainer's weights, which change between updates as a training run's do."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import omnictl
from benchmarks import memory
from benchmarks.cases import Case, Row
from benchmarks.shapes import fill, seeded

RANKS = 2


def shapes_of(case: Case, row: Row) -> dict[str, tuple[int, ...]]:
    return case.shapes.adapter(case.lora_rank) if row.source == "adapter" else case.shapes.tensors()


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


class Trainer:
    """One process of a trainer. It is one of `RANKS` for the source "sharded"."""

    def __init__(self, case: Case, row: Row, folder: Path, rank: int = 0) -> None:
        self._case, self._row, self._rank = case, row, rank
        self.fleet: Any = None
        if row.source == "sharded":
            dist.init_process_group("gloo", f"file://{folder}/{row.name}", rank=rank, world_size=RANKS)
        self.weights = self._allocate()

    def step(self, step: int) -> None:
        """Gives the weights that step's values."""
        if self._row.source in ("pinned", "sharded"):
            for name, whole in seeded(self._case.shapes.tensors(), step, self._case.device):
                if self._row.source == "pinned":
                    self.weights[name].copy_(whole, non_blocking=True)
                else:
                    self.weights[name].to_local().copy_(whole.chunk(RANKS)[self._rank])
        else:
            deque(fill(self.tensors(), step), maxlen=0)
        synchronize(self._case.device)

    def connect(self, address: str) -> None:
        group = dist.group.WORLD if self._row.source == "sharded" else None
        self.fleet = omnictl.connect(address, resident=self._row.resident, process_group=group)
        self.fleet.wait_ready(serving=False)

    def update(self) -> Any:
        options = {"max_staging_bytes": self._case.max_staging_bytes, "transport": self._row.transport}
        source = self.tensors() if self._row.source == "generator" else self.weights
        return self.fleet.update_weights(source, **{name: value for name, value in options.items() if value})

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """By checkpoint name."""
        if self._row.source != "module":
            yield from self.weights.items()
            return
        for name, tensor in self.weights.state_dict().items():
            mlp, _, packed = name.partition(".experts.")
            if not packed:
                yield name, tensor
                continue
            kinds = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[packed]
            for expert, matrices in enumerate(tensor):
                for kind, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
                    yield f"{mlp}.experts.{expert}.{kind}.weight", matrix

    def trim(self) -> None:
        memory.trim()

    def pid(self) -> int:
        return os.getpid()

    def close(self) -> None:
        if self.fleet:
            self.fleet.close()
        if dist.is_initialized():
            dist.destroy_process_group()
        self.weights = None

    def _allocate(self) -> Any:
        case, source = self._case, self._row.source
        if source == "module":
            import transformers

            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(case.shapes.config(), dtype=torch.bfloat16)
            return model.to_empty(device=case.device)
        shapes = shapes_of(case, self._row).items()
        place: dict[str, Any] = {"pin_memory": True} if source == "pinned" else {"device": case.device}
        if source != "sharded":
            return {name: torch.empty(shape, dtype=torch.bfloat16, **place) for name, shape in shapes}
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        mesh, weights = DeviceMesh.from_group(dist.group.WORLD, case.device), {}
        for name, (rows, *columns) in shapes:
            local = torch.empty(rows // RANKS, *columns, dtype=torch.bfloat16, **place)
            weights[name] = DTensor.from_local(local, mesh, [Shard(0)])
        return weights
