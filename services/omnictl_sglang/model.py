"""One SGLang `ModelRunner` as a `Model`. It knows no scheduler."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from sglang.srt.layers.utils import get_layer_id
from sglang.srt.lora.layers import BaseLayerWithLoRA
from sglang.srt.managers import mm_schedule
from sglang.srt.model_loader.loader import DefaultModelLoader, device_loading_context
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.utils import dynamic_import

from omnictl.errors import Error, Reason, listing
from omnictl.shim import LoraPair, Model, catalog_of
from omnictl.shim.engine import Options
from omnictl.shim.model import Tensors
from omnictl_sglang import hooks, layers
from omnictl_sglang.adapters import Adapters

#: The formats that mean the model's own `load_weights`. omnictl has read the files by then.
PLAIN_FORMATS = ("auto", "safetensors", "pt", "flattened_bucket")
#: Their `post_load_weights` reads nothing but each attention's `kv_b_proj`.
PLAIN_MLA = ("DeepseekV2WeightLoaderMixin.post_load_weights", "DeepseekV3ForCausalLMNextN.post_load_weights")
#: The one layer of a model whose `post_load_weights` may read anything.
WHOLE = "the whole model"


class RunnerModel(Model):
    """`prefix` is what the checkpoint and the loader have before each name, and omnictl's component takes away."""

    module: Any

    def spell(self, setting: str) -> str:
        """One of SGLang's settings, as the user gives it."""
        return "--" + setting.replace("_", "-")

    def __init__(self, runner: Any, prefix: str = "") -> None:
        self.runner = runner
        self.module = runner.model
        self.prefix = prefix
        self.adapters = Adapters(runner.lora_manager, self.spell) if runner.lora_manager else None
        if self.adapters:
            self.adapter_dtype = runner.lora_manager.dtype
        self._borrowed: list[Any] = []
        self._wrappers = [
            (parent, name, child)
            for parent in self.module.modules()
            for name, child in parent._modules.items()
            if isinstance(child, BaseLayerWithLoRA)
        ]
        with self._without_lora():
            self._modules: dict[str, Any] = dict(self.module.named_modules())
        self._repacking = {name: layer for name, layer in self._modules.items() if layers.repacks(layer)}
        self._post_loaders = [module for module in self._modules.values() if hasattr(module, "post_load_weights")]
        self._mla = {f"{name}.kv_b_proj": one for name, one in self._modules.items() if hasattr(one, "w_kc")}
        self._whole = any(one.post_load_weights.__qualname__ not in PLAIN_MLA for one in self._post_loaders)

    def borrows_from(self, target: RunnerModel) -> None:
        """What a draft shares with its target, such as EAGLE's embedding and head, changes only with the target."""
        theirs = {parameter.data_ptr() for parameter in target.module.parameters()}
        self._borrowed = [parameter for parameter in self.module.parameters() if parameter.data_ptr() in theirs]

    def catalog(self) -> Mapping[str, torch.Tensor] | None:
        return self._catalog

    @functools.cached_property
    def _catalog(self) -> Mapping[str, torch.Tensor] | None:
        every = catalog_of(self.runner.model_config.model_path)
        return every and {
            name.removeprefix(self.prefix): t for name, t in every.items() if name.startswith(self.prefix)
        }

    def aliases(self) -> Mapping[str, str]:
        names = [name for name in self.catalog() or () if name.endswith("embed_tokens.weight")]
        tied = getattr(self.runner.model_config.hf_text_config, "tie_word_embeddings", False)
        return {"lm_head.weight": names[0]} if tied and len(names) == 1 else {}

    def check(self, options: Options) -> bool:
        if obstacle := self._obstacle:
            raise Error(Reason.UNIMPLEMENTED, f"SGLang cannot update this model while it runs: {obstacle}")
        load_format = options.get("load_format", "auto")
        custom = list(self.runner.weight_updater.custom_weight_loaders or ())
        if load_format not in (*PLAIN_FORMATS, *custom):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"load_format {load_format!r} is none of {listing([*PLAIN_FORMATS, *custom])}; "
                f"name a loader of your own with {self.spell('custom_weight_loader')}",
            )
        return load_format in custom

    @functools.cached_property
    def _obstacle(self) -> str:
        if forgotten := [name for name, layer in self._repacking.items() if not layers.remembered(layer)]:
            return f"omnictl's plugin did not see these quantised layers being built: {listing(forgotten, 3)}"
        if self._mla and not self._post_loaders:
            return "it derives its MLA weights outside post_load_weights"
        if any(hasattr(self._modules.get(name), "weight_scale") for name in self._mla):
            return "it would keep the old scale of each kv_b_proj; use a checkpoint with block scales"
        return hooks.update_obstacle(self.runner)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self._without_lora(), contextlib.ExitStack() as stack:
            for layer in filter(layers.remembered, self._repacking.values()):
                stack.enter_context(layers.unprocessed(layer, torch.device("meta")))
            yield

    def processed(self) -> Mapping[str, str]:
        with self.tracing():
            owners = {name: name.rpartition(".")[0] for name, _ in self.module.named_parameters()}
        if self._whole:
            return dict.fromkeys(owners, WHOLE)
        return {name: owner for name, owner in owners.items() if owner in self._repacking or owner in self._mla}

    def load(self, tensors: Tensors) -> None:
        with self._without_lora(), self._without_post_load():
            self._load(tensors, {})

    def reload(self, tensors: Tensors, layers: Collection[str], options: Options) -> None:
        with self._without_lora():
            for some_tensors, some_layers in _by_block(tensors, layers):
                self._reload(some_tensors, some_layers, options)

    def _reload(self, tensors: Tensors, names: Collection[str], options: Options) -> None:
        device = torch.device(self.runner.device)
        whole = WHOLE in names
        repacking = [layer for name, layer in self._repacking.items() if whole or name in names]
        deriving = list(self._modules.values()) if whole else [self._mla[name] for name in names if name in self._mla]
        with contextlib.ExitStack() as stack:
            stack.enter_context(layers.same_addresses(deriving) if deriving else self._without_post_load())
            for layer in repacking:
                stack.enter_context(layers.unprocessed(layer, device))
            self._load(tensors, options)  # load_weights calls post_load_weights itself
            for layer in repacking:
                with device_loading_context(layer, device), set_default_torch_dtype(self.runner.model_config.dtype):
                    layer.quant_method.process_weights_after_loading(layer)

    def _load(self, tensors: Tensors, options: Options) -> None:
        named = ((self.prefix + name, tensor) for name, tensor in tensors)
        load_format = options.get("load_format", "auto")
        with set_default_torch_dtype(self.runner.model_config.dtype), contextlib.ExitStack() as stack:
            for parameter in self._borrowed:
                stack.callback(hooks.shadow(parameter, {"weight_loader": lambda *args, **kwargs: None}))
            if load_format not in PLAIN_FORMATS:
                dynamic_import(load_format)(self.module, list(named))
            elif self.runner.model_config.quantization in ("mxfp8", "nvfp4_online", "modelopt_fp4"):
                # It renames scales and sets the kernels' variables for these, but also empties the allocator's cache.
                DefaultModelLoader.load_weights_only(self.module, named, torch.device(self.runner.device))
            else:
                self.module.load_weights(named)

    def finish(self, version: int, options: Options) -> None:
        if options.get("recapture_cuda_graph"):
            self.recapture()

    def recapture(self) -> None:
        if self.runner.device != "cpu":
            self.runner.weight_updater.recapture_cuda_graph()

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        if self.adapters:
            self.adapters.add(adapter_id, pairs)
        else:
            super().add_adapter(adapter_id, pairs)

    def remove_adapter(self, adapter_id: int) -> None:
        if self.adapters:
            self.adapters.remove(adapter_id)

    @contextlib.contextmanager
    def _without_lora(self) -> Iterator[None]:
        """A LoRA wrapper renames an expert's weights and a layer's scales, and the loader skips them in silence."""
        before = [parent._modules[name] for parent, name, _ in self._wrappers]
        for parent, name, wrapper in self._wrappers:
            parent._modules[name] = wrapper.base_layer
        try:
            yield
        finally:
            for (parent, name, _), child in zip(self._wrappers, before, strict=True):
                parent._modules[name] = child

    @contextlib.contextmanager
    def _without_post_load(self) -> Iterator[None]:
        for module in self._post_loaders:
            vars(module)["post_load_weights"] = lambda *args, **kwargs: None
        try:
            yield
        finally:
            for module in self._post_loaders:
                del vars(module)["post_load_weights"]


def clear_embedding_cache() -> None:
    """A flush of the KV cache leaves the image encoder's outputs."""
    if mm_schedule.embedding_cache is not None:
        mm_schedule.embedding_cache.clear()


def _by_block(tensors: Tensors, names: Collection[str]) -> list[tuple[Tensors, list[str]]]:
    """Splits a reload by transformer block, so that only one block at a time exists unquantised."""
    if not names:
        return [(tensors, [])]
    tensors = list(tensors)
    blocks = {get_layer_id(f"{name}.") for name in names} & {get_layer_id(name) for name, _ in tensors}
    groups: dict[int | None, tuple[list, list[str]]] = collections.defaultdict(lambda: ([], []))
    for name, tensor in tensors:
        block = get_layer_id(name)
        groups[block if block in blocks else None][0].append((name, tensor))
    for name in names:
        block = get_layer_id(f"{name}.")
        groups[block if block in blocks else None][1].append(name)
    return [group for group in groups.values() if group[0]]
