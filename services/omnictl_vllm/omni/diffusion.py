"""A diffusion stage. Each component of its pipeline that has weights is a model of its own."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from omnictl.shim import LoraPair, Model, catalog_of
from omnictl.shim.checkpoints import module_aliases, module_tensors
from omnictl.shim.engine import Options
from omnictl.shim.errors import Error, Reason
from omnictl.shim.model import Destination, Filled, Tensors
from omnictl_vllm.compat import set_current_vllm_config
from omnictl_vllm.omni import compat
from omnictl_vllm.omni.compat import (
    ExactProjectionCache,
    OffloadStrategy,
    resolve_offload_strategy,
    set_forward_context,
)
from omnictl_vllm.omni.diffusion_adapters import Adapters
from omnictl_vllm.omni.stage_info import StageInfo
from omnictl_vllm.processing import Processing

_FROZEN = ("vae", "text_encoder", "image_encoder")


class DiffusionStage:
    """One worker's models and adapters in a diffusion stage."""

    def __init__(self, worker: Any) -> None:
        config = worker.od_config
        _check(config)
        self.worker = worker
        self.root = worker.model_runner.pipeline
        self.adapters = Adapters(self.root, worker.lora_manager)
        self._offloaders = compat.layerwise_offloaders(self.root)
        self._on_host = contextlib.ExitStack()
        self._projections = [
            member
            for module in self.root.modules()
            for member in vars(module).values()
            if isinstance(member, ExactProjectionCache)
        ]
        children = {
            name: child for name, child in self.root.named_children() if next(child.parameters(), None) is not None
        }
        sources: dict[str, list[Any]] = {}
        for source in getattr(self.root, "weights_sources", ()):
            sources.setdefault(source.prefix.rstrip("."), []).append(source)
        with self.adapters.unwrapped():
            self.models: dict[str, Model] = {name: _Loaded(self, name, own) for name, own in sources.items()}
        if "" not in sources:  # Otherwise one checkpoint holds the whole pipeline.
            self.models |= {
                name: _Pretrained(self, name, child) for name, child in children.items() if name not in sources
            }
        if not self.models:
            raise Error(Reason.UNIMPLEMENTED, f"{type(self.root).__name__} does not show its weights to omnictl")
        trainable = [name for name in sources if not name.startswith(_FROZEN)] or list(self.models)
        self.info = StageInfo(
            diffusion=True,
            pauses=not config.step_execution,
            sleeps=config.enable_sleep_mode,
            no_lora=self.adapters.no_lora,
            components=list(self.models),
            trainable=trainable,
        )

    @contextlib.contextmanager
    def weights_in_place(self) -> Iterator[None]:
        """A context in which every parameter has its values.

        With layerwise offloading, a block's parameters are empty between its forward passes.
        """
        with self._on_host:
            self._show_host_copies()
            yield

    @contextlib.contextmanager
    def weights_offloaded(self) -> Iterator[None]:
        """Interrupts `weights_in_place`. Omni puts a layer's adapter slots on the device that its weight is on."""
        self._on_host.close()
        try:
            yield
        finally:
            self._show_host_copies()

    def _show_host_copies(self) -> None:
        if self._offloaders:
            self._on_host.enter_context(compat.on_host(self._offloaders))

    def clear_caches(self) -> None:
        """Drops what was computed with the old weights.

        Step caches, such as TeaCache, start afresh with each request.
        """
        self.worker.model_runner.clear_prompt_embed_cache()
        for cache in self._projections:
            cache.clear()
        self.adapters.evict()  # Some pipelines keep an adapter merged with the base.

    def woke(self) -> None:
        self.adapters.evict()


