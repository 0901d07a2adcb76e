"""Digests what a rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.internal.v1.worker_pb2 import Described
from omnictl.plan.plan import Plan, RankManifest, part_id
from omnictl.plan.recorder import region_of
from omnictl.plan.routes import Route
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Memory, Move, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.fp8 import grid_of
from omnictl.tensors.inspect import digestible, reader
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import RankId, TensorSpec


class _Sent(NamedTuple):
    """A tensor as it was sent: the digest of the boxes that the rank read, and the dtype that it is of."""

    digest: int
    dtype: torch.dtype
    boxes: tuple[Box, ...]


class _Write(NamedTuple):
    manifest: RankManifest
    digests: np.ndarray
    dtypes: dict[int, torch.dtype]
    states: _LayerDigests


class SentDigests:
    """What is known of the tensors that the engine has repacked, which cannot be read back.

    For each it keeps the digest of what was sent, and a digest of its layer just after the write.
    """

    def __init__(self) -> None:
        self._sent: dict[tuple[object, str], _Sent] = {}
        #: The latest write. It is entered into `_sent` only when needed, as the next one usually replaces it wholly.
        self._latest: _Write | None = None
        self._layers: dict[torch.nn.Module, int] = {}

    def copy(self) -> SentDigests:
        twin = SentDigests()
        twin._sent = dict(self._sent)
        twin._latest = self._latest
        twin._layers = dict(self._layers)
        return twin

    def record(self, manifest: RankManifest, digests: np.ndarray, dtypes: dict[int, torch.dtype]) -> None:
        """Notes a write. `dtypes` has the tensors to note, by index, with the dtype that each came in."""
        if self._latest and self._latest.manifest is manifest and self._latest.dtypes.keys() == dtypes.keys():
            states = self._latest.states
        else:
            self._enter_latest()
            states = _LayerDigests(route for index in dtypes for route in manifest.routes[index] if not route.readable)
        self._latest = _Write(manifest, digests, dtypes, states)
        self._layers |= states.read()

    def describe(self, plan: Plan, component: str, rank: RankId) -> Described:
        """Lists the component's tensors, with their digests."""
        routes = _routes(plan, component)
        described = Described(skipped=plan.skipped(component))
        self._enter_latest()
        plan.live.synchronize()
        states = _LayerDigests(route for route in routes if not route.readable).read()
        readable = [route for route in routes if route.readable]
        digests = dict(zip(readable, _live_digests(plan, readable), strict=True))
        for route in routes:
            info = _info(route, manifests.prefix(component))
            if route.readable:
                _attest(info, rank, _Sent(digests[route], route.dtype, route.boxes), pb.EVIDENCE_LIVE)
            elif route.spans and (sent := self._sent.get((route.model_plan.model, route.name))):
                modules = {span.slot.module for span in route.spans}
                same = all(states.get(module) == self._layers.get(module) for module in modules)
                _attest(info, rank, sent, pb.EVIDENCE_LAST_COMMIT if same else pb.EVIDENCE_CORRUPT)
            described.weights.append(info)
        return described

    def intact(self, plan: Plan, routes: Sequence[Route]) -> dict[Route, bool]:
        """For each of the routes that has been sent, whether processing has left its values where they were put."""
        self._enter_latest()
        keys = {route: (route.model_plan.model, route.name) for route in routes}
        sent = {route: self._sent[key] for route, key in keys.items() if key in self._sent}
        in_place = [route for route in sent if _could_lie_in_place(plan, route, sent[route])]
        digests = dict(zip(in_place, _live_digests(plan, in_place), strict=True))
        return {route: digests.get(route) == sent[route].digest for route in sent}

    def _enter_latest(self) -> None:
        if self._latest is None:
            return
        manifest, digests, dtypes, _ = self._latest
        for index, dtype in dtypes.items():
            for route in manifest.routes[index]:
                self._sent[route.model_plan.model, route.name] = _Sent(
                    int(digests[index]), dtype, manifest.boxes[index]
                )


