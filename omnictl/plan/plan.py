"""A rank's plan: the routes into all of its models, and its share of each manifest."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.plan.holdings import LiveHoldings, Slot
from omnictl.plan.routes import Route, Routes
from omnictl.shim.model import Model
from omnictl.tensors.boxes import Box, Shape
from omnictl.tensors.copy import INFINITE, Memory, Sums
from omnictl.tensors.dtypes import from_wire, to_wire
from omnictl.tensors.inspect import digestible, reader
from omnictl.v1.types_pb2 import DTYPE_UNSPECIFIED, TensorSpec


class Plan:
    """It holds for as long as `live.follow()` says so."""

    def __init__(self, models: Sequence[tuple[str, Model]], learnt: Mapping[Model, Mapping[str, torch.Tensor]]) -> None:
        self.live = LiveHoldings([model.module for _, model in models])
        self.models = [Routes(model, manifests.prefix(it), self.live, learnt.get(model)) for it, model in models]
        self.device = self.live.device()
        #: Rises when a route changes from one way to the other, which outdates compiled programs.
        self.generation = 0
        self._scratch: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._inference = any(tensor.is_inference() for tensor in self.live.tensors)

    def needed(self) -> list[str]:
        return [routes.prefix + name for routes in self.models for name in routes.needs]

    def infinite(self) -> list[str]:
        """The tensors that hold an infinity now. A model without a catalog gives the names of its parameters."""
        live, names = self.live, []
        slots = {slot for routes in self.models for need in routes.needs.values() for slot in need.slots}
        held = {slot: live.tensors[live.index[slot]] for slot in slots if slot in live.index}
        held = {slot: tensor for slot, tensor in held.items() if digestible(tensor)}
        found = set(itertools.compress(held, _have_infinity(list(held.values()))))
        for routes in self.models if found else ():
            for name, need in routes.needs.items():
                route = routes.by_name.get(name)
                if need.slots.isdisjoint(found):
                    continue
                if route and route.replayable:
                    parts = [live.view(copy.landing, copy.box.extent, copy.strides) for copy in route.copies]
                    if not _have_infinity(parts).any():
                        continue
                names.append(routes.prefix + name if routes.catalogued else _parameter(routes, *need.slots))
        return names

    def refuse_infinite(self, names: Sequence[str], allowed: Set[str]) -> None:
        """Raises unless each of `names` that this rank is known to take is one that `infinite` gave, on any rank."""
        refused = []
        for name, routes in itertools.product(names, self.models):
            own = name.removeprefix(routes.prefix)
            route = routes.by_name.get(routes.aliases.get(own, own)) if name.startswith(routes.prefix) else None
            if route and route.taken:
                parameters = {_parameter(routes, landing.slot) for landing in route.landings}
                if allowed.isdisjoint({routes.prefix + route.name, *parameters}):
                    refused.append(name)
        if refused:
            raise Error(
                Reason.NOT_FINITE,
                f"infinity in {listing(dict.fromkeys(refused))}, where the engine started with none; "
                "the training step may have diverged",
            )

    def skipped(self, component: str) -> list[str]:
        """The component's tensors that this rank's loader passes over."""
        prefix = manifests.prefix(component)
        routes = (route for it in self.models if not it.model.shares_checkpoint for route in it.by_name.values())
        names = (route.owner.prefix + route.name for route in routes if not route.taken)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def scratch(self, size: int) -> torch.Tensor:
        """Bytes on the model's device, shared by all who ask for as many, and freed with the last of them."""
        held = self._scratch.get(size)
        if held is None:
            with torch.inference_mode(False):
                held = self._scratch[size] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return held

    def writing(self) -> contextlib.AbstractContextManager[object]:
        return torch.inference_mode() if self._inference else torch.no_grad()

    @contextlib.contextmanager
    def replaying(self, allowed: bool) -> Iterator[None]:
        """Unless `allowed`, every tensor goes through the engine's loader meanwhile, and teaches the plan nothing."""
        barred = [] if allowed else [it for routes in self.models for it in routes.by_name.values() if it.replayable]
        self._set_replayable(barred, False)
        try:
            yield
        finally:
            self._set_replayable(barred, True)

    def _set_replayable(self, routes: Sequence[Route], replayable: bool) -> None:
        for route in routes:
            route.replayable = replayable
        self.generation += bool(routes)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)


