"""A PEFT model's base plus its adapter, one layer at a time.

PEFT's own `merge` does the sums, on a copy of each layer: merging in place and unmerging would round the trainer's
weights.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from omnictl.errors import Error, Reason, listing
from omnictl.sources.layout import ModuleLayout, Scan, is_sharded, layout_of, local_part, unwrapped
from omnictl.sources.lora_config import changes_base
from omnictl.sources.names import TORCH_WRAPPERS
from omnictl.sources.shards import gathered
from omnictl.sources.tree import is_a, is_adapter_layer, is_trained_copy, walk
from omnictl.sources.unsent import is_zero


def merged_tensors(peft_model: nn.Module, held: Container[str] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields what `merge_and_unload` would leave, by checkpoint name, one layer at a time. The model is not changed.

    The active adapters are merged. For a sharded model, every rank must iterate to the end.
    """
    layout, scan = layout_of(peft_model)
    if not layout.adapted:
        configs = layout.peft_configs(scan)
        has = "only a prompt or a prefix, which no weights can stand for" if configs else "no PEFT adapter"
        raise Error(Reason.INVALID_ARGUMENT, f"there is nothing to merge: the model has {has}")
    merger = _Merger(layout, scan, active_adapters(layout, scan))
    if others := [name for name in merged_adapters(layout, scan) if name not in merger.adapters]:
        raise Error(Reason.BAD_ADAPTER, f"{listing(others)} is merged into the base; call unmerge_adapter() first")
    merger.check_ties()
    return merger.tensors(held)


def check_base(layout: ModuleLayout, scan: Scan, merge: bool | None) -> None:
    """Raises unless the base is unchanged, and either was asked for or computes what the whole model does."""
    configs = layout.peft_configs(scan)
    if merged := merged_adapters(layout, scan):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"the adapter {listing(merged)} is merged into the model, so its base is not at hand; "
            "pass merge=True to send base plus adapter, or call unmerge_adapter() first",
        )
    for name, config in configs.items():
        if cause := changes_base(vars(config)):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"the adapter {name} has {cause}, which took part of the weights out of the base; "
                "pass merge=True to send base plus adapter",
            )
    if merge is not None:
        return
    if prompts := [name for name, config in configs.items() if config.is_prompt_learning]:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"the adapter {listing(prompts)} is a trained prompt or prefix, which no weights can stand for; "
            "pass merge=False to send the base without it",
        )
    merger = _Merger(layout, scan, active_adapters(layout, scan))
    for prefix in layout.adapted:
        if merger.changes(prefix):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"the model has a trained adapter (on {prefix[:-1]}, for one), which would be left out; "
                "pass merge=True for base plus adapter or merge=False for the base alone, or send it with add_lora",
            )


def active_adapters(layout: ModuleLayout, scan: Scan) -> list[str]:
    return list(dict.fromkeys(name for layer in _layers(layout, scan) for name in layer.active_adapters))


def merged_adapters(layout: ModuleLayout, scan: Scan) -> list[str]:
    return list(dict.fromkeys(name for layer in _layers(layout, scan) for name in layer.merged_adapters))


def _layers(layout: ModuleLayout, scan: Scan) -> list[Any]:
    return [scan.modules[index] for layers in layout.adapted.values() for index in layers]


class _Merger:
    """Merges one adapted module at a time, and keeps only the latest."""

    def __init__(self, layout: ModuleLayout, scan: Scan, adapters: list[str]) -> None:
        self.adapters = adapters
        self._layout = layout
        self._scan = scan
        self._prefix: str | None = None
        self._merged: dict[str, torch.Tensor] = {}

    def check_ties(self) -> None:
        """Refuses an adapter that makes two tied weights differ."""
        for name, kept in self._layout.tied.items():
            if self._owner(name) is None and self._owner(kept) is None:
                continue
            first, second = _whole(self._tensor(name)), _whole(self._tensor(kept))
            # A tied adapter's two products are transposes of one another, and may round differently.
            rounding = 2 * torch.finfo(first.dtype).eps * float(first.abs().max())
            if first.shape != second.shape or float((first - second).abs().max()) > rounding:
                raise Error(
                    Reason.BAD_ADAPTER,
                    f"the adapter makes {name} differ from {kept}, but they are tied, and an engine holds one tensor "
                    "for both; train with ensure_weight_tying=True, or untie the model (tie_word_embeddings=False)",
                )

    def changes(self, prefix: str) -> bool:
        """Whether the active adapters change what one adapted module computes."""
        layers: list[Any] = [self._scan.modules[index] for index in self._layout.adapted[prefix]]
        if all(layer.disable_adapters for layer in layers):
            return False
        variant = any(vars(layer).get("lora_variant") for layer in layers)
        if not variant and all(is_a(layer, "peft.tuners.lora.layer", "LoraLayer") for layer in layers):
            return any(_adds_something(self._scan, layer, adapter) for layer in layers for adapter in self.adapters)
        try:
            merged = self._merge(prefix)
        except Error:
            return True
        for name, tensor in merged.items():
            if name in self._layout.slots:
                base = _whole(self._scan.tensors[self._layout.slots[name]])
                # An untrained DoRA layer divides each row by its norm and multiplies it back.
                rounding = 4 * torch.finfo(base.dtype).eps if variant else 0
                if base.shape != tensor.shape or not torch.allclose(base, tensor.to(base), rtol=rounding, atol=0):
                    return True
        return False

    def tensors(self, held: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
        layout = self._layout
        inputs = {}
        for name in layout.slots:
            if name in layout.tied:
                continue
            if name in layout.renamed or name in layout.split:
                yield from layout.parts(name, self._tensor(name), held)
            else:
                inputs[name] = self._tensor(name)
        yield from layout.compute(self._scan, inputs)

    def _owner(self, name: str) -> str | None:
        """Returns the prefix of the outermost adapted module that holds this tensor."""
        prefixes = ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]
        return next((prefix for prefix in prefixes if prefix in self._layout.adapted), None)

    def _tensor(self, name: str) -> torch.Tensor:
        prefix = self._owner(name)
        if prefix is None:
            tensor = self._scan.tensors[self._layout.slots[name]]
            return _dequantized(tensor) if _is_quantized(tensor) else unwrapped(tensor.detach())
        if prefix != self._prefix:
            self._merged = {}  # frees the last module's tensors before the next are made
            self._merged = self._merge(prefix)
            self._prefix = prefix
        return self._merged[name]

    @torch.no_grad()
    def _merge(self, prefix: str) -> dict[str, torch.Tensor]:
        layer = _copy(self._scan, self._scan.modules[self._layout.adapted[prefix][0]])
        try:
            plain = _unload(layer, self.adapters)
        except (NotImplementedError, ValueError, TypeError) as error:
            raise Error(Reason.BAD_ADAPTER, f"PEFT cannot merge the adapter into {prefix[:-1]}: {error}") from error
        return {
            node.prefix + name: tensor.detach()
            for node in walk(plain, prefix)
            for name, tensor in (*node.module._parameters.items(), *node.module._buffers.items())
            if tensor is not None
        }


