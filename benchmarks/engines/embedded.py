"""The embedded engine. Its model has no forward pass, so it is judged by its parameters."""

from __future__ import annotations

from pathlib import Path

import torch

import omnictl
from benchmarks import verl_transfer
from benchmarks.cases import Case
from benchmarks.engines.base import Engine
from benchmarks.fused_model import FusedModel
from benchmarks.shapes import COLD, checksums, seeded


class Embedded(Engine):
    def __init__(self, case: Case, folder: Path) -> None:
        self.engine, self._device = FusedModel(case.shapes, case.device), torch.device(case.device)
        self.engine.load_weights(seeded(case.shapes.tensors(), COLD, case.device))

    def checksums(self) -> list[int]:
        return checksums(self.engine.parameters())

    def attach(self) -> str:
        self.replica = omnictl.serve(self.engine, listen="127.0.0.1:0")
        return self.replica.address

    def receive_from_verl(self, socket: str) -> None:
        verl_transfer.receive(self.engine.load_weights, socket, self._device)
