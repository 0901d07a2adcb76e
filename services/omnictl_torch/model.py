"""How tensors get into a module."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from omnictl.shim import LoraPair, Model
from omnictl.shim.checkpoints import PACKED, Spelling, module_aliases, module_tensors, module_ties, saved_catalog
from omnictl.shim.engine import Options
from omnictl.shim.errors import Error, Reason, listing
from omnictl.shim.model import Tensors
from omnictl_torch.adapters import Adapters, fused_layers
from omnictl_torch.memory import accelerators


class ModuleModel(Model):
    """Loads with the module's own `load_weights` if it has one, and otherwise copies by checkpoint name."""

    def __init__(self, module: torch.nn.Module) -> None:
        parameters = module.named_parameters()
        if odd := [name for name, tensor in parameters if tensor.is_meta or type(tensor.data) is not torch.Tensor]:
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"{listing(odd, 3)} are not plain tensors in memory; serve a module that is not sharded or offloaded",
            )
        self.module = module
        self.adapters = Adapters(module)
        self._loader = getattr(module, "load_weights", None)
        #: The copies that diffusers has fused, with their parts. No checkpoint has them, so `finish` makes them anew.
        self._fused: list[tuple[Any, list[Any]]] = []
        self._saved = {} if self._loader else _saved_tensors(module)
        self._unused: set[str] = set()
        self._devices = accelerators(module)
        self._processed: dict[str, Any] = {
            name: layer for name, layer in module.named_modules() if hasattr(layer, "process_weights_after_loading")
        }
        for name, layer in self._processed.items():
            if not hasattr(layer, "unprocessed_parameters"):
                raise Error(
                    Reason.INVALID_ARGUMENT,
                    f"{name or type(layer).__name__} has process_weights_after_loading, so it also needs "
                    "unprocessed_parameters(device), which gives its parameters as the loader expects them",
                )
        if not self._loader:
            _require_views(module)

    def catalog(self) -> Mapping[str, torch.Tensor] | None:
        if self._loader:
            return None
        with self.tracing():
            tensors = module_tensors(self.module)
        self._fused = [pair for layer in self.module.modules() for pair in fused_layers(layer)]
        copies = {id(tensor) for fused, _ in self._fused for tensor in fused.parameters()}
        catalog = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for name, tensor in tensors.items()
            if id(tensor) not in copies
        }
        # The checkpoint that the module came from has tensors that transformers skips, and some that it transposes.
        spelling = Spelling(dict.fromkeys(catalog, ()))
        unused = getattr(self.module, "_keys_to_ignore_on_load_unexpected", None) or ()
        for name, saved in self._saved.items():
            if name in catalog and _is_transposed(name, saved, catalog[name]):
                catalog[name] = catalog[name].mT.contiguous()
            elif spelling.name(name) not in catalog and any(re.search(pattern, name) for pattern in unused):
                catalog[name] = saved
                self._unused.add(name)
        return catalog

    def aliases(self) -> Mapping[str, str]:
        return module_aliases(self.module) | module_ties(self.module)

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        if self._loader:
            self._loader(iter(tensors))
            return
        targets = module_tensors(self.module)
        spelling = None
        for name, tensor in tensors:
            if name in self._unused:
                continue
            if name not in targets:
                spelling = spelling or Spelling(dict.fromkeys(targets, ()))
                name = spelling.name(name)
            targets[name].copy_(tensor.mT if _is_transposed(name, tensor, targets[name]) else tensor)

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        return _unprocessed(list(self._processed.values()), torch.device("meta"))

    def processed(self) -> Mapping[str, str]:
        return {
            f"{name}.{parameter}" if name else parameter: name
            for name, layer in self._processed.items()
            for parameter in layer.unprocessed_parameters(torch.device("meta"))
        }

    @torch.no_grad()
    def reload(self, tensors: Tensors, layers: Collection[str], options: Options) -> None:
        filled = [layer for name, layer in self._processed.items() if name in layers]
        with _unprocessed(filled, None):
            self.load(tensors)
            for layer in filled:
                layer.process_weights_after_loading()
            results = [dict(layer._parameters) for layer in filled]
        for layer, parameters in zip(filled, results, strict=True):
            for name, new in parameters.items():
                old = layer._parameters.get(name)
                if old is not None and new is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
                    old.copy_(new)  # Keeping its address keeps CUDA graphs and the traced plan valid.
                else:
                    layer._parameters[name] = new

    def finish(self, version: int, options: Options) -> None:
        for fused, parts in self._fused:
            for name, tensor in fused.named_parameters():
                tensor.data.copy_(torch.cat([getattr(part, name) for part in parts]))
        self.synchronize()

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        self.adapters.add(adapter_id, pairs)
        self.synchronize()

    def remove_adapter(self, adapter_id: int) -> None:
        self.synchronize()
        self.adapters.remove(adapter_id)

    def synchronize(self) -> None:
        """Waits for the devices. A step's kernels may still run after it has ended, and on another stream than ours."""
        for device in self._devices:
            torch.get_device_module(device).synchronize(device)


def _saved_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of the checkpoint that a transformers model was loaded from, if that is still on disk."""
    path = getattr(module, "name_or_path", "")
    with contextlib.suppress(Error):
        return saved_catalog(path) if path else {}
    return {}


def _is_transposed(name: str, tensor: torch.Tensor, held: torch.Tensor) -> bool:
    return bool(PACKED.fullmatch(name)) and tensor.ndim == 3 and tensor.shape != held.shape == tensor.mT.shape


def _require_views(module: torch.nn.Module) -> None:
    """Refuses a module with a tensor that `module_tensors` has to compute, as writing to that would change nothing."""
    live = {tensor.untyped_storage().data_ptr() for tensor in (*module.parameters(), *module.buffers())}
    tensors = module_tensors(module)
    if copies := [name for name, tensor in tensors.items() if tensor.untyped_storage().data_ptr() not in live]:
        raise Error(
            Reason.UNIMPLEMENTED,
            f"transformers rearranges {listing(copies, 3)} as it loads them; give the module a load_weights method",
        )


@contextlib.contextmanager
def _unprocessed(layers: list[Any], device: torch.device | None) -> Iterator[None]:
    """Gives each layer blank parameters for a while, on `device` or where the layer is."""
    live = [dict(layer._parameters) for layer in layers]
    try:
        for layer in layers:
            home = device or next(iter([*layer.parameters(), *layer.buffers()])).device
            blank = layer.unprocessed_parameters(home)
            # Any other parameter is a product of processing, such as a scale, and no checkpoint holds it.
            unset = {name: None for name, parameter in layer._parameters.items() if parameter is None}
            layer._parameters.clear()
            layer._parameters.update(unset | blank)
        yield
    finally:
        for layer, parameters in zip(layers, live, strict=True):
            layer._parameters.clear()
            layer._parameters.update(parameters)
