"""A rank's plan: the routes into all of its models, and what it does with each manifest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.plan.parameters import LiveParameters
from omnictl.plan.routes import ModelPlan, Route, boxes_of
from omnictl.recent import Recent
from omnictl.shim.model import Model
from omnictl.tensors.boxes import Box, Shape
from omnictl.tensors.dtypes import from_wire, to_wire
from omnictl.v1.types_pb2 import DTYPE_UNSPECIFIED, TensorSpec

#: Tensors that need the loader but no processing reach it in batches of about this size, since a call is slow.
_BATCH_BYTES = 32 << 20


class Plan:
    """The routes into all models of a rank. A plan is valid for as long as `live.follow()` returns True."""

    def __init__(self, models: Sequence[tuple[str, Model]], learnt: Mapping[Model, Mapping[str, torch.Tensor]]) -> None:
        self.live = LiveParameters([model.module for _, model in models])
        with self.live.on_device():
            self.models = [
                ModelPlan(model, manifests.prefix(name), self.live, learnt.get(model)) for name, model in models
            ]
        self.device = self.live.device
        #: Rises when a route stops or starts being replayed, or changes its group. Groups and programs are then stale.
        self.generation = 0
        #: The latest manifests, by fingerprint. Any thread may look one up, or list them with `remembered`.
        self.manifests: Recent[bytes, RankManifest] = Recent(manifests.REMEMBERED)
        self._remembering = threading.Lock()
        self._scratch: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def plan_manifest(self, tensors: Sequence[TensorSpec], component: str, fingerprint: bytes = b"") -> RankManifest:
        """Plans a manifest, and remembers it if it has a fingerprint.

        Raises if the manifest has only a part of a layer that must come whole.
        """
        manifest = self.manifests.get(fingerprint) or RankManifest(self, component, tensors)
        manifest.message()
        if fingerprint:
            with self._remembering:
                self.manifests[fingerprint] = manifest
        return manifest

    def remembered(self) -> dict[bytes, RankManifest]:
        with self._remembering:
            return dict(self.manifests)

    def learn(self, manifest: RankManifest) -> dict[Model, Mapping[str, torch.Tensor]]:
        """Gives each model without a catalog the first manifest that fills it as one. Returns the new catalogs."""
        if manifest.message().missing or manifest.component:
            return {}
        with self._remembering:
            self.manifests.clear()
        return {model.model: model.adopt(manifest.routes_into(model)) for model in self.models if not model.catalogued}

    def needed(self) -> list[str]:
        """The names of the checkpoint tensors that a whole update must bring to this rank."""
        return [model.prefix + name for model in self.models for name in model.needs]

    def skipped(self, component: str) -> list[str]:
        """The component's tensors that this rank's loader passes over."""
        prefix = manifests.prefix(component)
        models = [model for model in self.models if not model.model.shares_checkpoint]
        routes = [route for model in models for route in list(model.by_name.values())]  # any thread may ask
        names = [route.model_plan.prefix + route.name for route in routes if not route.taken]
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def scratch(self, size: int) -> torch.Tensor:
        """Bytes on the model's device, shared by all who ask for as many, and freed with the last of them."""
        held = self._scratch.get(size)
        if held is None:
            with torch.inference_mode(False):
                held = self._scratch[size] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return held

    @contextlib.contextmanager
    def without_replay(self) -> Iterator[None]:
        """Sends every known tensor through the engine's loader while the block runs."""
        replayed = [route for model in self.models for route in model.by_name.values() if route.replayed]
        self._set_replayed(replayed, False)
        try:
            yield
        finally:
            self._set_replayed(replayed, True)

    def _set_replayed(self, routes: Sequence[Route], replayed: bool) -> None:
        for route in routes:
            route.replayed = replayed
        self.generation += 1


@dataclasses.dataclass(eq=False)
class Group:
    """Tensors that the engine gets in one call, once all of them have arrived: a layer's, or a batch for the loader."""

    model_plan: ModelPlan
    #: The group's label, from `ModelPlan.group_of`. None for a batch.
    label: str | None
    #: The indices of the group's tensors in the manifest, rising.
    tensors: list[int] = dataclasses.field(default_factory=list)
    routes: list[Route] = dataclasses.field(default_factory=list)
    layers: set[str] = dataclasses.field(default_factory=set)
    #: The routes that are not replayed, and the size of their tensors.
    loaded: list[Route] = dataclasses.field(default_factory=list)
    loaded_bytes: int = 0
    #: Whether no later tensor of a stream is expected to join the group.
    whole: bool = False


