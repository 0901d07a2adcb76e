"""Qwen3-Omni's talker reads the thinker's token embeddings from the start-up checkpoint. This makes them updatable."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from omnictl.shim import LoraPair, Model
from omnictl.shim.model import Tensors
from omnictl_sglang.omni import compat

_NAME = "model.embed_tokens.weight"


class ThinkerEmbeddings(Model):
    """The talker's own copy, in host memory. It takes that one tensor of each update of the thinker."""

    shares_checkpoint = True

    def __init__(self, model_path: str) -> None:
        self._table = torch.nn.Parameter(compat.saved_thinker_embeddings(Path(model_path)), requires_grad=False)
        self.module = torch.nn.ParameterDict({"table": self._table})
        compat.read_thinker_embeddings_with(self._table.__getitem__)

    def catalog(self) -> Mapping[str, torch.Tensor]:
        return {_NAME: self._table.to("meta")}

    def load(self, tensors: Tensors) -> None:
        for name, tensor in tensors:
            if name == _NAME:
                self._table.data.copy_(tensor)

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        """The thinker's own stage holds its adapters."""
