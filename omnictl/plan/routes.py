"""How each checkpoint tensor gets into one model: by replayed copies, or through the engine's own reload."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from omnictl.errors import Error, Reason
from omnictl.plan.holdings import LiveHoldings, Slot, storage_of
from omnictl.plan.recorder import Copy, Fill, Landing, Trace
from omnictl.plan.trace import Tracing, trace
from omnictl.shim.model import Model
from omnictl.tensors.boxes import Shape
from omnictl.tensors.dtypes import CASTABLE, fits


@dataclasses.dataclass(eq=False)
class Route:
    owner: Routes
    #: What the loader calls it, and the shape and dtype that it expects.
    name: str
    shape: Shape
    dtype: torch.dtype
    landings: frozenset[Landing] = frozenset()
    copies: tuple[Copy, ...] = ()
    computed: bool = False
    layers: frozenset[str] = frozenset()
    #: Tensors of one group reach the loader together or not at all.
    group: str | None = None
    replayable: bool = False
    #: Whether a real load has been seen to give what the copies would.
    checked: bool = False

    @property
    def taken(self) -> bool:
        return self.computed or bool(self.landings)

    @property
    def replayed(self) -> bool:
        return self.replayable and self.checked


class _Need(NamedTuple):
    slots: frozenset[Slot]
    group: str | None


class Routes:
    def __init__(
        self, model: Model, prefix: str, live: LiveHoldings, learnt: Mapping[str, torch.Tensor] | None
    ) -> None:
        self.model, self.prefix, self.live = model, prefix, live
        self.aliases = dict(model.aliases())
        self.by_name: dict[str, Route] = {}
        self.fills: set[Fill] = set()
        self._involved: set[Slot] = set()
        self._groups: dict[str, str] = {}
        catalog = model.catalog() or learnt
        self.catalogued = catalog is not None
        self._catalog = {it: meta for it, meta in (catalog or {}).items() if it not in self.aliases}
        tracing = trace(model, {name: meta for name, meta in self._catalog.items() if not model.derived(name)})
        for name in tracing.failures:  # the loader needs real values, so nothing is known of where they go
            tracing.traces[name] = Trace(tuple(self._catalog[name].shape), computed=True, companions={""})
        self._add(tracing, self._catalog)
        self._need_routes()
        if not self.catalogued:
            self._need_parameters(tracing)

    def look_up(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Route]:
        """The routes of those of `tensors` that this model knows. Raises for a wrong shape or dtype."""
        names = {name: self.aliases.get(name, name) for name in tensors}
        new = {
            names[name]: meta
            for name, meta in tensors.items()
            if names[name] not in self._catalog and not self.model.derived(name) and not self._suits(names[name], meta)
        }
        if new:
            self._trace_uncatalogued(new)
        found = {}
        for name, meta in tensors.items():
            route = self.by_name.get(names[name])
            if self.model.derived(name):
                found[name] = Route(self, name, tuple(meta.shape), meta.dtype)
            elif route is not None and (route.taken or not self.model.shares_checkpoint):
                self._check(name, meta, route)
                found[name] = route
        return found

    def missing(self, routes: Iterable[Route]) -> set[str]:
        """What `routes` leave unwritten. A tensor also counts as sent if others fill its parameters."""
        routes = set(routes)
        landings = [landing for route in routes for landing in route.landings]
        if self.catalogued:
            absent = self.needs.keys() - {route.name for route in routes}
        else:
            absent, landings = set(self.needs), landings + [fill.landing for fill in self.fills]
        full = {slot for slot, count in _counts(landings).items() if count >= self._required[slot]}
        return {name for name in absent if not (self.needs[name].slots and self.needs[name].slots <= full)}

    def adopt(self, routes: Iterable[Route]) -> Mapping[str, torch.Tensor]:
        """Makes `routes` the catalog, and returns it."""
        self.by_name, self.catalogued = {route.name: route for route in routes}, True
        self._catalog = {it.name: torch.empty(it.shape, dtype=it.dtype, device="meta") for it in self.by_name.values()}
        self._need_routes()
        return self._catalog

    def group_of(self, label: str | None) -> str | None:
        while label is not None and self._groups.get(label, label) != label:
            label = self._groups[label]
        return label

    def _suits(self, name: str, meta: torch.Tensor) -> bool:
        route = self.by_name.get(name)
        return route is not None and route.shape == meta.shape and fits(meta.dtype, route.dtype)

    def _trace_uncatalogued(self, tensors: Mapping[str, torch.Tensor]) -> None:
        tracing = trace(self.model, tensors)
        for name, failure in tracing.failures.items():
            if isinstance(failure, (AssertionError, RuntimeError, IndexError)):
                raise Error(
                    Reason.SHAPE_MISMATCH,
                    f"the engine's loader cannot take {self.prefix}{name} as {list(tensors[name].shape)} ({failure}); "
                    "check that it is the same model",
                )
        tracing.traces = {name: it for name, it in tracing.traces.items() if it.computed or it.landings}
        self._add(tracing, tensors)
        for name in tracing.traces:
            # A loader cuts what it needs from a tensor that is too large, so only the catalog can tell.
            if twin := self._by_landings.get(self.by_name[name].landings):
                self.by_name[name].shape = twin.shape

    def _check(self, name: str, meta: torch.Tensor, route: Route) -> None:
        if meta.shape != route.shape:
            raise Error(
                Reason.SHAPE_MISMATCH,
                f"{self.prefix}{name} is {list(meta.shape)} and the engine's is {list(route.shape)}; "
                "check that it is the same model, and send whole tensors, not shards",
            )
        if not fits(meta.dtype, route.dtype):
            raise Error(
                Reason.DTYPE_MISMATCH,
                f"{self.prefix}{name} is {meta.dtype} and the engine's is {route.dtype}; only float32, bfloat16 and "
                "float16 are converted, and a quantised checkpoint needs quantised tensors with their scales",
            )

    def _add(self, tracing: Tracing, metas: Mapping[str, torch.Tensor]) -> None:
        self._involved |= tracing.involved | self._overwritten(tracing)
        self.fills |= {
            fill for fill in tracing.fills if fill.landing.count and self._direct(fill.landing.slot, tracing)
        }
        for name, it in tracing.traces.items():
            slots = {landing.slot for landing in it.landings}
            layers = frozenset(tracing.layers[slot] for slot in slots if slot in tracing.layers)
            if it.companions == {""}:
                layers = frozenset(tracing.layers.values())
            targets, dtype = {landing.dtype for landing in it.landings}, metas[name].dtype
            plain = len(targets) == 1 and (not (self.catalogued or layers) or {dtype, *targets} <= CASTABLE)
            self.by_name[name] = Route(
                self,
                name,
                it.shape,
                next(iter(targets)) if plain else dtype,
                frozenset(it.landings),
                () if it.computed else tuple(dict.fromkeys(it.copies)),
                it.computed,
                layers,
                self._join([*layers, *(f"with {other}" for other in it.companions and {name, *it.companions})]),
                not it.computed and all(self._direct(slot, tracing) for slot in slots),
            )
        for route in self.by_name.values():
            if any(landing.slot in self._involved for landing in route.landings):
                route.replayable = False

    def _direct(self, slot: Slot, tracing: Tracing) -> bool:
        """Whether the loader's target is the very memory that the engine computes with."""
        if slot in tracing.layers or slot in self._involved or slot not in self.live.index:
            return False
        traced, live = (
            tracing.holdings.tensors[tracing.holdings.index[slot]],
            self.live.tensors[self.live.index[slot]],
        )
        same = storage_of(traced) == storage_of(live) and traced.storage_offset() == live.storage_offset()
        return same and not live.is_meta and type(live.data) is torch.Tensor

    @staticmethod
    def _overwritten(tracing: Tracing) -> set[Slot]:
        """Parameters in which a fill meets a copy, so that their order matters."""
        filled = {fill.landing for fill in tracing.fills if fill.landing.count}
        written = _counts(filled) + _counts(it for traced in tracing.traces.values() for it in traced.landings)
        held = tracing.holdings
        return {it.slot for it in filled if written[it.slot] > held.tensors[held.index[it.slot]].numel()}

    def _join(self, labels: list[str]) -> str | None:
        roots = [self.group_of(label) or label for label in labels]
        self._groups.update(dict.fromkeys(roots, roots[0]) if roots else {})
        return roots[0] if roots else None

    def _need_routes(self) -> None:
        self._by_landings = {route.landings: route for route in self.by_name.values() if route.landings}
        self.needs = {
            name: _Need(frozenset(landing.slot for landing in route.landings), route.group)
            for name, route in self.by_name.items()
            if route.taken
        }
        self._required = _counts(landing for route in self.by_name.values() for landing in route.landings)

    def _need_parameters(self, tracing: Tracing) -> None:
        """Without a catalog the engine's needs go by the names of its parameters."""
        seen, held = set(), tracing.holdings
        for name, slot, tensor in zip(held.names, held.slots, held.tensors, strict=True):
            if isinstance(tensor, torch.nn.Parameter) and tensor.numel() and id(tensor) not in seen:
                seen.add(id(tensor))
                self.needs[name] = _Need(frozenset([slot]), tracing.layers.get(slot))
                self._required[slot] = tensor.numel()


def _counts(landings: Iterable[Landing]) -> collections.Counter[Slot]:
    counts: collections.Counter[Slot] = collections.Counter()
    for landing in set(landings):
        counts[landing.slot] += landing.count
    return counts
