"""One rank's part of a vLLM model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from omnictl.shim import LoraPair, Model, catalog_of
from omnictl.shim.adapters import find_wrappers, unwrapped
from omnictl.shim.copies import first_pass_copies, refuse_copies
from omnictl.shim.engine import Options
from omnictl.shim.model import Filled, Tensors
from omnictl.shim.packed import PackedAdapter
from omnictl_vllm.adapters import Adapters
from omnictl_vllm.compat import (
    BaseLayerWithLoRA,
    ParallelLMHead,
    VocabParallelEmbedding,
    cached_fp8_limit,
    default_weight_loader,
    partial_load,
    plain_expert_names,
    set_current_vllm_config,
)
from omnictl_vllm.processing import Processing


def models_of(worker: Any) -> dict[str, list[VllmModel]]:
    """A worker's models by component, the target first."""
    config, draft = worker.vllm_config, worker.get_draft_model()
    models = {"": [VllmModel(worker)]}
    if isinstance(draft, nn.Module):
        speculative = config.speculative_config
        if speculative.method == "mtp" and speculative.draft_model_config.model == config.model_config.model:
            # Its layers are part of the target's checkpoint.
            models[""].append(DraftModel(worker, draft))
        else:
            models["draft"] = [DraftModel(worker, draft, speculative.draft_model_config)]
    return models


