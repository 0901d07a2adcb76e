"""Adapters as forward hooks, so that the module keeps its names and each step picks its own."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from omnictl.shim import LoraPair
from omnictl.shim.adapters import refuse_misshapen, refuse_unbound
from omnictl.shim.checkpoints import FUSED, module_tensors
from omnictl_torch.blocks import Blocks

Adapter = Mapping[torch.nn.Module, LoraPair]


class Adapters:
    def __init__(self, module: torch.nn.Module) -> None:
        self.blocks = Blocks()
        self.by_id: dict[int, Adapter] = {}
        self._module = module
        self._hooks: dict[torch.nn.Module, torch.utils.hooks.RemovableHandle] = {}
        #: Hooks on the attention modules whose projections diffusers may fuse at any time.
        self._attention_hooks: dict[torch.nn.Module, torch.utils.hooks.RemovableHandle] = {}
        self._fused_hooks: weakref.WeakKeyDictionary[torch.nn.Module, torch.utils.hooks.RemovableHandle] = (
            weakref.WeakKeyDictionary()
        )
        self._fusing = threading.Lock()

    def add(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        layers = _find_layers(self._module, list(pairs))
        refuse_unbound(
            [name for name in pairs if name not in layers],
            "it adapts Linear, Conv1D and Embedding layers. Leave these out, or use update_weights(model, merge=True)",
        )
        refuse_misshapen(pairs, {name: _shape(layers[name]) or () for name in pairs})
        held = {layers[name]: _on_device(layers[name], pair) for name, pair in pairs.items()}
        self.by_id[adapter_id] = held
        new = [layer for layer in held if layer not in self._hooks]
        for layer in new:
            # The hook goes first, so that the user's own hooks see the adapted output, as they would under PEFT.
            self._hooks[layer] = layer.register_forward_hook(self._adapt, prepend=True, with_kwargs=True)
        if not new:
            return
        for parent in self._module.modules():
            if hasattr(parent, "fuse_projections") and parent not in self._attention_hooks:
                parts = (parent._modules.get(part) for parts in FUSED.values() for part in parts)
                if any(part in held for part in parts):
                    self._attention_hooks[parent] = parent.register_forward_pre_hook(self._follow_fusion)
        if any(_is_compiled(part) for part in self._module.modules()):
            torch.compiler.reset()  # Compiled code does not notice a new hook, and would ignore the adapter.

    def remove(self, adapter_id: int) -> None:
        self.by_id.pop(adapter_id, None)

    def close(self) -> None:
        for hook in (*self._hooks.values(), *self._attention_hooks.values(), *self._fused_hooks.values()):
            hook.remove()
        self._attention_hooks.clear()
        self._fused_hooks.clear()
        self._hooks.clear()
        self.by_id.clear()

    @torch.compiler.disable
    def _adapt(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        pair = (self.blocks.adapter() or {}).get(layer)
        if pair is None:
            return output
        inputs = args[0] if args else next(iter(kwargs.values()))
        if isinstance(layer, torch.nn.Embedding):
            # Some embeddings, such as Gemma's, scale what they look up.
            change = (pair.b[inputs] @ pair.a) * getattr(layer, "embed_scale", 1)
        else:
            change = _change(inputs, pair)
        return (output + change).to(output.dtype)

    @torch.compiler.disable
    def _follow_fusion(self, attention: torch.nn.Module, _: object) -> None:
        """Hooks the copies that `fuse_qkv_projections()` makes, which are called in place of the adapted layers."""
        with self._fusing:
            for fused, parts in fused_layers(attention):
                if fused not in self._fused_hooks:
                    self._fused_hooks[fused] = fused.register_forward_hook(
                        functools.partial(self._adapt_fused, parts), prepend=True
                    )

    @torch.compiler.disable
    def _adapt_fused(self, parts: list[Any], _: object, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        adapter = self.blocks.adapter() or {}
        if not any(part in adapter for part in parts):
            return output
        pieces = zip(parts, output.split([part.out_features for part in parts], -1), strict=True)
        adapted = [piece + _change(args[0], adapter[part]) if part in adapter else piece for part, piece in pieces]
        return torch.cat(adapted, -1).to(output.dtype)


def fused_layers(attention: torch.nn.Module) -> list[tuple[Any, list[Any]]]:
    """Each copy that diffusers has fused in this module, with the layers that it was made from."""
    children = attention._modules
    return [
        (children[name], [children[part] for part in parts])
        for name, parts in FUSED.items()
        if hasattr(attention, "fuse_projections") and all(children.get(key) is not None for key in (name, *parts))
    ]


def _change(inputs: torch.Tensor, pair: LoraPair) -> torch.Tensor:
    return functional.linear(functional.linear(inputs.to(pair.a.dtype), pair.a), pair.b)


def _is_compiled(module: torch.nn.Module) -> bool:
    # By torch.compile(module), by module.compile(), or by compiling its forward.
    return (
        hasattr(module, "_orig_mod")
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def _shape(layer: Any) -> tuple[int, int] | None:
    """The shape that `b @ a` must have for this layer. None if a hook cannot adapt it."""
    if isinstance(layer, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None  # MultiheadAttention reads this layer's weight and never calls it.
    if isinstance(layer, torch.nn.Linear):
        return layer.out_features, layer.in_features
    if isinstance(layer, torch.nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    if type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, from transformers.
        return layer.weight.shape[1], layer.weight.shape[0]
    return None


def _find_layers(module: torch.nn.Module, names: list[str]) -> dict[str, torch.nn.Module]:
    """The layers that an adapter can change, by their own names and by those of `names` that stand for one."""
    layers = {name: layer for name, layer in module.named_modules(remove_duplicate=False) if _shape(layer)}
    if all(name in layers for name in names):
        return layers

    # Wrappers, and transformers' renamings, give a layer another name than the checkpoint does. Its weight is the same.
    def place(name: str, weight: Any) -> tuple[object, ...]:
        return name.rpartition(".")[2], weight.data_ptr(), weight.shape

    by_weight = {place(name, layer.weight): layer for name, layer in layers.items()}
    weights = module_tensors(module)
    for name in names:
        weight = weights.get(f"{name}.weight")
        if name not in layers and weight is not None and place(name, weight) in by_weight:
            layers[name] = by_weight[place(name, weight)]
    return layers


def _on_device(layer: Any, pair: LoraPair) -> LoraPair:
    """The pair on the layer's device. It stays in fp32, in which PEFT computes it too."""
    return LoraPair(pair.a.to(layer.weight.device), pair.b.to(layer.weight.device))