class RankManifest:
    """What this rank does with each tensor of a manifest."""

    def __init__(self, plan: Plan, component: str, tensors: Sequence[TensorSpec] = ()) -> None:
        self.plan = plan
        self.component = component
        self.specs: list[TensorSpec] = []
        self.names: list[str] = []
        self.shapes: list[Shape] = []
        #: For each tensor: the routes that take it, the boxes that they read, and the dtype wanted (0 if unknown).
        self.routes: list[list[Route]] = []
        self.boxes: list[tuple[Box, ...]] = []
        self.dtypes: list[int] = []
        #: For each tensor: its routes, less those whose memory an earlier tensor already fills.
        self.writes: list[list[Route]] = []
        #: For each tensor: how many elements it has, and how many of them this rank reads.
        self.sizes, self.reads = np.zeros(0, np.int64), np.zeros(0, np.int64)
        #: Pairs of tensors that land in the same memory.
        self.ties: list[tuple[int, int]] = []
        self._known_names: set[str] = set()
        self._first_to_land: dict[object, int] = {}
        self._message: pb.RankManifest | None = None
        self.regroup()
        self.extend(tensors)

    def extend(self, tensors: Sequence[TensorSpec]) -> None:
        """Appends tensors to the manifest, as a stream names them."""
        manifests.check(tensors)
        plan = self.plan
        prefix = manifests.prefix(self.component)
        start = len(self.specs)
        forms = {prefix + spec.name: (tuple(spec.shape), from_wire(spec.dtype, spec.name)) for spec in tensors}
        if twice := forms.keys() & self._known_names:
            raise manifests.duplicates(twice)
        found: dict[str, list[Route]] = {name: [] for name in forms}
        for model in plan.models:
            changes = model.changes
            own = {
                name.removeprefix(model.prefix): form for name, form in forms.items() if name.startswith(model.prefix)
            }
            named = tuple(other.prefix for other in plan.models if other.prefix)
            if named and not model.prefix:  # the unnamed model takes what no named component does
                own = {name: form for name, form in own.items() if not name.startswith(named)}
            try:
                for name, route in model.look_up(own).items():
                    found[model.prefix + name].append(route)
            finally:
                plan.generation += model.changes - changes
        for spec, (name, known) in zip(tensors, found.items(), strict=True):
            self._append(spec, name, forms[name][0], known)
        self._known_names.update(forms)
        self.sizes = np.append(self.sizes, np.array(list(map(math.prod, self.shapes[start:])), np.int64))
        self.reads = np.append(self.reads, np.array(list(map(_elements, self.boxes[start:])), np.int64))
        self._message = None
        if self.generation == plan.generation:
            self._group_from(start)
        else:
            self.regroup()

    def regroup(self) -> None:
        """Forms the groups anew. Call it when the plan's generation has risen."""
        self.generation = self.plan.generation
        #: The groups in the order of their last tensors, which is the same on every rank.
        self.groups: list[Group] = []
        self.group_of: dict[Route, Group] = {}
        self._by_label: dict[tuple[ModelPlan, str | None], Group] = {}
        self._group_from(0)

    def routes_into(self, model: ModelPlan) -> list[Route]:
        return [route for routes in self.routes for route in routes if route.model_plan is model]

    def missing(self) -> list[str]:
        """The needed tensors that the manifest lacks.

        Raises if it has only a part of what the engine processes as a whole.
        """
        prefix = manifests.prefix(self.component)
        missing = []
        for model in self.plan.models:
            sent = self.routes_into(model)
            begun = {group.label for group in self.groups if group.model_plan is model} - {None}
            absent = model.missing(sent)
            if sent and model.model.hooks_whole_model:
                rest = absent
            else:
                rest = {name for name in absent if model.group_of(model.needs[name].group) in begun}
            if rest:
                raise Error(
                    Reason.MISSING_TENSOR,
                    "the engine processes some layers as a whole after loading, so also send "
                    + listing(sorted(model.prefix + name for name in rest)),
                )
            missing += [model.prefix + name for name in absent if (model.prefix + name).startswith(prefix)]
        return missing

    def message(self) -> pb.RankManifest:
        """What the rank tells its replica about the manifest."""
        if self._message is None:
            message = self.reading()
            message.missing.extend(self.missing())
            message.beside.extend(self._beside())
            self._message = message
        return self._message

    def reading(self) -> pb.RankManifest:
        """The part of `message` that says what the rank reads, and not what the manifest lacks."""
        return pb.RankManifest(
            elements=self.reads.astype("<u8").tobytes(),
            parts=np.array(list(map(part_id, self.boxes)), "<u8").tobytes(),
            dtypes=self.dtypes,  # type: ignore[arg-type]
        )

    def patchable(self) -> list[bool]:
        """For each tensor, whether all that the rank reads of it can be read back from the model."""
        return [
            all(route.readable for route in routes)
            and {copy.box for route in routes for copy in route.copies} == set(boxes)
            and len({route.dtype for route in routes}) <= 1
            for routes, boxes in zip(self.routes, self.boxes, strict=True)
        ]

    def check_ties(self, digests: np.ndarray) -> None:
        """Raises if two tensors that the engine keeps in one memory have different digests."""
        for first, second in self.ties:
            if digests[first] != digests[second]:
                raise Error(
                    Reason.DUPLICATE_TENSOR,
                    f"{self.names[first]} and {self.names[second]} differ, but the engine keeps them in one tensor; "
                    "tie them in the trainer too, or start the engine with them untied",
                )

    def _beside(self) -> list[str]:
        """The prefixes of the components, such as a draft, that an update of the unnamed model leaves alone."""
        prefixes = {model.prefix for model in self.plan.models}
        if self.component or "" not in prefixes:
            return []
        return [prefix for prefix in prefixes - {""} if not any(name.startswith(prefix) for name in self.names)]

    def _append(self, spec: TensorSpec, name: str, shape: Shape, known: list[Route]) -> None:
        index = len(self.specs)
        taking = [route for route in known if route.taken]
        self.specs.append(spec)
        self.names.append(name)
        self.shapes.append(shape)
        self.routes.append(taking)
        self.boxes.append(taking[0].boxes if len(taking) == 1 else boxes_of(taking, shape))
        wanted = {route.dtype for route in taking}
        if len(wanted) == 1:
            self.dtypes.append(to_wire(wanted.pop()))
        else:
            self.dtypes.append(spec.dtype if known else DTYPE_UNSPECIFIED)
        writes = taking
        for route in taking:
            first = self._first_to_land.setdefault(frozenset(route.copies) or route, index)
            if first != index:
                self.ties.append((first, index))
                writes = [other for other in writes if other is not route]
        self.writes.append(writes)

    def _group_from(self, start: int) -> None:
        """Puts the routes of the tensors from index `start` on into their groups."""
        grown: dict[Group, None] = {}
        for index in range(start, len(self.writes)):
            for route in self.writes[index]:
                if route.replayed and not route.layers:
                    continue
                key = route.model_plan, route.model_plan.group_of(route.group)
                group = self._by_label.get(key)
                if group is None or (group.label is None and group.loaded_bytes >= _BATCH_BYTES):
                    group = self._by_label[key] = Group(*key)
                self.group_of[route] = group
                grown[group] = None
                group.tensors.append(index)
                group.routes.append(route)
                group.layers |= route.layers
                if not route.replayed:
                    group.loaded.append(route)
                    group.loaded_bytes += math.prod(route.shape) * route.dtype.itemsize
        for group in grown:
            if group.label is None:
                group.whole = group.loaded_bytes >= _BATCH_BYTES
            else:
                group.whole = not group.model_plan.missing(group.routes, group.label)
        self.groups = sorted(dict.fromkeys(self.groups) | grown, key=lambda group: group.tensors[-1])


# A model has thousands of tensors, and cuts them in a dozen ways.
@functools.lru_cache(4096)
def part_id(boxes: tuple[Box, ...]) -> int:
    """A number that is equal on ranks that read the same boxes."""
    return int.from_bytes(hashlib.blake2b(repr(boxes).encode(), digest_size=8).digest(), "little")


@functools.lru_cache(4096)
def _elements(boxes: tuple[Box, ...]) -> int:
    return sum(box.size for box in boxes)
