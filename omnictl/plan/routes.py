"""How each checkpoint tensor gets into one model: by replayed copies, or through the engine's own reload."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from omnictl.errors import Error, Reason, listing
from omnictl.plan.check import TracedTensor, passing
from omnictl.plan.parameters import LiveParameters, Slot, Span, storage_of
from omnictl.plan.quantised import quantised_entries
from omnictl.plan.recorder import Copy, Fill, Trace
from omnictl.plan.trace import Tracing, trace
from omnictl.shim.model import Destination, Model
from omnictl.sources.formats import BLOCK_FP8, BlockScales, block_scales_of, format_of
from omnictl.tensors.boxes import Box, Shape
from omnictl.tensors.dtypes import CASTABLE, fits

_log = logging.getLogger("omnictl")
_NUMBERS = re.compile(r"\d+")
#: The only companion of a tensor whose trace failed, which the loader may combine with any other.
_UNKNOWN = ""


@dataclasses.dataclass(eq=False)
class Route:
    """How one checkpoint tensor gets into one model."""

    model_plan: ModelPlan
    #: What the loader calls the tensor, and the shape and dtype that it expects.
    name: str
    shape: Shape
    dtype: torch.dtype
    spans: frozenset[Span] = frozenset()
    copies: tuple[Copy, ...] = ()
    computed: bool = False
    layers: frozenset[str] = frozenset()
    #: The label of the tensor's group. Tensors of one group are sent together or not at all.
    group: str | None = None
    #: Whether the worker makes the copies itself. If not, the whole tensor goes to the engine's loader.
    replayed: bool = False
    #: The tensors that the loader joins this one to. Without them the loader writes nothing.
    companions: frozenset[str] = frozenset()

    @property
    def taken(self) -> bool:
        """Whether the loader does anything with the tensor on this rank."""
        return self.computed or bool(self.spans)

    @property
    def readable(self) -> bool:
        """Whether the model holds the values just as they were sent."""
        return self.replayed and not self.layers and not self.model_plan.model.hooks_whole_model

    @functools.cached_property
    def boxes(self) -> tuple[Box, ...]:
        return boxes_of([self], self.shape)


class _Need(NamedTuple):
    """The parameters that a needed tensor fills, and the label of its group."""

    slots: frozenset[Slot]
    group: str | None


class ModelPlan:
    """The routes into one model."""

    def __init__(
        self, model: Model, prefix: str, live: LiveParameters, learnt: Mapping[str, torch.Tensor] | None
    ) -> None:
        self.model = model
        self.prefix = prefix
        self.live = live
        self.aliases = dict(model.aliases())
        self.by_name: dict[str, Route] = {}
        self.fills: set[Fill] = set()
        #: Rises when a known route stops being replayed, or changes its group.
        self.changes = 0
        self.fillable = frozenset(model.fillable_layers())
        #: By layer, the parameters that are filled in scratch memory, as the loader sees them.
        self.blanks: dict[str, dict[Slot, torch.Tensor]] = {}
        #: The parameters that only the loader can write.
        self._involved: set[Slot] = set()
        #: For each group's label, the label of the group that it has been joined to.
        self._groups: dict[str, str] = {}
        self._grouped_needs: Mapping[str | None, list[str]] | None = None
        #: For each kind of route, whether the real loader agreed with its trace.
        self._verdicts: dict[object, bool] = {}
        catalog = model.catalog() or learnt
        self.catalogued = catalog is not None
        self._catalog = {name: meta for name, meta in (catalog or {}).items() if name not in self.aliases}
        tracing = self._trace_catalog()
        if quantised := quantised_entries(self._catalog, tracing):
            self._catalog |= quantised
            tracing = self._trace_catalog()
        for name in tracing.failures:  # the loader needs real values, so nothing is known of where they go
            tracing.traces[name] = Trace(tuple(self._catalog[name].shape), computed=True, companions={_UNKNOWN})
        self._unfillable = set(tracing.layers.values()) - self.fillable
        for slot, layer in tracing.layers.items():
            traced = tracing.parameters.at(slot)
            if layer in self.fillable and traced.is_meta and type(traced.data) is torch.Tensor:
                self.blanks.setdefault(layer, {})[slot] = traced.data
        self.blank_of = {slot: blank for blanks in self.blanks.values() for slot, blank in blanks.items()}
        routes = self._add(tracing, self._catalog)
        self._need_routes()
        if not self.catalogued:
            self._need_parameters(tracing)
        # Where a checkpoint leaves a gap in a parameter, only the engine knows what belongs there.
        self._involved |= {slot for slot, blank in self.blank_of.items() if self._required[slot] < blank.numel()}
        self._choose_ways(routes, tracing)
        spans = {route.name: route.copies[0].span for route in routes if len(route.copies) == 1}
        model.planned({name: Destination(span.slot.module, span.offset) for name, span in spans.items()})

    def look_up(self, tensors: Mapping[str, tuple[Shape, torch.dtype]]) -> dict[str, Route]:
        """The routes of those of `tensors` that this model knows. Raises for a wrong shape or dtype."""
        self._refuse_unquantised(tensors)
        derived = set(filter(self.model.derived, tensors))
        names = {name: self.aliases.get(name, name) for name in tensors}
        new = {
            names[name]: torch.empty(shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in tensors.items()
            if names[name] not in self._catalog and name not in derived and not self._suits(names[name], shape, dtype)
        }
        if new:
            self._trace_uncatalogued(new)
        found = {}
        for name, (shape, dtype) in tensors.items():
            route = self.by_name.get(names[name])
            if name in derived:
                found[name] = Route(self, name, shape, dtype)
            elif route is not None and (route.taken or not self.model.shares_checkpoint):
                self._check(name, shape, dtype, route)
                found[name] = route
        return found

    def missing(self, routes: Sequence[Route], group: str | None = None) -> set[str]:
        """What `routes` leave unwritten, of the model or of one group.

        A tensor also counts as sent if others fill its parameters, as single experts fill a packed tensor's.
        """
        absent = set(self.needs if group is None else self._needs_by_group().get(group, ()))
        if self.catalogued:
            absent -= {route.name for route in routes}
        if not absent:
            return absent
        sent = {route.name for route in routes}
        spans = [span for route in routes if route.companions <= sent for span in route.spans]
        if not self.catalogued:
            spans += [fill.span for fill in self.fills]
        full = {slot for slot, count in _counts(spans).items() if count >= self._required[slot]}
        return {name for name in absent if not (self.needs[name].slots and self.needs[name].slots <= full)}

    def adopt(self, routes: Iterable[Route]) -> Mapping[str, torch.Tensor]:
        """Makes `routes` the catalog, and returns it."""
        self.by_name = {route.name: route for route in routes}
        self.catalogued = True
        self._catalog = {
            name: torch.empty(route.shape, dtype=route.dtype, device="meta") for name, route in self.by_name.items()
        }
        self._need_routes()
        return self._catalog

    def group_of(self, label: str | None) -> str | None:
        """The label that stands for all the groups which `label` has been joined with."""
        while label is not None and self._groups.get(label, label) != label:
            label = self._groups[label]
        return label

    def block_scales(self, name: str) -> BlockScales | None:
        return block_scales_of(name, self._catalog)

    def _trace_catalog(self) -> Tracing:
        return trace(self.model, {name: meta for name, meta in self._catalog.items() if not self.model.derived(name)})

    def _refuse_unquantised(self, tensors: Mapping[str, tuple[Shape, torch.dtype]]) -> None:
        for name, (shape, dtype) in tensors.items():
            known = format_of(name, self._catalog) if dtype in CASTABLE else None
            if known is None or (known == BLOCK_FP8 and shape != self._catalog[name].shape):
                continue
            advice = "omnictl quantises only to fp8 in blocks of 128 by 128, so send the quantised tensors and scales"
            if known == BLOCK_FP8:
                advice = (
                    "omnictl's client quantises on the way, if all the engines of its connection are in that format"
                )
            raise Error(
                Reason.DTYPE_MISMATCH, f"{self.prefix}{name} is {dtype} and the engine has it in {known}; {advice}"
            )

    def _suits(self, name: str, shape: Shape, dtype: torch.dtype) -> bool:
        route = self.by_name.get(name)
        return route is not None and route.shape == shape and fits(dtype, route.dtype)

    def _trace_uncatalogued(self, tensors: Mapping[str, torch.Tensor]) -> None:
        tracing = trace(self.model, tensors)
        for name, failure in tracing.failures.items():
            if isinstance(failure, (AssertionError, RuntimeError, IndexError)):
                raise Error(
                    Reason.SHAPE_MISMATCH,
                    f"the engine's loader cannot take {self.prefix}{name} as {list(tensors[name].shape)} ({failure}); "
                    "check that it is the same model",
                )
        tracing.traces = {name: traced for name, traced in tracing.traces.items() if traced.computed or traced.spans}
        routes = self._add(tracing, tensors)
        self._choose_ways(routes, tracing)
        for route in routes:
            # A loader cuts what it needs from a tensor that is too large, so only the catalog can tell.
            if twin := self._by_spans.get(route.spans):
                route.shape = twin.shape

    def _check(self, name: str, shape: Shape, dtype: torch.dtype, route: Route) -> None:
        if shape != route.shape:
            advice = "check that it is the same model, and send a part of a tensor as an omnictl.Shard"
            if (len(shape) == 1 and len(route.shape) != 1) or 0 in shape:
                advice = "it is flat or empty, as ZeRO-3 and FSDP1 keep parameters; pass the model itself"
            raise Error(
                Reason.SHAPE_MISMATCH,
                f"{self.prefix}{name} is {list(shape)} and the engine's is {list(route.shape)}; {advice}",
            )
        if not fits(dtype, route.dtype):
            raise Error(
                Reason.DTYPE_MISMATCH,
                f"{self.prefix}{name} is {dtype} and the engine's is {route.dtype}; only float32, bfloat16 and "
                "float16 are converted, and a quantised checkpoint needs quantised tensors with their scales",
            )

    def _add(self, tracing: Tracing, metas: Mapping[str, torch.Tensor]) -> list[Route]:
        """Makes a route of each trace."""
        fills = {fill for fill in tracing.fills if fill.span.count}
        self._involved |= tracing.involved | self._overwritten(tracing)
        self._involved |= {fill.span.slot for fill in fills if fill.span.slot in self.blank_of}
        self.fills |= {fill for fill in fills if self._in_place(fill.span.slot, tracing)}
        routes = []
        for name, traced in tracing.traces.items():
            layers = frozenset(tracing.layers[span.slot] for span in traced.spans if span.slot in tracing.layers)
            if traced.companions == {_UNKNOWN}:
                layers = frozenset(tracing.layers.values())
            targets = {span.dtype for span in traced.spans}
            dtype = metas[name].dtype
            plain = len(targets) == 1 and (not (self.catalogued or layers) or {dtype, *targets} <= CASTABLE)
            companions = [f"with {other}" for other in {name, *traced.companions}] if traced.companions else []
            route = Route(
                self,
                name,
                traced.shape,
                dtype=next(iter(targets)) if plain else dtype,
                spans=frozenset(traced.spans),
                copies=() if traced.computed else tuple(dict.fromkeys(traced.copies)),
                computed=traced.computed,
                layers=layers,
                group=self._join(sorted([*layers, *companions])),
                companions=frozenset(traced.companions - {_UNKNOWN}),
            )
            self.by_name[name] = route
            routes.append(route)
        return routes

    def _choose_ways(self, new: Sequence[Route], tracing: Tracing) -> None:
        """Decides which routes are replayed.

        Those are the routes that are all copies, where the real loader has made just those for one of their kind.
        """
        reloaded_groups = set(map(self.group_of, self._unfillable))

        def barred(route: Route) -> bool:
            involved = any(span.slot in self._involved for span in route.spans)
            return involved or self.group_of(route.group) in reloaded_groups

        if tracing.involved or tracing.fills or any(traced.companions for traced in tracing.traces.values()):
            for route in self.by_name.values():
                if route.replayed and barred(route):
                    route.replayed, self.changes = False, self.changes + 1
        slots = {span.slot for route in new for span in route.spans}
        reachable = {slot for slot in slots if slot in self.blank_of or self._in_place(slot, tracing)}
        kinds: dict[object, list[Route]] = {}
        for route in new:
            if not route.computed and all(span.slot in reachable for span in route.spans) and not barred(route):
                kinds.setdefault(_kind(route), []).append(route)
        untried = {kind: routes[0] for kind, routes in kinds.items() if kind not in self._verdicts}
        samples = [TracedTensor(route.name, route.shape, route.dtype, route.copies) for route in untried.values()]
        passed = passing(self.model, self.live, samples)
        self._verdicts |= {kind: route.name in passed for kind, route in untried.items()}
        for kind, routes in kinds.items():
            for route in routes:
                route.replayed = self._verdicts[kind]
        if failed := [self.prefix + sample.name for sample in samples if sample.name not in passed]:
            _log.warning("the engine's loader does more than copy %s, so their like are not replayed", listing(failed))

    def _in_place(self, slot: Slot, tracing: Tracing) -> bool:
        """Whether the loader's target is the very memory that the engine computes with, and a copy may go there."""
        if slot in self._involved or slot not in self.live.index or tracing.layers.get(slot) in self._unfillable:
            return False
        traced = tracing.parameters.at(slot)
        live = self.live.at(slot)
        same = storage_of(traced) == storage_of(live) and traced.storage_offset() == live.storage_offset()
        return same and not live.is_meta and type(live.data) is torch.Tensor

    @staticmethod
    def _overwritten(tracing: Tracing) -> set[Slot]:
        """Parameters in which a fill meets a copy, so that their order matters."""
        filled = {fill.span for fill in tracing.fills if fill.span.count}
        written = _counts(filled) + _counts(span for traced in tracing.traces.values() for span in traced.spans)
        return {span.slot for span in filled if written[span.slot] > tracing.parameters.at(span.slot).numel()}

    def _join(self, labels: list[str]) -> str | None:
        """Joins the groups with these labels into one, and returns its label."""
        roots = list(dict.fromkeys(self.group_of(label) or label for label in labels))
        if len(roots) > 1:
            self._groups.update(dict.fromkeys(roots, roots[0]))
            self.changes += 1
            self._grouped_needs = None
        return roots[0] if roots else None

    def _needs_by_group(self) -> Mapping[str | None, list[str]]:
        if self._grouped_needs is None:
            grouped: dict[str | None, list[str]] = {}
            for name, need in self.needs.items():
                grouped.setdefault(self.group_of(need.group), []).append(name)
            self._grouped_needs = grouped
        return self._grouped_needs

    def _need_routes(self) -> None:
        """Sets `needs` to the tensors that the loader takes."""
        self._by_spans = {route.spans: route for route in self.by_name.values() if route.spans}
        self.needs = {
            name: _Need(frozenset(span.slot for span in route.spans), route.group)
            for name, route in self.by_name.items()
            if route.taken
        }
        self._required = _counts(span for route in self.by_name.values() for span in route.spans)
        self._grouped_needs = None

    def _need_parameters(self, tracing: Tracing) -> None:
        """Adds the model's parameters to `needs` under their own names, for a model without a catalog."""
        seen, held = set(), tracing.parameters
        for name, slot, tensor in zip(held.names, held.slots, held.tensors, strict=True):
            if isinstance(tensor, torch.nn.Parameter) and tensor.numel() and id(tensor) not in seen:
                seen.add(id(tensor))
                self.needs[name] = _Need(frozenset([slot]), tracing.layers.get(slot))
                self._required[slot] = tensor.numel()


def boxes_of(routes: Sequence[Route], shape: Shape) -> tuple[Box, ...]:
    """Boxes that cover what the routes read, without overlap, so that their digests add up."""
    boxes = sorted({copy.box for route in routes for copy in route.copies})
    read = sum(box.size for box in boxes)
    size = math.prod(shape)
    overlapping = read > size
    if not overlapping and len(boxes) <= 16:
        overlapping = any(first.overlap(second) for first, second in itertools.combinations(boxes, 2))
    if size and (overlapping or any(route.computed for route in routes)):
        return (Box.whole(shape),)
    return tuple(boxes)


def _kind(route: Route) -> object:
    """A key that is equal for tensors that differ only in the number of their layer or expert, and are cut alike."""
    copies = [(type(span.slot.module), span.slot.key, span.dtype, box, strides) for box, span, strides in route.copies]
    return _NUMBERS.sub("", route.name), route.shape, route.dtype, *copies


def _counts(spans: Iterable[Span]) -> collections.Counter[Slot]:
    """How many elements of each parameter the spans cover."""
    counts: collections.Counter[Slot] = collections.Counter()
    for span in set(spans):
        counts[span.slot] += span.count
    return counts