def _adds_something(scan: Scan, layer: Any, adapter: str) -> bool:
    """Whether a plain LoRA adapter changes a layer.

    The halves are tested, since a change too small to show in a merged weight still shows in the trainer's outputs.
    """
    if adapter in layer.lora_A:
        halves = [parameter_of(scan, half[adapter], "weight") for half in (layer.lora_B, layer.lora_A)]
        bias = parameter_of(scan, layer.lora_B[adapter], "bias")
    elif adapter in layer.lora_embedding_A:
        halves = [parameter_of(scan, half, adapter) for half in (layer.lora_embedding_A, layer.lora_embedding_B)]
        bias = None
    else:
        return False
    # The first half is the one that starts at zero. Zeros in a shard of the second say nothing of other ranks' shards.
    if is_sharded(halves[1]):
        del halves[1]
    if not any(is_zero(local_part(half)) for half in halves):
        return True
    return bias is not None and not is_zero(local_part(bias))


def parameter_of(scan: Scan, module: nn.Module, name: str) -> Any:
    """Returns a parameter of one of an adapter's own layers, which FSDP1 may have wrapped."""
    module = module._modules.get("_fsdp_wrapped_module") or module
    found = scan.parameters_of(module).get(name)
    return getattr(module, name) if found is None else found


def _unload(layer: Any, adapters: list[str]) -> nn.Module:
    """Merges the adapters into a copied layer, and returns the plain module that is left."""
    if is_trained_copy(layer) and "modules_to_save" in layer._modules:
        trained = [name for name in adapters if name in layer.modules_to_save]
        return _unload(layer.modules_to_save[trained[0]] if trained else layer.original_module, adapters)
    if is_adapter_layer(layer):
        if pending := [name for name in adapters if name not in layer.merged_adapters]:
            layer.merge(adapter_names=pending)
        # Adapters on several parameters of one module, such as packed experts, wrap one another.
        return _unload(layer.base_layer, adapters)
    for name, child in layer._modules.items():
        if child is not None:
            layer._modules[name] = _unload(child, adapters)
    return layer


def _copy(scan: Scan, module: nn.Module) -> nn.Module:
    """Copies a module without its wrappers. `deepcopy` would follow hooks into the trainer, and FSDP refuses it."""
    for wrapper in TORCH_WRAPPERS:
        if (inner := module._modules.get(wrapper)) is not None:
            return _copy(scan, inner)
    kind: type = type(module)
    if kind.__module__ == "peft.tuners.lora.bnb":  # its own merge would quantise the sum again, and lose the adapter
        kind = sys.modules["peft.tuners.lora.layer"].Linear
    twin: Any = object.__new__(kind)
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    twin._parameters = dict.fromkeys(scan.parameters_of(module))
    for name, parameter in scan.parameters_of(module).items():
        if parameter is not None:
            vars(twin).pop(name, None)  # FSDP1's view of its flat parameter
            twin._parameters[name] = nn.Parameter(_whole(parameter).clone(), requires_grad=False)
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _copy(scan, child)
    return twin


def _whole(tensor: Any) -> torch.Tensor:
    if _is_quantized(tensor):
        return _dequantized(tensor)
    return gathered(tensor).detach()


def _is_quantized(tensor: Any) -> bool:
    """Whether the tensor is part of QLoRA's base, as bitsandbytes holds it."""
    return type(tensor).__module__.startswith("bitsandbytes.") and (
        tensor.dtype == torch.int8 or getattr(tensor, "quant_state", None) is not None
    )


def _dequantized(weight: Any) -> torch.Tensor:
    if getattr(weight, "quant_state", None) is None:
        raise Error(Reason.UNIMPLEMENTED, "an 8-bit base cannot be merged; load it in 4 or 16 bits, or use add_lora")
    return sys.modules["bitsandbytes.functional"].dequantize_4bit(weight.data, weight.quant_state)
