"""What the benchmark asks of every engine."""

from __future__ import annotations

import json
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

import omnictl
from benchmarks import memory, tracer
from benchmarks.cases import Case
from benchmarks.shapes import COLD, lora_config, seeded

#: Shorter than a block of vLLM's prefix cache, so that a repeat runs the same kernels and gives the same bits.
PROMPT = [5, 9, 17, 33, 65, 129, 257, 3]
#: The name of omnictl's adapter.
POLICY = "policy"


def start(case: Case, folder: Path) -> Engine:
    """The engine cold-loads the values of the step `COLD`, and remembers what it answers with them."""
    tracer.install()
    engine = pkgutil.resolve_name(f"benchmarks.engines.{case.engine}:{case.engine.title()}")(case, folder)
    if case.lora_rank:
        adapter = dict(seeded(case.shapes.adapter(case.lora_rank), COLD, "cpu"))
        save_adapter(adapter, case.lora_rank, folder / "cold")
        engine.load_adapter(folder / "cold")
    engine.remember_cold()
    return engine


def save_adapter(tensors: Mapping[str, torch.Tensor], rank: int, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    save_file(dict(tensors), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(lora_config(rank)))


class Engine:
    engine: Any
    replica: Any = None

    def outputs(self) -> list[float]:
        """Log-probabilities for `PROMPT`, if the model can be run."""
        return []

    def checksums(self) -> list[Any]:
        """Of the parameters, if they can be reached."""
        return []

    def remember_cold(self) -> None:
        self._cold_outputs, self._cold_checksums = self.outputs(), self.checksums()

    def compare_with_cold(self) -> tuple[float, bool]:
        """How far the outputs are from those after the cold load, and whether any parameter differs."""
        distance = sum(abs(new - old) for new, old in zip(self.outputs(), self._cold_outputs, strict=True))
        return distance, self.checksums() != self._cold_checksums

    def attach(self) -> str:
        self.replica = omnictl.attach(self.engine, listen="127.0.0.1:0")
        return self.replica.address

    def pids(self) -> list[int]:
        return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]

    def trim(self) -> None:
        memory.trim()

    def start_trace(self) -> None:
        tracer.start()

    def stop_trace(self) -> dict[str, Any]:
        """By process."""
        return {"engine": tracer.stop()}

    def map_ring(self, slots: torch.Tensor | None) -> None:
        """For the floor of a stream."""
        self._ring = None if slots is None else (slots, torch.empty_like(slots[0]))

    def empty_slot(self, slot: int, elements: int) -> None:
        slots, target = self._ring
        target[:elements].copy_(slots[slot, :elements])
        torch.cuda.synchronize()

    def close(self) -> None:
        if self.replica:
            self.replica.close()
