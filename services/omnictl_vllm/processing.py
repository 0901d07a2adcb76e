"""Finds the layers that vLLM processes after loading, and processes just those again, in place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from omnictl.shim.errors import Error, Reason, listing
from omnictl.shim.kernels import Path, tensor_at, tensors_within
from omnictl.shim.model import Filled
from omnictl_vllm import compat
from omnictl_vllm.compat import (
    SKIP_LOAD_TENSORS,
    SKIP_TENSORS,
    Attention,
    QuantizeMethodBase,
    UnquantizedEmbeddingMethod,
    UnquantizedFusedMoEMethod,
    UnquantizedLinearMethod,
    UnquantizedMoeBackend,
    current_platform,
    finalize_layerwise_processing,
    get_layerwise_info,
    initialize_layerwise_reload,
    is_deferred_attention_layer,
    restore_layer_refs,
    to_meta_tensor,
)
from omnictl_vllm.votes import VOTES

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
    """The post-load processing of one model. `model_config` is vLLM's, and only its `dtype` is read."""

    def __init__(self, module: nn.Module, model_config: Any) -> None:
        self._module = module
        self._model_config = model_config
        if obstacle := compat.reload_obstacle(module):
            raise Error(Reason.UNIMPLEMENTED, f"vLLM cannot update this model while it runs: {obstacle}")
        #: The hooks of the model and its modules. Nothing says what they read.
        self.model_hook: Any = compat.model_hook(module)
        self._layers = _quantised_layers(module)
        if not (self.model_hook and compat.runs_every_hook()):
            _add_attention_hooks(self._layers, module, model_config.dtype)
        #: Processing leaves the values of these modules alone, but may swap their parameters for plain ones.
        self._plain_fp8 = [module for layer in self._layers.values() for module in layer.read if _is_plain_fp8(module)]
        #: Where each repacked module's quantisation method holds tensors. It is found at the first update.
        self._kernel_paths: dict[nn.Module, list[Path]] = {}
        if self.model_hook:
            self._require_loadable()

    def around_write(self) -> contextlib.AbstractContextManager[object]:
        """Processing may run collectives, so the ranks of a model that has any must vote during a write."""
        return VOTES.during_write() if self._layers or self.model_hook else contextlib.nullcontext()

    def fillable(self) -> list[str]:
        return [name for name, layer in self._layers.items() if all(map(_is_fillable, layer.repacked))]

    def kernel_tensors(self) -> list[torch.Tensor]:
        modules = [module for layer in self._layers.values() for module in layer.repacked]
        weights = {tensor.untyped_storage().data_ptr() for module in modules for tensor in module.parameters(False)}
        held = [tensor for module in modules for tensor in tensors_within(module.quant_method).values()]
        return [tensor for tensor in held if tensor.untyped_storage().data_ptr() not in weights]

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers.values():
                for module in layer.repacked:
                    stack.enter_context(_as_created(module))
            yield

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Gives the plain fp8 parameters back the classes that their loaders need, on the same memory."""
        with contextlib.ExitStack() as stack:
            for module in self._plain_fp8:
                live = {(module, name): parameter.data for name, parameter in module.named_parameters(recurse=False)}
                stack.enter_context(_as_created(module, live))
            yield

    def is_needed_for(self, names: Collection[str]) -> bool:
        """Whether anything has to run once the named layers have their values."""
        return any(self._layers[name].repacked or self._layers[name].hooks for name in names)

    def processed(self) -> dict[str, str]:
        with self.tracing():
            layer_of = {
                id(parameter): name
                for name, layer in self._layers.items()
                for module in (*layer.repacked, *layer.read)
                for own_name, parameter in module.named_parameters(recurse=False)
                if own_name not in SKIP_LOAD_TENSORS
            }
            return {name: layer_of[id(held)] for name, held in self._module.named_parameters() if id(held) in layer_of}

    @contextlib.contextmanager
    def reloading(self, names: Collection[str]) -> Iterator[None]:
        """A context to load in. Each named layer is then processed once, into the memory that CUDA graphs captured."""
        layers = [self._layers[name] for name in names]
        repacked = [module for layer in layers for module in layer.repacked]
        with (
            self._in_place(repacked),
            _layerwise(repacked, self._model_config) if repacked else contextlib.nullcontext(),
        ):
            yield
        for layer in layers:
            for hook in layer.hooks:
                hook()

    @contextlib.contextmanager
    def refilling(self, names: Collection[str], filled: Filled) -> Iterator[None]:
        """Like `reloading`, for fillable layers whose parameters have, or will get, their values in `filled`."""
        layers = [self._layers[name] for name in names]
        repacked = [module for layer in layers for module in layer.repacked]
        with self._in_place(repacked), contextlib.ExitStack() as stack:
            for module in repacked:
                stack.enter_context(_refilled(module, filled))
            yield
        for layer in layers:
            for hook in layer.hooks:
                hook()

    @contextlib.contextmanager
    def _in_place(self, modules: list[nn.Module]) -> Iterator[None]:
        """Moves the tensors that processing makes beside the parameters to their old addresses.

        Processing builds a new kernel around new tensors, but CUDA graphs and a rollback know only the old.
        """
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(compat.own_quant_method(module))
            before = [self._beside_parameters(module) for module in modules]
            yield
            after = [self._beside_parameters(module) for module in modules]
        for olds, news in zip(before, after, strict=True):
            for path, new in news.items():
                old = olds.get(path, new)
                alike = old is not new and (old.shape, old.stride(), old.dtype) == (new.shape, new.stride(), new.dtype)
                if alike and old.device == new.device and old.data_ptr() != new.data_ptr() and 0 not in old.stride():
                    new.data = old.data.copy_(new.data)

    def _beside_parameters(self, module: nn.Module) -> dict[object, torch.Tensor]:
        """The tensors in the module's plain attributes and in its quantisation method."""
        if module not in self._kernel_paths:
            self._kernel_paths[module] = list(tensors_within(module.quant_method))
        held: dict[Any, Any] = {path: tensor_at(module.quant_method, path) for path in self._kernel_paths[module]}
        held |= vars(module)
        return {key: value for key, value in held.items() if isinstance(value, torch.Tensor)}

    def _require_loadable(self) -> None:
        """Refuses a model whose parameters no longer have the shapes that they were created with.

        A model's own hook may drop or reshape parameters for good, and nothing could then load them again.
        """
        repacked = {module for layer in self._layers.values() for module in layer.repacked}
        lost = [
            f"{prefix}.{name}"
            for prefix, module in self._module.named_modules()
            for name, created in get_layerwise_info(module).restore_metadata[0].items()
            if module not in repacked and getattr(getattr(module, name, None), "shape", None) != created.shape
        ]
        if lost:
            raise Error(
                Reason.UNIMPLEMENTED,
                f"{type(self._module).__name__} has replaced {listing(lost, 3)} with a form that vLLM cannot load "
                "again; start it with another kernel backend",
            )


