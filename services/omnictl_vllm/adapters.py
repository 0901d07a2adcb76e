"""Adapters that live in a worker's memory, served through vLLM's own LoRA manager."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from omnictl.shim import LoraPair
from omnictl.shim.adapters import refuse, refuse_high_ranks, refuse_misshapen, refuse_unbound
from omnictl.shim.errors import Error, Reason, as_error
from omnictl.shim.packed import PackedAdapter, Replay
from omnictl.shim.recent import Recent
from omnictl_vllm import compat
from omnictl_vllm.admission import ID_BASE, is_resolved, lora_request
from omnictl_vllm.compat import LoRALayerWeights, LoRAModel, VocabParallelEmbeddingWithLoRA, is_pp_missing_parameter
from omnictl_vllm.experts import EXPERT, stacked

_log = logging.getLogger("omnictl")
UNBOUND_ADVICE = "merge the adapter, leave them out, or list them in --lora-target-modules"
_REMEMBERED_NAMES = 1 << 16
_REMEMBERED_FORMS = 4

Pairs = Mapping[str, LoraPair]


class _LazyAdapter(LoRAModel):
    """An adapter whose slot is filled already. vLLM needs its tensors only if it evicts it, and then wants it back."""

    def __init__(self, lora_id: int, rank: int, build: Callable[[], dict[str, Any]]) -> None:
        super().__init__(lora_id, rank, {})
        self._build = build
        del self.loras

    @functools.cached_property
    def loras(self) -> dict[str, Any]:
        return self._build()


class _AdapterForm:
    """What adapters with the same modules and shapes have in common."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        #: How vLLM fills each slot. None where it does more than copy, as it does for experts.
        self.replays: dict[int, Replay | None] = {}