def _check(config: Any) -> None:
    offloading = resolve_offload_strategy(config)
    obstacles = {
        "HSDP, whose shards the loader does not write": config.parallel_config.use_hsdp,
        "distributed layerwise offloading, which cuts weights across ranks; use --enable-layerwise-offload": (
            offloading == OffloadStrategy.DISTRIBUTED_LAYER_WISE
        ),
        "both layerwise offloading and quantisation, whose kernels cannot process weights on the host": (
            offloading == OffloadStrategy.LAYER_WISE and config.quantization_config is not None
        ),
        "--lora-backend distill, whose fused adapter an update would drop; merge it into the checkpoint": (
            config.lora_backend == "distill" and config.lora_path
        ),
        "prefix caching, which Omni has no call to clear": config.enable_prefix_caching,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise Error(Reason.UNIMPLEMENTED, f"omnictl cannot update a diffusion stage with {obstacle}")


def _on_disk(model: str, subfolder: str | None, revision: str | None) -> Mapping[str, torch.Tensor] | None:
    """The catalog of a component's files, or None if they cannot be read here."""
    try:
        if not os.path.isdir(model):
            from huggingface_hub import snapshot_download

            # Omni fetches only the files that it needs, so ask for none of them.
            model = snapshot_download(model, revision=revision, local_files_only=True, allow_patterns=[])
        return catalog_of(os.path.join(model, subfolder or ""))
    except (Error, OSError, ValueError):
        return None


class _Component(Model):
    """What all components of a diffusion pipeline share: the stage's adapters and caches."""

    def __init__(self, stage: DiffusionStage, name: str) -> None:
        self._stage = stage
        self._prefix = f"{name}." if name else ""
        self._destinations: Mapping[str, Destination] = {}
        if not stage.adapters.no_lora:
            self.adapter_dtype = stage.worker.lora_manager.dtype

    def planned(self, destinations: Mapping[str, Destination]) -> None:
        self._destinations = destinations

    def finish(self, version: int, options: Options) -> None:
        self._stage.clear_caches()

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        catalog = self.catalog()
        with self._stage.weights_offloaded():
            self._stage.adapters.add(adapter_id, self._prefix, pairs, catalog, self._destinations)

    def remove_adapter(self, adapter_id: int) -> None:
        self._stage.adapters.remove(adapter_id)


class _Loaded(_Component):
    """A component that the pipeline's own `load_weights` fills, such as the transformer."""

    def __init__(self, stage: DiffusionStage, name: str, sources: Sequence[Any]) -> None:
        super().__init__(stage, name)
        self._sources = sources
        try:
            self.module = stage.root.get_submodule(name)
        except AttributeError:  # The loader maps this prefix to modules of other names.
            self.module = stage.root
        self._processing = Processing(self.module, stage.worker.od_config)
        self.hooks_whole_model = self._processing.model_hook is not None

    def catalog(self) -> Mapping[str, torch.Tensor] | None:
        return self._catalog

    @functools.cached_property
    def _catalog(self) -> Mapping[str, torch.Tensor] | None:
        found = {}
        for source in self._sources:
            tensors = _on_disk(source.model_or_path, source.subfolder, source.revision)
            if tensors is None:
                return None
            for pattern in source.weight_name_patterns or ["*"]:
                found.update({name: tensors[name] for name in fnmatch.filter(tensors, pattern)})
        return found

    def load(self, tensors: Tensors) -> None:
        with self._loading():
            self._stage.root.load_weights((self._prefix + name, tensor.detach()) for name, tensor in tensors)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self._stage.adapters.unwrapped(), self._processing.tracing():
            yield

    def processed(self) -> Mapping[str, str]:
        with self._stage.adapters.unwrapped():
            return self._processing.processed()

    def reload(self, tensors: Tensors, layers: Collection[str], options: Options) -> None:
        with self._loading(), self._processing.reloading(layers):
            self.load(tensors)

    def fillable_layers(self) -> Collection[str]:
        return self._processing.fillable()

    def process_filled(self, layers: Collection[str], filled: Filled, tensors: Tensors) -> None:
        with self._loading(), self._processing.refilling(layers, filled):
            if tensors:
                self.load(tensors)

    def process_model(self) -> None:
        with self._loading():
            self._processing.model_hook()

    def kernel_tensors(self) -> Iterable[torch.Tensor]:
        return self._processing.kernel_tensors()

    def around_write(self) -> contextlib.AbstractContextManager[object]:
        return self._processing.around_write()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        worker = self._stage.worker
        with (
            torch.no_grad(),
            set_forward_context(vllm_config=worker.vllm_config, omni_diffusion_config=worker.od_config),
            set_current_vllm_config(worker.vllm_config),
            self._stage.adapters.unwrapped(),
        ):
            yield


class _Pretrained(_Component):
    """A module that transformers or diffusers loaded, such as the VAE.

    The pipeline's loader does not know how transformers renames a checkpoint, so this copies into the module itself.
    """

    def __init__(self, stage: DiffusionStage, name: str, module: nn.Module) -> None:
        super().__init__(stage, name)
        self.module = module
        self._name = name

    def catalog(self) -> Mapping[str, torch.Tensor]:
        config = self._stage.worker.od_config
        held = {name: torch.empty_like(tensor, device="meta") for name, tensor in module_tensors(self.module).items()}
        # The files also have what the pipeline dropped, such as a text encoder's vision tower.
        on_disk = _on_disk(config.model, self._name, config.revision) or {}
        return {name: tensor for name, tensor in {**on_disk, **held}.items() if name not in self.aliases()}

    def aliases(self) -> Mapping[str, str]:
        return self._aliases

    @functools.cached_property
    def _aliases(self) -> Mapping[str, str]:
        return module_aliases(self.module)

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        held = module_tensors(self.module)
        for name, tensor in tensors:
            if name in held:
                held[name].copy_(tensor)