class Share:
    """What this rank does with each tensor of a manifest."""

    def __init__(self, plan: Plan, component: str, tensors: Sequence[TensorSpec] = ()) -> None:
        self.plan, self.component = plan, component
        self.specs: list[TensorSpec] = []
        self.names: list[str] = []
        self.shapes: list[Shape] = []
        #: For each tensor: the routes that take it, the boxes that they read, and the dtype wanted (0 if unknown).
        self.routes: list[list[Route]] = []
        self.boxes: list[list[Box]] = []
        self.dtypes: list[int] = []
        #: Pairs of tensors that land in the same memory.
        self.ties: list[tuple[int, int]] = []
        self._first_to_land: dict[object, int] = {}
        self._message: pb.Share | None = None
        self._reads = np.zeros(0, np.int64)
        self.extend(tensors)

    def extend(self, tensors: Sequence[TensorSpec]) -> None:
        manifests.check(tensors)
        prefix = manifests.prefix(self.component)
        metas = {
            prefix + it.name: torch.empty(tuple(it.shape), dtype=from_wire(it.dtype, it.name), device="meta")
            for it in tensors
        }
        if twice := metas.keys() & self.names:
            raise manifests.duplicates(twice)
        found: dict[str, list[Route]] = {name: [] for name in metas}
        for routes in self.plan.models:
            cut = len(routes.prefix)
            own = {name[cut:]: meta for name, meta in metas.items() if name.startswith(routes.prefix)}
            if not cut and (named := tuple(it.prefix for it in self.plan.models if it.prefix)):
                own = {name: meta for name, meta in own.items() if not name.startswith(named)}
            for name, route in routes.look_up(own).items():
                found[routes.prefix + name].append(route)
        for spec, (name, known) in zip(tensors, found.items(), strict=True):
            self._append(spec, name, known)
        self._message = None

    def missing(self) -> list[str]:
        """Raises if the manifest has only a part of a layer that must be loaded whole."""
        prefix, missing = manifests.prefix(self.component), []
        for routes in self.plan.models:
            sent = [route for taking in self.routes for route in taking if route.owner is routes]
            begun = {routes.group_of(route.group) for route in sent} - {None}
            absent = routes.missing(sent)
            if rest := sorted(routes.prefix + it for it in absent if routes.group_of(routes.needs[it].group) in begun):
                raise Error(
                    Reason.MISSING_TENSOR,
                    f"the engine processes some layers as a whole after loading, so also send {listing(rest)}",
                )
            missing += [routes.prefix + name for name in absent if (routes.prefix + name).startswith(prefix)]
        return missing

    def message(self) -> pb.Share:
        if self._message is None:
            message = self.reading()
            message.missing.extend(self.missing())
            message.beside.extend(self._beside())
            self._message = message
        return self._message

    def reading(self) -> pb.Share:
        """The message without what the manifest lacks."""
        return pb.Share(
            elements=self.reads().astype("<u8").tobytes(),
            parts=np.array([part_id(boxes) for boxes in self.boxes], "<u8").tobytes(),
            dtypes=self.dtypes,  # type: ignore[arg-type]
        )

    def _beside(self) -> list[str]:
        prefixes = {routes.prefix for routes in self.plan.models}
        if self.component or "" not in prefixes:
            return []
        return [it for it in prefixes - {""} if not any(name.startswith(it) for name in self.names)]

    def patchable(self, *, checked: bool) -> list[bool]:
        """For each tensor, whether all that the rank reads of it can be read back from the model."""
        return [
            all(route.replayed if checked else route.replayable for route in routes)
            and {copy.box for route in routes for copy in route.copies} == set(boxes)
            and len({route.dtype for route in routes}) <= 1
            for routes, boxes in zip(self.routes, self.boxes, strict=True)
        ]

    def reads(self) -> np.ndarray:
        """How many elements of each tensor this rank reads."""
        if len(self._reads) != len(self.boxes):
            self._reads = np.array([sum(box.size for box in boxes) for boxes in self.boxes], np.int64)
        return self._reads

    def check_ties(self, digests: np.ndarray) -> None:
        for first, second in self.ties:
            if digests[first] != digests[second]:
                raise Error(
                    Reason.DUPLICATE_TENSOR,
                    f"{self.names[first]} and {self.names[second]} differ, but the engine keeps them in one tensor; "
                    "tie them in the trainer too, or start the engine with them untied",
                )

    def _append(self, spec: TensorSpec, name: str, known: list[Route]) -> None:
        index, taking = len(self.specs), [route for route in known if route.taken]
        self.specs.append(spec)
        self.names.append(name)
        self.shapes.append(tuple(spec.shape))
        self.routes.append(taking)
        self.boxes.append(boxes_of(taking, self.shapes[index]))
        wanted = {route.dtype for route in taking}
        self.dtypes.append(to_wire(wanted.pop()) if len(wanted) == 1 else spec.dtype if known else DTYPE_UNSPECIFIED)
        for route in taking:
            first = self._first_to_land.setdefault(frozenset(route.copies) or route, index)
            if first != index:
                self.ties.append((first, index))


def _have_infinity(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    memory, sums = Memory(tensors), Sums(len(tensors))
    reader(tensors, memory).run(memory, None, sums)
    return (sums.read()[1] & INFINITE).astype(bool)


def _parameter(routes: Routes, slot: Slot) -> str:
    """A name for a parameter that is the same on every rank, and is no checkpoint tensor's."""
    live = routes.live
    return f"{routes.prefix} {live.names[live.index[slot]] if slot in live.index else slot.key}"


def boxes_of(routes: Sequence[Route], shape: Shape) -> list[Box]:
    """Boxes that cover what the routes read, without overlap, so that their digests add up."""
    boxes = sorted({copy.box for route in routes for copy in route.copies})
    read, size = sum(box.size for box in boxes), math.prod(shape)
    overlapping = read > size or (len(boxes) <= 16 and any(a.overlap(b) for a, b in itertools.combinations(boxes, 2)))
    return [Box.whole(shape)] if size and (overlapping or any(route.computed for route in routes)) else boxes


def part_id(boxes: Sequence[Box]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(boxes).encode(), digest_size=8).digest(), "little")