def _quantised_layers(model: nn.Module) -> dict[str, _Layer]:
    """The layers whose quantisation method does something after loading, by name."""
    layers: dict[str, _Layer] = {}
    for name, module in model.named_modules():
        # Not `getattr`: a LoRA wrapper would answer for the layer inside it.
        method = vars(module).get("quant_method") or dict(module.named_children()).get("quant_method")
        if not isinstance(method, QuantizeMethodBase):
            continue
        if type(method) is UnquantizedEmbeddingMethod:
            # A tied head gets no tensor of its own, and the layerwise path would pass it over.
            if compat.has_cpu_packed_copy(module):
                layer = layers.setdefault("the embeddings" if _is_tied(module, model) else name, _Layer())
                layer.read.append(module)
                layer.hooks.append(partial(method.process_weights_after_loading, module))
        elif compat.is_plain_block_fp8(method):
            layers[name] = _Layer(read=[module])  # a weight must still come with its scales
        elif not _leaves_weights_alone(method, module):
            layers[name] = _Layer(repacked=[module])
    return layers


def _add_attention_hooks(layers: dict[str, _Layer], model: nn.Module, dtype: torch.dtype) -> None:
    """Adds each attention layer's hook to the layers whose parameters it reads."""
    names = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if is_deferred_attention_layer(module):
            hook = compat.attention_hook(module, dtype)
            if name in layers and compat.runs_every_hook():  # it has scales of its own
                layers[name].hooks.append(hook)
            for source in _read_by(module, model.get_submodule(name.rpartition(".")[0])):
                layers.setdefault(names[source], _Layer(read=[source])).hooks.append(hook)


