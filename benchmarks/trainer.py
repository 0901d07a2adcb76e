"""The trainer's weights, which change between updates as a training run's do."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.shapes import blank, fill


class Trainer:
    def __init__(self, case: Case) -> None:
        self.steps = 0
        self._case, self._dtype = case, torch.float32 if case.fp32 else torch.bfloat16
        self._weights = self._allocate()
        self.step()

    def step(self) -> None:
        if self._case.reallocates:
            self._weights = None
            if self._case.device == "cuda":
                torch.cuda.empty_cache()
            self._weights = self._allocate()
        self.steps += 1
        deque(fill(self.tensors(), self.steps), maxlen=0)
        if self._case.device == "cuda":
            torch.cuda.synchronize()

    def source(self) -> Any:
        """What omnictl is given."""
        return self.tensors() if self._case.source == "generator" else self._weights

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """By checkpoint name, as the other methods need them."""
        if self._case.source != "module":
            yield from self._weights.items()
            return
        for name, tensor in self._weights.state_dict().items():
            mlp, _, packed = name.partition(".experts.")
            if not packed:
                yield name, tensor
                continue
            kinds = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[packed]
            for expert, matrices in enumerate(tensor):
                for kind, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
                    yield f"{mlp}.experts.{expert}.{kind}.weight", matrix

    def _allocate(self) -> Any:
        if self._case.source != "module":
            return dict(blank(self._case.shapes, self._dtype, self._case.device))
        import transformers

        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(self._case.shapes.config(), dtype=self._dtype)
        return model.to_empty(device=self._case.device)
