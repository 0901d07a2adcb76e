"""A stage that vLLM's own engine runs. It is vLLM's model, under the names that the stage has in the pipeline."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from omnictl.shim import LoraPair, Model, catalog_of
from omnictl.shim.checkpoints import under_prefix
from omnictl.shim.engine import Options
from omnictl.shim.model import Tensors
from omnictl_vllm import limits
from omnictl_vllm.compat import set_current_vllm_config
from omnictl_vllm.model import VllmModel
from omnictl_vllm.omni.stage_info import StageInfo

_NO_LORA = (
    "no stage has LoRA layers; launch vLLM-Omni with --enable-lora, or build it with additional_config="
    '{"omnictl": {"enable_lora": True}}. If the model supports none, use update_weights with merge=True'
)


class AutoregressiveStage:
    """One worker's models in an autoregressive stage."""

    def __init__(self, worker: Any, pipeline_path: str) -> None:
        limits.check_config(worker.vllm_config)
        config = worker.vllm_config.model_config
        self.root = worker.model_runner.get_model()
        self.models: dict[str, VllmModel] = {}
        part = dict(self.root.named_children()).get(config.model_stage)
        if part is not None and hasattr(part, "load_weights") and _has_prefix(config):
            self.models[config.model_stage] = _Part(worker, part, config.model_stage)
        # Other stages, such as vocoders, read files of their own inside `load_weights`, which cannot be traced.
        elif config.worker_type != "generation":
            self.models[_subfolder(config.model, pipeline_path)] = VllmModel(worker)
        self.info = StageInfo(
            diffusion=False,
            pauses=True,
            sleeps=config.enable_sleep_mode,
            no_lora="" if worker.vllm_config.lora_config else _NO_LORA,
            components=list(self.models),
            trainable=list(self.models),
        )

    def weights_in_place(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def woke(self) -> None:
        for model in self.models.values():
            model.woke()


def _has_prefix(config: Any) -> bool:
    return any(name.startswith(f"{config.model_stage}.") for name in catalog_of(config.model, config.hf_config))


def _subfolder(stage_path: str, pipeline_path: str) -> str:
    """The stage's name if it has a folder of its own inside the pipeline's, as a diffusers component does."""
    parent, name = os.path.split(os.path.normpath(stage_path))
    marks = (os.path.join(parent, file) for file in ("model_index.json", "config.json"))
    return name if stage_path != pipeline_path and any(map(os.path.exists, marks)) else ""


class _Part(VllmModel):
    """The thinker or the talker of a model that holds one of them, and loads it from names with that prefix."""

    def __init__(self, worker: Any, part: nn.Module, name: str) -> None:
        super().__init__(worker, part)
        self._whole = worker.model_runner.get_model()
        self._prefix = f"{name}."

    @functools.cached_property
    def _own_catalog(self) -> dict[str, torch.Tensor]:
        return under_prefix(super().catalog() or {}, self._prefix)

    def catalog(self) -> Mapping[str, torch.Tensor]:
        return self._own_catalog

    def load(self, tensors: Tensors) -> None:
        super().load(self._prefixed(tensors))

    def finish(self, version: int, options: Options) -> None:
        # The outer model derives tensors from the loaded ones, such as the talker's special-token embeddings.
        with torch.no_grad(), set_current_vllm_config(self._config), self._unwrapped():
            self._whole.load_weights(())

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        if self._adapters is None:
            return Model.add_adapter(self, adapter_id, pairs)
        self._adapters.add(adapter_id, dict(self._prefixed(pairs.items())), super().catalog() or {})

    def _prefixed(self, items: Any) -> Iterator[Any]:
        return ((self._prefix + name, value) for name, value in items)