class _LayerDigests:
    """Digests each layer that some routes write to.

    Buffers that no route writes are left out, since they may change as the layer runs.
    """

    def __init__(self, routes: Iterable[Route]) -> None:
        self._slots = {span.slot for route in routes for span in route.spans}
        self._modules = list({slot.module for slot in self._slots})
        self._forms: list[object] | None = None

    def read(self) -> dict[torch.nn.Module, int]:
        held = [
            (module, tensor.data)
            for module in self._modules
            for key, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and (key in module._parameters or (module, key) in self._slots)
        ]
        forms: list[object] = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for _, tensor in held]
        if forms != self._forms:
            self._chosen = [index for index, (_, tensor) in enumerate(held) if digestible(tensor)]
        tensors = [held[index][1] for index in self._chosen]
        memory = Memory(tensors)
        sums = Sums(len(tensors), flags=False)
        if forms != self._forms:
            self._reader = reader(list(map(_in_memory_order, tensors)), memory)
            self._forms = forms
        self._reader.run(memory, None, sums)
        states: dict[torch.nn.Module, int] = {}
        for index, digest in zip(self._chosen, sums.read()[0].tolist(), strict=True):
            module = held[index][0]
            states[module] = (states.get(module, 0) * 31 + digest) % 2**64
        return states


def list_weights(plan: Plan, component: str) -> Described:
    """Lists the component's tensors without digests. Any thread may call it."""
    infos = [_info(route, manifests.prefix(component)) for route in _routes(plan, component)]
    return Described(weights=infos, skipped=plan.skipped(component))


def _routes(plan: Plan, component: str) -> list[Route]:
    prefix = manifests.prefix(component)
    routes = [route for model in plan.models for route in list(model.by_name.values())]
    return [route for route in routes if route.taken and (route.model_plan.prefix + route.name).startswith(prefix)]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its dimensions sorted by stride.

    Engines keep fp8 weights transposed, and reading across the strides would take fifty times as long.
    """
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _info(route: Route, prefix: str) -> pb.WeightInfo:
    """A tensor's entry in a listing, whose names leave out the component's `prefix`."""
    model = route.model_plan

    def listed(name: str) -> str:
        return (model.prefix + name).removeprefix(prefix)

    aliases = [listed(alias) for alias, name in model.aliases.items() if name == route.name]
    spec = TensorSpec(name=listed(route.name), dtype=to_wire(route.dtype), shape=route.shape)
    info = pb.WeightInfo(spec=spec, aliases=aliases)
    if scales := model.block_scales(route.name):
        shape = grid_of(route.shape)
        info.block_scales.CopyFrom(TensorSpec(name=listed(scales.name), dtype=to_wire(scales.dtype), shape=shape))
    return info


def _attest(info: pb.WeightInfo, rank: RankId, sent: _Sent, evidence: pb.Evidence) -> None:
    """Adds this rank's digest to `info`."""
    info.spec.dtype = to_wire(sent.dtype)
    info.evidence = evidence
    elements = sum(box.size for box in sent.boxes)
    info.ranks.add(rank=rank, digest=sent.digest, elements=elements, part=part_id(sent.boxes))


def _could_lie_in_place(plan: Plan, route: Route, sent: _Sent) -> bool:
    """Whether the loader only copies the tensor, and the parameters still have room for those copies."""
    if sent.dtype != route.dtype or set(sent.boxes) != {copy.box for copy in route.copies}:
        return False
    for box, span, strides in route.copies:
        if span.dtype != route.dtype or span.slot not in plan.live.index or not digestible(plan.live.at(span.slot)):
            return False
        reach = 1 + sum((size - 1) * stride for size, stride in zip(box.extent, strides, strict=True))
        if span.offset + reach * span.dtype.itemsize > plan.live.memory.bounds[plan.live.index[span.slot], 1]:
            return False
    return True


def _live_digests(plan: Plan, routes: Sequence[Route]) -> list[int]:
    live = plan.live
    moves = [
        Move(index, route.shape, *box, region_of(copy, box, live.index[copy.span.slot]), None, route.dtype)
        for index, route in enumerate(routes)
        for box, copy in {copy.box: copy for copy in route.copies}.items()
    ]
    sums = Sums(len(routes), flags=False)
    Copier(moves, live.memory).run(live.memory, None, sums)
    return sums.read()[0].tolist()