class VllmModel(Model):
    """A model in one of vLLM's workers. Without `module`, it is the worker's target model."""

    module: Any
    _takes_adapters = True

    def __init__(self, worker: Any, module: nn.Module | None = None, model_config: Any = None) -> None:
        self._config = worker.vllm_config
        self.model_config = model_config or self._config.model_config
        self.module = worker.model_runner.get_model() if module is None else module
        self._processing = Processing(self.module, self.model_config)
        self.hooks_whole_model = self._processing.model_hook is not None
        manager = getattr(worker.model_runner, "lora_manager", None) if self._takes_adapters else None
        self._adapters = None if manager is None else Adapters(manager, eager=self.model_config.enforce_eager)
        if manager is not None:
            self.adapter_dtype = manager.lora_config.lora_dtype
        self._wrappers = find_wrappers(self.module, BaseLayerWithLoRA)
        if not self.hooks_whole_model:  # Such a hook may make the copies again.
            refuse_copies(first_pass_copies(self.module))

    def catalog(self) -> Mapping[str, torch.Tensor] | None:
        return self._catalog

    @functools.cached_property
    def _catalog(self) -> Mapping[str, torch.Tensor] | None:
        return catalog_of(self.model_config.model, self.model_config.hf_config)

    def load(self, tensors: Tensors) -> None:
        # The loader marks each tensor with its place in a fused layer, and the mark would outlive this call.
        unmarked = ((name, tensor.detach()) for name, tensor in tensors)
        with self._unwrapped(), set_current_vllm_config(self._config), partial_load(), self._processing.loading():
            self.module.load_weights(unmarked)

    def aliases(self) -> Mapping[str, str]:
        catalog, config = self.catalog() or {}, self.model_config
        if not self._ties_its_head():
            return {}
        heads = {"lm_head.weight", *(name for name in catalog if name.endswith("lm_head.weight"))}
        shape = config.get_vocab_size(), config.get_hidden_size()
        embeddings = [name for name, tensor in catalog.items() if tensor.shape == shape and name not in heads]
        return dict.fromkeys(heads, min(embeddings, key=len)) if embeddings else {}

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        return self._processing.tracing()

    def processed(self) -> Mapping[str, str]:
        return self._processing.processed()

    def reload(self, tensors: Tensors, layers: Collection[str], options: Options) -> None:
        # Not `reload_weights`, which takes every layer apart and drops every adapter.
        with torch.no_grad(), set_current_vllm_config(self._config), self._processing.reloading(layers):
            self.load(tensors)

    def fillable_layers(self) -> Collection[str]:
        return self._processing.fillable()

    def process_filled(self, layers: Collection[str], filled: Filled, tensors: Tensors) -> None:
        if not (tensors or self._processing.is_needed_for(layers)):
            return
        with set_current_vllm_config(self._config), self._processing.refilling(layers, filled):
            if tensors:
                self.load(tensors)

    def process_model(self) -> None:
        with self._unwrapped(), set_current_vllm_config(self._config):
            self._processing.model_hook()

    def kernel_tensors(self) -> Iterable[torch.Tensor]:
        return self._processing.kernel_tensors()

    @contextlib.contextmanager
    def around_write(self) -> Iterator[None]:
        with self._processing.around_write(), cached_fp8_limit():
            yield

    def add_packed_adapter(self, adapter_id: int, adapter: PackedAdapter) -> None:
        if self._adapters is not None:
            self._adapters.add_packed(adapter_id, adapter, self._catalog_with_aliases)
        else:
            super().add_packed_adapter(adapter_id, adapter)

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        if self._adapters is not None:
            self._adapters.add(adapter_id, pairs, self._catalog_with_aliases)
        else:
            super().add_adapter(adapter_id, pairs)

    @functools.cached_property
    def _catalog_with_aliases(self) -> Mapping[str, torch.Tensor]:
        catalog = self.catalog() or {}
        return {**catalog, **{alias: catalog[name] for alias, name in self.aliases().items()}}

    def remove_adapter(self, adapter_id: int) -> None:
        if self._adapters is not None:
            self._adapters.remove(adapter_id)

    def woke(self) -> None:
        """Repairs what a sleep has discarded. Call it when the weights' memory is back."""
        if self._adapters is not None:
            self._adapters.refill()

    def _ties_its_head(self) -> bool:
        """Whether the head's weight is the embedding's.

        A config may say one thing at its top and another for its text model, so the live model is asked first.
        """
        config = self.model_config
        tables = {
            name: table for name, table in self.module.named_modules() if isinstance(table, VocabParallelEmbedding)
        }
        weights = [getattr(table, "weight", None) for table in tables.values() if not isinstance(table, ParallelLMHead)]
        heads = {name: table for name, table in tables.items() if isinstance(table, ParallelLMHead)}
        if any(head.weight is weight for head in heads.values() if hasattr(head, "weight") for weight in weights):
            return True
        top, text = (getattr(part, "tie_word_embeddings", None) for part in (config.hf_config, config.hf_text_config))
        if not any(name.endswith("lm_head.weight") for name in self.catalog() or ()):
            return bool(top or text)
        # The checkpoint has a head. A rank without one either uses the embedding, or is an earlier pipeline stage.
        return not any("lm_head" in name for name in heads) and bool(text if top is None else top)

    @contextlib.contextmanager
    def _unwrapped(self) -> Iterator[None]:
        with unwrapped(self._wrappers), plain_expert_names(wrapper.layer for wrapper in self._wrappers):
            yield


class DraftModel(VllmModel):
    """A draft model of speculative decoding, whose loader must not write what it shares with the target.

    Once a draft has loaded, vLLM may swap its embedding and head for the target's. Its own copies go unused.
    """

    _takes_adapters = False

    def __init__(self, worker: Any, module: nn.Module, model_config: Any = None) -> None:
        super().__init__(worker, module, model_config)
        targets = set(worker.model_runner.get_model().parameters())
        self._borrowed: list[Any] = [parameter for parameter in module.parameters() if parameter in targets]

    def load(self, tensors: Tensors) -> None:
        loaders = [getattr(parameter, "weight_loader", default_weight_loader) for parameter in self._borrowed]
        for parameter in self._borrowed:
            parameter.weight_loader = lambda *_, **__: None
        try:
            super().load(tensors)
        finally:
            for parameter, loader in zip(self._borrowed, loaders, strict=True):
                parameter.weight_loader = loader