class Adapters:
    """Adds and removes adapters on one rank."""

    def __init__(self, worker_manager: Any, *, eager: bool) -> None:
        self._worker_manager = worker_manager
        self._manager = compat.adapter_manager(worker_manager)
        self._config = worker_manager.lora_config
        modules, packed = self._manager.modules, self._manager.packed_modules
        #: The LoRA layer of each module that an adapter can name.
        self._layers = {name: layer for name, layer in modules.items() if not name.endswith(".experts")}
        self._layers.update({part: modules[name] for name, parts in packed.items() for part in parts})
        uncalled = compat.connect_routers(self._manager, before_capture=eager)
        #: The routers whose LoRA layer vLLM would never call.
        self._uncalled_routers = [name for name, layer in self._layers.items() if layer in uncalled]
        #: How many experts there are in each layer that takes their pairs stacked.
        self._stacked = {
            name: layer.global_num_experts
            for name, layer in modules.items()
            if name.endswith(".experts") and name not in packed
        }
        mapper = getattr(self._manager.model, "hf_to_vllm_mapper", None)
        self._mapper = None if mapper is None else mapper.get_rename_mapper()
        # The renaming is cached, because an adapter with the same names comes at every training step.
        self._vllm_name = functools.lru_cache(_REMEMBERED_NAMES)(self._rename)
        #: What gives each adapter's pairs, by vLLM's id. vLLM may evict its own copy at any time, and ask again.
        self._held: dict[int, Callable[[], Pairs]] = {}
        #: The forms of recent adapters, by their `unpack`, with the most recent last.
        self._forms: Recent[object, _AdapterForm] = Recent(_REMEMBERED_FORMS)
        #: The adapter that `_load_packed` is handing to vLLM right now.
        self._registering: _LazyAdapter | None = None
        #: The recorded writes of `_reset_slots`.
        self._reset: Replay | None = None
        self._restorers = compat.logit_table_restorers(self._manager)
        compat.intercept_adapter_loads(worker_manager, self._load)

    def add(self, adapter_id: int, pairs: Mapping[str, LoraPair], catalog: Mapping[str, torch.Tensor]) -> None:
        bound = self._bind(pairs, catalog)
        self._add(adapter_id, lambda: bound, self._worker_manager.add_adapter)

    def add_packed(self, adapter_id: int, adapter: PackedAdapter, catalog: Mapping[str, torch.Tensor]) -> None:
        """Fills a slot from the device's memory. After the first adapter of a form, that is one kernel."""
        memory, on_host, unpack = adapter
        if memory.device.type != torch.device(self._manager.device).type or self._manager.is_pooling_model:
            return self.add(adapter_id, unpack(on_host()), catalog)
        form = self._forms.get(unpack)
        if form is None:
            form = _AdapterForm(lora_model(1, self._bind(unpack(memory), catalog)).rank)
        self._forms[unpack] = form
        load = functools.partial(self._load_packed, form, memory, lambda: self._bind(unpack(memory), catalog))
        self._add(adapter_id, lambda: self._bind(unpack(on_host()), catalog), load)

    def _load_packed(
        self, form: _AdapterForm, memory: torch.Tensor, on_device: Callable[[], Pairs], request: Any
    ) -> None:
        """Has vLLM assign a slot, and fills it: by replay if this form was there before, or else through vLLM."""
        manager, lora_id = self._manager, request.lora_int_id
        on_host = self._held[lora_id]
        adapter = self._registering = _LazyAdapter(lora_id, form.rank, lambda: self._merged(on_host()))
        try:
            with compat.bookkeeping_only(manager):
                self._worker_manager.add_adapter(request)
        finally:
            self._registering = None
        slot = manager.lora_index_to_id.index(lora_id)
        if replay := form.replays.get(slot):
            return replay.run(memory)
        manager.deactivate_adapter(lora_id)  # its slot is then the first free one again
        adapter.loras = self._merged(on_device())
        if slot in form.replays:
            manager.activate_adapter(lora_id)
        else:
            form.replays[slot] = Replay.record(memory, lambda: manager.activate_adapter(lora_id))
        del adapter.loras
        torch.get_device_module(memory.device).synchronize(memory.device)

    def _merged(self, pairs: Pairs) -> dict[str, Any]:
        adapter = lora_model(1, pairs)
        compat.merge_fused_modules(self._manager, adapter)
        return adapter.loras

    def _add(self, adapter_id: int, pairs: Callable[[], Pairs], load: Callable[[Any], object]) -> None:
        self.remove(adapter_id)
        request = lora_request("", adapter_id)
        self._held[request.lora_int_id] = pairs
        try:
            load(request)  # now, and not at the first request: a failure inside a step would kill the engine
        except Exception as error:
            self.remove(adapter_id)
            cause = as_error(error, Reason.BAD_ADAPTER)
            raise Error(cause.reason, f"vLLM cannot load the adapter: {cause}") from error

    def remove(self, adapter_id: int) -> None:
        if self._held.pop(ID_BASE + adapter_id, None) is not None:
            self._worker_manager.remove_adapter(ID_BASE + adapter_id)

    @torch.no_grad()
    def refill(self) -> None:
        """Empties the device's adapter slots after a sleep, so that vLLM fills them again when they are needed.

        A level-2 sleep discards the device's slots, while vLLM still takes them for full. That holds for its own too.
        """
        for lora_id in filter(None, list(self._manager.lora_index_to_id)):
            self._manager.deactivate_adapter(lora_id)
        nothing = torch.empty(1, device="cpu")
        if self._reset and not self._manager.is_pooling_model:
            self._reset.run(nothing)
        else:
            self._reset = Replay.record(nothing, self._reset_slots)
        for restore in self._restorers:
            restore()
        compat.forget_adapter_mapping(self._manager)

    def _reset_slots(self) -> None:
        for layer in self._manager.modules.values():
            for slot in range(self._manager.lora_slots):
                layer.reset_lora(slot)

    def _load(self, request: Any) -> LoRAModel | None:
        """Answers vLLM when it wants an adapter's tensors. None leaves the adapter to vLLM's own loader."""
        lora_id = request.lora_int_id
        if not is_resolved(request):
            return None
        if self._registering is not None:
            return self._registering
        if lora_id not in self._held:
            # A stop string or an abort ends a request in the front end, and the scheduler may step it once more.
            _log.debug("a finished request asked for the removed adapter %s", request.lora_name)
            return lora_model(lora_id, {})
        return lora_model(lora_id, self._held[lora_id]())

    def _bind(self, pairs: Mapping[str, LoraPair], catalog: Mapping[str, torch.Tensor]) -> dict[str, LoraPair]:
        """This rank's pairs, checked and named as vLLM wants them.

        vLLM itself would skip a pair that binds to nothing, and pad one of a wrong shape.
        """
        manager, dtype = self._manager, self._config.lora_dtype
        bound, unbound, shapes = {}, [], {}
        experts: dict[str, dict[str, LoraPair]] = defaultdict(dict)
        for key, (a, b) in pairs.items():
            name, weight = self._vllm_name(key), catalog.get(f"{key}.weight")
            layer = self._layers.get(name)
            if layer is None:
                expert = EXPERT.fullmatch(key)
                if expert and self._vllm_name(expert[1]) in self._stacked:
                    experts[expert[1]][key] = LoraPair(a.to(dtype), b.to(dtype))
                elif (weight is None and not expert) or not is_pp_missing_parameter(name, manager.model):
                    unbound.append(key)
            else:
                shapes[key] = _nearest_shape(pairs[key].shape, weight, layer)
                if isinstance(layer, VocabParallelEmbeddingWithLoRA):
                    # An embedding's weight is a linear layer's, transposed.
                    a, b = b.T, a.T
                bound[name] = LoraPair(a.to(dtype), b.to(dtype))
        refuse_unbound(unbound, UNBOUND_ADVICE)
        refuse_misshapen(pairs, shapes)
        refuse(
            [name for name in self._uncalled_routers if name in bound],
            "vLLM would pass over the adapter on these routers; train without them, or add omnictl to VLLM_PLUGINS",
        )
        refuse_high_ranks(pairs, self._config.max_lora_rank, "--max-lora-rank")
        for name, parts in manager.packed_modules.items():
            if name.endswith(".experts") and not bound.keys().isdisjoint(parts):
                absent = [part for part in parts if part not in bound]
                refuse(absent, "vLLM adapts all of a layer's experts or none, and the adapter lacks these")
        for key, own in experts.items():
            name = self._vllm_name(key)
            bound[f"{name}.base_layer"], bound[name] = stacked(key, self._stacked[name], own, catalog)
        return bound

    def _rename(self, key: str) -> str:
        name = key if self._mapper is None else self._mapper.map_name(f"{key}.weight").removesuffix(".weight")
        # A pooling model's checkpoint is often the bare decoder's.
        return f"model.{name}" if self._manager.is_pooling_model and f"model.{name}" in self._layers else name


