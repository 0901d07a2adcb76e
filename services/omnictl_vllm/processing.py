"""Finds the layers that vLLM processes after loading, and reloads just those through vLLM's own layerwise path."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention, is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS, SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.platforms import current_platform

from omnictl_vllm import hooks

_UNPACKED_EXPERTS = (UnquantizedMoeBackend.TRITON, UnquantizedMoeBackend.BATCHED_TRITON)


@dataclass
class _Layer:
    """Modules that an update brings whole or not at all."""

    #: Processing replaces or rewrites their parameters, so they load into scratch memory first.
    repacked: list[nn.Module] = field(default_factory=list)
    #: Processing only reads their parameters, so they load in place.
    read: list[nn.Module] = field(default_factory=list)
    #: Each derives something from the loaded parameters.
    hooks: list[Callable[[], None]] = field(default_factory=list)


class _Selection(nn.Module):
    """Shows vLLM's layerwise reload some of a model's modules, without their children."""

    def __init__(self, chosen: list[nn.Module]) -> None:
        super().__init__()
        self.chosen = chosen

    def modules(self, *_: object, **__: object) -> Iterator[nn.Module]:
        return iter(self.chosen)


class Processing:
    """`model_config` is vLLM's; only its `dtype` is read."""

    def __init__(self, module: nn.Module, model_config: Any) -> None:
        self._module, self._model_config = module, model_config
        self._layers = _layers_of(module, model_config.dtype)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers.values():
                for module in layer.repacked:
                    stack.enter_context(_as_created(module))
            yield

    def processed(self) -> dict[str, str]:
        with self.tracing():
            layer_of = {
                id(parameter): name
                for name, layer in self._layers.items()
                for module in (*layer.repacked, *layer.read)
                for own_name, parameter in module.named_parameters(recurse=False)
                if own_name not in SKIP_LOAD_TENSORS
            }
            return {name: layer_of[id(it)] for name, it in self._module.named_parameters() if id(it) in layer_of}

    @contextlib.contextmanager
    def reloading(self, names: Collection[str]) -> Iterator[None]:
        """Load inside this. Each named layer is then processed once, into the memory that CUDA graphs captured."""
        layers = [self._layers[name] for name in names]
        repacked = [module for layer in layers for module in layer.repacked]
        with _layerwise(repacked, self._model_config) if repacked else contextlib.nullcontext():
            yield
        for layer in layers:
            for hook in layer.hooks:
                hook()


def _layers_of(model: nn.Module, dtype: torch.dtype) -> dict[str, _Layer]:
    if model_hook := getattr(model, "process_weights_after_loading", None):
        # Nothing says what a model's own hook reads.
        return {"the whole model": _Layer(repacked=list(model.modules()), hooks=[model_hook])}
    names = {module: name for name, module in model.named_modules()}
    layers: dict[str, _Layer] = {}
    for module, name in names.items():
        # Not `getattr`: a LoRA wrapper would answer for the layer inside it.
        method = vars(module).get("quant_method") or dict(module.named_children()).get("quant_method")
        if not isinstance(method, QuantizeMethodBase):
            continue
        if type(method) is UnquantizedEmbeddingMethod:
            # A tied head gets no tensor of its own, and the layerwise path would pass it over.
            if hooks.has_cpu_packed_copy(module):
                layer = layers.setdefault("the embeddings" if _is_tied(module, model) else name, _Layer())
                layer.read.append(module)
                layer.hooks.append(partial(method.process_weights_after_loading, module))
        elif not _leaves_weights_alone(method, module):
            layers[name] = _Layer(repacked=[module])
    for module, name in names.items():
        if is_deferred_attention_layer(module):
            for source in _read_by(module, model.get_submodule(name.rpartition(".")[0])):
                layer = layers.setdefault(names[source], _Layer(read=[source]))
                layer.hooks.append(partial(module.process_weights_after_loading, dtype))
    return layers


def _leaves_weights_alone(method: Any, layer: nn.Module) -> bool:
    """By exact type, since a subclass may do anything."""
    if type(method) is UnquantizedFusedMoEMethod:
        return method.unquantized_backend in _UNPACKED_EXPERTS
    if type(method) is UnquantizedLinearMethod or hooks.is_plain_router(method, layer):
        known = current_platform.is_cuda_alike() or current_platform.is_cpu()
        return known and not hooks.has_cpu_packed_copy(layer)
    return False


def _is_tied(embedding: nn.Module, model: nn.Module) -> bool:
    return sum(parameter is embedding.weight for _, parameter in model.named_parameters(remove_duplicate=False)) > 1


def _read_by(attention: Any, block: nn.Module) -> list[nn.Module]:
    """The modules whose parameters an attention layer's own processing may read."""
    if type(attention).process_weights_after_loading is Attention.process_weights_after_loading:
        # Some backends keep a copy of the sinks in another dtype. The block owns them.
        scope = [block] if attention.has_sink else []
    elif hasattr(attention, "kv_b_proj"):
        scope = list(attention.kv_b_proj.modules())
    elif type(attention).__name__ == "MMEncoderAttention":
        scope = []
    else:
        scope = list(block.modules())
    return [it for it in scope if it is not attention and next(it.parameters(recurse=False), None) is not None]


@contextlib.contextmanager
def _as_created(module: nn.Module) -> Iterator[None]:
    """Shows a module's parameters as they were before any loading, on the meta device."""
    live = dict(module._parameters)
    created = {name: it for name, it in live.items() if it is None or name in SKIP_TENSORS}
    for name, recorded in get_layerwise_info(module).restore_metadata[0].items():
        created[name] = restore_layer_refs(to_meta_tensor(recorded), module)
        hooks.load_directly(created[name])
    module._parameters = created
    try:
        yield
    finally:
        module._parameters = live


@contextlib.contextmanager
def _layerwise(modules: list[nn.Module], model_config: Any) -> Iterator[None]:
    for module in modules:
        method = getattr(module, "quant_method", None)
        # The CPU backend packs its experts only when it builds its kernel, so a plain reload leaves them unpacked.
        if isinstance(method, UnquantizedFusedMoEMethod) and method.unquantized_backend is UnquantizedMoeBackend.CPU:
            method.moe_kernel = None
    selection = _Selection(modules)
    initialize_layerwise_reload(selection)
    try:
        yield
        finalize_layerwise_reload(selection, model_config)
    finally:
        for module in modules:
            # After a failure, a layer would stay on the meta device, where no later update could repair it.
            hooks.abandon_reload(module)