def _leaves_weights_alone(method: Any, layer: nn.Module) -> bool:
    """Whether `method` is known to do nothing after loading.

    Types must match exactly, as a subclass may do anything.
    """
    method = getattr(method, "old_quant_method", method)  # experts that take adapters have theirs wrapped
    if type(method) is UnquantizedFusedMoEMethod:
        return method.unquantized_backend in _UNPACKED_EXPERTS
    if type(method) is UnquantizedLinearMethod or compat.is_plain_router(method, layer):
        known = current_platform.is_cuda_alike() or current_platform.is_cpu()
        return known and not compat.has_cpu_packed_copy(layer)
    return False


def _is_plain_fp8(module: nn.Module) -> bool:
    return compat.is_plain_block_fp8(vars(module).get("quant_method"))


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
    return [module for module in scope if module is not attention and list(module.parameters(recurse=False))]


def _is_fillable(module: nn.Module) -> bool:
    """Whether the worker can fill the module's parameters itself.

    Attention's scales, tensor subclasses and loaded buffers are left to vLLM's own reload.
    """
    parameters, buffers = get_layerwise_info(module).restore_metadata
    plain = all(
        type(tensor.data) is torch.Tensor and not nn.parameter.is_lazy(tensor) for tensor in parameters.values()
    )
    return (
        plain
        and not is_deferred_attention_layer(module)
        and not any(hasattr(tensor, "weight_loader") for tensor in buffers.values())
    )


@contextlib.contextmanager
def _as_created(module: nn.Module, filled: Filled | None = None) -> Iterator[None]:
    """Shows a module's parameters as they were before any loading: on the meta device, or else with `filled`."""
    info, live = get_layerwise_info(module), module._parameters
    created = {name: tensor for name, tensor in live.items() if tensor is None or name in SKIP_TENSORS}
    for name, recorded in info.restore_metadata[0].items():
        if filled is None:
            parameter = to_meta_tensor(recorded)
        else:
            data = filled.get((module, name))
            if data is None:
                data = torch.zeros_like(recorded.data, device=info.restore_device)
            parameter = torch.Tensor._make_subclass(type(recorded), data)
            parameter.__dict__ = dict(vars(recorded))
        created[name] = restore_layer_refs(parameter, module)
        compat.load_directly(parameter)
    module._parameters = created
    try:
        yield
    finally:
        module._parameters = live


@contextlib.contextmanager
def _refilled(module: Any, filled: Filled) -> Iterator[None]:
    """Processes the module as a cold start would, and copies the results to the live parameters and buffers."""
    parameters, buffers = module._parameters, module._buffers
    for name in get_layerwise_info(module).restore_metadata[0]:
        vars(module).pop(name, None)  # processing may have left a plain attribute in a parameter's place
    module._buffers = dict(buffers)
    try:
        with _as_created(module, filled):
            yield
            _drop_cpu_kernel(module)
            compat.allow_processing(module)
            module.quant_method.process_weights_after_loading(module)
            for name, old in (*parameters.items(), *buffers.items()):
                if old is not None and (new := getattr(module, name)) is not old:
                    old.data.copy_(new.data)
                    vars(module).pop(name, None)
    finally:
        module._buffers = buffers


def _drop_cpu_kernel(module: nn.Module) -> None:
    """Makes the CPU backend build its experts' kernel again.

    The CPU backend packs its experts only when it builds its kernel, so a plain reload leaves them unpacked.
    """
    method = module.quant_method
    if isinstance(method, UnquantizedFusedMoEMethod) and method.unquantized_backend is UnquantizedMoeBackend.CPU:
        method.moe_kernel = None


@contextlib.contextmanager
def _layerwise(modules: list[nn.Module], model_config: Any) -> Iterator[None]:
    """Runs vLLM's own layerwise reload on `modules`, around the block that loads them."""
    for module in modules:
        _drop_cpu_kernel(module)
    selection = _Selection(modules)
    initialize_layerwise_reload(selection)
    try:
        yield
        finalize_layerwise_processing(selection, model_config)
    finally:
        for module in modules:
            # After a failure, a layer would stay on the meta device, where no later update could repair it.
            compat.abandon_reload(module)
