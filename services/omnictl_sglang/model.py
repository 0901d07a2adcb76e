"""One SGLang `ModelRunner` as a `Model`. It knows no scheduler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from omnictl.shim import LoraPair, Model, catalog_of
from omnictl.shim.adapters import find_wrappers, unwrapped
from omnictl.shim.checkpoints import under_prefix
from omnictl.shim.copies import first_pass_copies, refuse_copies
from omnictl.shim.engine import Options
from omnictl.shim.errors import Error, Reason, listing
from omnictl.shim.model import Filled, Tensors
from omnictl_sglang import compat, layers, patches
from omnictl_sglang.adapters import Adapters
from omnictl_sglang.compat import (
    BaseLayerWithLoRA,
    DefaultModelLoader,
    device_loading_context,
    dynamic_import,
    mm_schedule,
    set_default_torch_dtype,
)

#: The formats that mean the model's own `load_weights`. omnictl has read the files by then.
PLAIN_FORMATS = ("auto", "safetensors", "pt", "flattened_bucket")
#: These hooks read nothing but each attention's `kv_b_proj`.
PLAIN_MLA = ("DeepseekV2WeightLoaderMixin.post_load_weights", "DeepseekV3ForCausalLMNextN.post_load_weights")
#: The layer name for all parameters of a quantised model whose `post_load_weights` may read any of them before it is
#: repacked.
WHOLE = "the whole model"


class RunnerModel(Model):
    """One runner's model. Its checkpoint and its loader have `prefix` before each name, and omnictl does not."""

    module: Any

    def spell(self, setting: str) -> str:
        """The name of one of SGLang's settings, as the user writes it."""
        return "--" + setting.replace("_", "-")

    def __init__(self, runner: Any, prefix: str = "") -> None:
        self.runner = runner
        self.module = runner.model
        self.prefix = prefix
        self.adapters = Adapters(runner.lora_manager, self.spell) if runner.lora_manager else None
        if self.adapters:
            self.adapter_dtype = runner.lora_manager.dtype
        self._borrowed: list[Any] = []
        self._scope = compat.loading_scope(runner)
        self._wrappers = find_wrappers(self.module, BaseLayerWithLoRA)
        #: The attributes that copy weights at the first forward pass. None until that pass has run.
        self._copies: list[str] | None = None
        with unwrapped(self._wrappers):
            self._modules: dict[str, Any] = dict(self.module.named_modules())
        self._repacking = {name: layer for name, layer in self._modules.items() if layers.repacks(layer)}
        self._post_loaders = [module for module in self._modules.values() if hasattr(module, "post_load_weights")]
        self._mla = {f"{name}.kv_b_proj": module for name, module in self._modules.items() if hasattr(module, "w_kc")}
        reads_anything = any(module.post_load_weights.__qualname__ not in PLAIN_MLA for module in self._post_loaders)
        self._whole = reads_anything and bool(self._repacking)
        self.hooks_whole_model = reads_anything and not self._repacking

    def borrows_from(self, target: RunnerModel) -> None:
        """What a draft shares with its target, such as EAGLE's embedding and head, changes only with the target."""
        theirs = {parameter.data_ptr() for parameter in target.module.parameters()}
        self._borrowed = [parameter for parameter in self.module.parameters() if parameter.data_ptr() in theirs]

    def catalog(self) -> Mapping[str, torch.Tensor] | None:
        return self._catalog

    @functools.cached_property
    def _catalog(self) -> Mapping[str, torch.Tensor] | None:
        every = catalog_of(self.runner.model_config.model_path)
        return every and under_prefix(every, self.prefix)

    def aliases(self) -> Mapping[str, str]:
        names = [name for name in self.catalog() or () if name.endswith("embed_tokens.weight")]
        config = self.runner.model_config
        tied = getattr(config.hf_text_config, "tie_word_embeddings", False)
        if tied and "lm_head.weight" in (self.catalog() or ()):  # a config may contradict itself, so ask the model
            weights = {name: getattr(module, "weight", None) for name, module in self._modules.items()}
            heads = [weight for name, weight in weights.items() if name.rpartition(".")[2] == "lm_head"]
            tables = [weight for name, weight in weights.items() if name.endswith("embed_tokens")]
            tied = not heads or any(head is table for head in heads for table in tables)
        return {"lm_head.weight": names[0]} if tied and len(names) == 1 else {}

    def look_for_copies(self) -> None:
        """Finds weights that the first forward pass has copied. Call it after a pass, while no memory sleeps."""
        if self._copies is None:
            self._copies = first_pass_copies(self.module)

    def around_write(self) -> contextlib.AbstractContextManager[object]:
        refuse_copies(self._copies or ())
        return super().around_write()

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
        """Why this model cannot be updated. Empty if it can."""
        if forgotten := [name for name, layer in self._repacking.items() if not layers.remembered(layer)]:
            return f"omnictl's plugin did not see these quantised layers being built: {listing(forgotten, 3)}"
        if self._mla and not self._post_loaders:
            return "it derives its MLA weights outside post_load_weights"
        # Online fp8 adds such a scale too, but only after MLA has derived its weights from the unquantised ones.
        if any(layers.built_with(self._repacking[name], "weight_scale") for name in self._mla.keys() & self._repacking):
            return "it would keep the old scale of each kv_b_proj; use a checkpoint with block scales"
        return compat.update_obstacle(self.runner)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with unwrapped(self._wrappers), contextlib.ExitStack() as stack:
            for layer in filter(layers.remembered, self._repacking.values()):
                stack.enter_context(layers.unprocessed(layer, torch.device("meta"), {}))
            yield

    def processed(self) -> Mapping[str, str]:
        with self.tracing():
            owners = {name: name.rpartition(".")[0] for name, _ in self.module.named_parameters()}
        if self.hooks_whole_model:
            return {}
        if self._whole:
            return dict.fromkeys(owners, WHOLE)
        return {name: owner for name, owner in owners.items() if owner in self._repacking or owner in self._mla}

    def load(self, tensors: Tensors) -> None:
        with self._scope(), unwrapped(self._wrappers), self._without_post_load():
            self._load(tensors, {})

    def reload(self, tensors: Tensors, layers: Collection[str], options: Options) -> None:
        with self._scope(), unwrapped(self._wrappers), self._deriving(layers), self._processing(layers, {}):
            self._load(tensors, options)

    def fillable_layers(self) -> Collection[str]:
        if self._whole:
            return ()
        return [name for name, layer in self._repacking.items() if layers.remembered(layer) and name not in self._mla]

    def process_filled(self, layers: Collection[str], filled: Filled, tensors: Tensors) -> None:
        with self._scope(), self._processing(layers, filled):
            if tensors:
                self.load(tensors)

    def process_model(self) -> None:
        inner = {id(child) for module in self._post_loaders for child in module.modules() if child is not module}
        dtype = self.runner.model_config.dtype
        in_place = layers.same_addresses(self._modules.values())
        with self._scope(), unwrapped(self._wrappers), in_place, set_default_torch_dtype(dtype):
            for module in self._post_loaders:
                if id(module) not in inner:  # an outer model's hook calls its language model's
                    module.post_load_weights()

    def kernel_tensors(self) -> Iterable[torch.Tensor]:
        return [tensor for layer in self._repacking.values() for tensor in layers.kernel_tensors(layer).values()]

    def _deriving(self, names: Collection[str]) -> contextlib.AbstractContextManager[None]:
        """Lets the model derive its tensors again if the named layers need that, and otherwise keeps it from doing so.

        `load_weights` calls `post_load_weights` itself, which only MLA's layers and the whole model need.
        """
        modules = self._modules.values() if WHOLE in names else [self._mla[name] for name in names if name in self._mla]
        return layers.same_addresses(modules) if modules else self._without_post_load()

    @contextlib.contextmanager
    def _processing(self, names: Collection[str], filled: Filled) -> Iterator[None]:
        """Shows the named layers as they were built, and processes them when the block ends."""
        device = torch.device(self.runner.device)
        chosen = self._repacking if WHOLE in names else names
        repacking = [self._repacking[name] for name in chosen if name in self._repacking]
        with contextlib.ExitStack() as stack:
            for layer in repacking:
                stack.enter_context(layers.unprocessed(layer, device, filled))
            yield
            for layer in repacking:
                with device_loading_context(layer, device), set_default_torch_dtype(self.runner.model_config.dtype):
                    layer.quant_method.process_weights_after_loading(layer)

    def _load(self, tensors: Tensors, options: Options) -> None:
        named = ((self.prefix + name, tensor) for name, tensor in tensors)
        load_format = options.get("load_format", "auto")
        with set_default_torch_dtype(self.runner.model_config.dtype), contextlib.ExitStack() as stack:
            for parameter in self._borrowed:
                stack.callback(patches.shadow(parameter, {"weight_loader": lambda *args, **kwargs: None}))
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
    def _without_post_load(self) -> Iterator[None]:
        for module in self._post_loaders:
            vars(module)["post_load_weights"] = lambda *args, **kwargs: None
        try:
            yield
        finally:
            for module in self._post_loaders:
                del vars(module)["post_load_weights"]


def clear_embedding_cache() -> None:
    """Drops the image encoder's outputs, which a flush of the KV cache leaves."""
    if mm_schedule.embedding_cache is not None:
        mm_schedule.embedding_cache.clear()