def lora_model(lora_id: int, pairs: Mapping[str, LoraPair]) -> LoRAModel:
    """vLLM's object for an adapter with these pairs."""
    # vLLM cannot register an empty adapter, which a pipeline rank's share may also be.
    pairs = pairs or {"nothing": LoraPair(torch.zeros(1, 1), torch.zeros(1, 1))}
    # With a scale of 1, nothing scales the held tensors in place.
    layers = {name: LoRALayerWeights(name, a.shape[0], a.shape[0], a, b, scaling=1) for name, (a, b) in pairs.items()}
    return LoRAModel(lora_id, max(layer.rank for layer in layers.values()), layers)


def _nearest_shape(shape: tuple[int, int], weight: torch.Tensor | None, layer: Any) -> tuple[int, ...]:
    """The shape of a module's weight. Where that cannot be told for sure, it is `shape` if that is possible."""
    if weight is not None and weight.is_floating_point():
        return tuple(weight.shape)
    # A quantised checkpoint packs its weights, so only the layer knows their size.
    if not hasattr(layer, "input_size"):
        return shape
    heads = getattr(layer, "total_num_kv_heads", 0) * getattr(layer, "head_size", 0)
    rows = (layer.base_layer.output_size, heads, *getattr(layer.base_layer, "output_sizes", ()))
    return shape[0] if shape[0] in rows else rows[0], layer.base_layer.input_size
