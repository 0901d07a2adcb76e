"""Adapters that live in a diffusion worker's memory, served through Omni's own LoRA manager."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from omnictl.shim import LoraPair
from omnictl.shim.adapters import Wrapper, refuse_misshapen, refuse_unbound, unwrapped
from omnictl.shim.errors import Error, Reason, as_error
from omnictl.shim.model import Destination
from omnictl_vllm.adapters import UNBOUND_ADVICE, lora_model
from omnictl_vllm.admission import ID_BASE, is_resolved, lora_request
from omnictl_vllm.compat import LoRAModel, PEFTHelper, plain_expert_names
from omnictl_vllm.omni import compat


class Adapters:
    """Adds and removes adapters on one diffusion worker."""

    def __init__(self, pipeline: nn.Module, manager: Any) -> None:
        self._pipeline = pipeline
        #: Why the pipeline takes no adapters. Empty if it does.
        self.no_lora = ""
        if manager is None or compat.has_fixed_adapter(pipeline):
            self.no_lora = "the pipeline was started with a fused or fixed adapter, and takes no others; use merge=True"
        self._manager = manager
        self._layers = {} if manager is None else compat.lora_layers(manager)
        #: Each adapter's pairs, by Omni's id and module names. Omni keeps one adapter by default, and evicts it for the
        #: next.
        self._held: dict[int, dict[str, LoraPair]] = {}
        if not self.no_lora:
            compat.intercept_adapters(manager, self._load, self._choose)

    def add(
        self,
        adapter_id: int,
        prefix: str,
        pairs: Mapping[str, LoraPair],
        catalog: Mapping[str, torch.Tensor] | None,
        destinations: Mapping[str, Destination],
    ) -> None:
        """Adds one component's modules to the adapter."""
        if self.no_lora:
            raise Error(Reason.UNIMPLEMENTED, self.no_lora)
        if catalog is not None:
            _check_shapes(pairs, catalog)
        request, dtype = lora_request("", adapter_id), self._manager.dtype
        with self.unwrapped():
            traced = self._traced_names(destinations)
            names = {key: traced.get(key) or self._likely_name(prefix + key) for key in pairs}
        bound = {names[key]: LoraPair(a.to(dtype), b.to(dtype)) for key, (a, b) in pairs.items()}
        self._held.setdefault(request.lora_int_id, {}).update(bound)
        self._manager.remove_adapter(request.lora_int_id)  # Omni would keep what it has under this id.
        try:
            # Now, and not at the first request: a failure inside a request kills Ray's actors.
            self._manager.set_active_adapter(request)
        except Exception as error:
            self.remove(adapter_id)
            cause = as_error(error, Reason.BAD_ADAPTER)
            # Omni lists the modules only in its message.
            if unbound := re.search(r"unbound modules=\[(.+?)\]", cause.message):
                keys = {name: key for key, name in names.items()}
                modules = unbound[1].replace("'", "").split(", ")
                refuse_unbound([keys.get(name, name) for name in modules], UNBOUND_ADVICE)
            raise Error(cause.reason, f"vLLM-Omni cannot load the adapter: {cause}") from error

    def remove(self, adapter_id: int) -> None:
        if self._held.pop(ID_BASE + adapter_id, None) is not None:
            self._manager.remove_adapter(ID_BASE + adapter_id)

    def evict(self) -> None:
        """Makes Omni load each adapter again when a request next names it."""
        for lora_id in self._held:
            self._manager.remove_adapter(lora_id)

    @contextlib.contextmanager
    def unwrapped(self) -> Iterator[None]:
        """Shows the pipeline without its LoRA layers, until the block ends.

        The first adapter wraps layers for good. Qwen-Image's loader then skips them in silence, and SD3's raises.
        """
        wrappers = []
        for name, layer in self._layers.items():
            parent, _, leaf = name.rpartition(".")
            wrappers.append(Wrapper(self._pipeline.get_submodule(parent), leaf, layer))
        with unwrapped(wrappers), plain_expert_names(self._layers.values()):
            yield

    def _traced_names(self, destinations: Mapping[str, Destination]) -> dict[str, str]:
        """Omni's name for each of the checkpoint's modules, by where the loader puts its weight."""
        parts: dict[nn.Module, list[str]] = {}
        for name, (layer, _) in sorted(destinations.items(), key=lambda item: item[1].offset):
            if name.endswith(".weight"):
                parts.setdefault(layer, []).append(name.removesuffix(".weight"))
        names = {}
        for name, layer in self._pipeline.named_modules():
            keys = parts.get(layer, [])
            if len(keys) == 1:
                names[keys[0]] = name
            elif keys:
                parent, _, leaf = name.rpartition(".")
                leaves = compat.parts_of_fused_layer(self._manager, leaf, [key.rpartition(".")[2] for key in keys])
                if len(leaves) == len(keys):
                    names |= {key: f"{parent}.{part}" for key, part in zip(keys, leaves, strict=True)}
        return names

    def _likely_name(self, name: str) -> str:
        """Guesses Omni's name for a module that was not traced.

        Where diffusers has a list, as in `to_out.0`, Omni may have just its first member.
        """
        with contextlib.suppress(AttributeError):
            if name.endswith(".0") and not isinstance(self._pipeline.get_submodule(name[:-2]), _LISTS):
                return name[:-2]
        return name

    def _choose(self, request: Any) -> Any:
        """The adapter that this stage uses for a request, or None for the base.

        An adapter that is not held here covers only other stages, or belongs to a request that was aborted.
        """
        return None if is_resolved(request) and request.lora_int_id not in self._held else request

    def _load(self, request: Any) -> tuple[LoRAModel, PEFTHelper] | None:
        if not is_resolved(request):
            return None
        pairs = self._held[request.lora_int_id]
        model = lora_model(request.lora_int_id, pairs)
        # Omni tries each target on each module as a regular expression, so whole names would take minutes.
        targets = sorted({re.escape(name.rpartition(".")[2]) for name in pairs})
        return model, PEFTHelper(r=model.rank, lora_alpha=model.rank, target_modules=targets)


_LISTS = nn.ModuleList | nn.Sequential


def _check_shapes(pairs: Mapping[str, LoraPair], catalog: Mapping[str, torch.Tensor]) -> None:
    """Refuses unknown modules and wrong shapes. Omni would pad a matrix that is too small."""
    weights = {key: catalog[f"{key}.weight"] for key in pairs if f"{key}.weight" in catalog}
    refuse_unbound([key for key in pairs if key not in weights], UNBOUND_ADVICE)
    refuse_misshapen(pairs, {key: tuple(weight.shape) for key, weight in weights.items() if weight.is_floating_point()})
