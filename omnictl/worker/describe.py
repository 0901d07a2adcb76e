"""Digests what a rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.internal.v1.worker_pb2 import Described
from omnictl.plan.plan import Plan, Share, part_id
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
    digest: int
    dtype: torch.dtype
    boxes: tuple[Box, ...]


class _Write(NamedTuple):
    share: Share
    digests: np.ndarray
    dtypes: dict[int, torch.dtype]
    states: _States


class Ledger:
    """A repacked tensor cannot be read back. What stands for it is what was sent, and its layer's state just after."""

    def __init__(self) -> None:
        self._sent: dict[tuple[object, str], _Sent] = {}
        #: The latest write. It is entered into `_sent` only when needed, as the next one usually replaces it wholly.
        self._latest: _Write | None = None
        self._layers: dict[torch.nn.Module, int] = {}

    def copy(self) -> Ledger:
        twin = Ledger()
        twin._sent, twin._latest, twin._layers = dict(self._sent), self._latest, dict(self._layers)
        return twin

    def record(self, share: Share, digests: np.ndarray, dtypes: dict[int, torch.dtype]) -> None:
        """`dtypes` has the tensors to record, by index, with the dtype that each came in."""
        if self._latest and self._latest.share is share and self._latest.dtypes.keys() == dtypes.keys():
            states = self._latest.states
        else:
            self._enter_latest()
            states = _States(route for index in dtypes for route in share.routes[index] if not route.readable)
        self._latest = _Write(share, digests, dtypes, states)
        self._layers |= states.read()

    def describe(self, plan: Plan, component: str, rank: RankId) -> Described:
        """The listing, with digests."""
        routes, described = _routes(plan, component), Described(skipped=plan.skipped(component))
        self._enter_latest()
        plan.live.synchronize()
        states = _States(route for route in routes if not route.readable).read()
        readable = [route for route in routes if route.readable]
        digests = dict(zip(readable, _live_digests(plan, readable), strict=True))
        for route in routes:
            info = _info(route, manifests.prefix(component))
            if route.readable:
                _attest(info, rank, _Sent(digests[route], route.dtype, route.boxes), pb.EVIDENCE_LIVE)
            elif (key := (route.owner.model, route.name)) in self._sent and route.spans:
                owners = {span.slot.owner for span in route.spans}
                same = all(states.get(owner) == self._layers.get(owner) for owner in owners)
                _attest(info, rank, self._sent[key], pb.EVIDENCE_LAST_COMMIT if same else pb.EVIDENCE_CORRUPT)
            described.weights.append(info)
        return described

    def intact(self, plan: Plan, routes: Sequence[Route]) -> dict[Route, bool]:
        """For each of the routes that has been sent, whether processing has left its values where they were put."""
        self._enter_latest()
        sent = {route: self._sent[key] for route in routes if (key := (route.owner.model, route.name)) in self._sent}
        in_place = [route for route in sent if _could_lie_in_place(plan, route, sent[route])]
        digests = dict(zip(in_place, _live_digests(plan, in_place), strict=True))
        return {route: digests.get(route) == sent[route].digest for route in sent}

    def _enter_latest(self) -> None:
        if self._latest is None:
            return
        share, digests, dtypes, _ = self._latest
        for index, dtype in dtypes.items():
            for route in share.routes[index]:
                self._sent[route.owner.model, route.name] = _Sent(int(digests[index]), dtype, share.boxes[index])


class _States:
    """One digest for each layer that some routes land in. Buffers that they don't land in may change as it runs."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self._slots = {span.slot for route in routes for span in route.spans}
        self._owners = list({slot.owner for slot in self._slots})
        self._forms: list[object] | None = None

    def read(self) -> dict[torch.nn.Module, int]:
        held = [
            (owner, tensor.data)
            for owner in self._owners
            for key, tensor in (*owner._parameters.items(), *owner._buffers.items())
            if tensor is not None and (key in owner._parameters or (owner, key) in self._slots)
        ]
        forms: list[object] = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for _, tensor in held]
        if forms != self._forms:
            self._chosen = [index for index, (_, tensor) in enumerate(held) if digestible(tensor)]
        tensors = [held[index][1] for index in self._chosen]
        memory, sums = Memory(tensors), Sums(len(tensors), flags=False)
        if forms != self._forms:
            self._forms, self._reader = forms, reader(list(map(_in_memory_order, tensors)), memory)
        self._reader.run(memory, None, sums)
        states: dict[torch.nn.Module, int] = {}
        for index, digest in zip(self._chosen, sums.read()[0].tolist(), strict=True):
            owner = held[index][0]
            states[owner] = (states.get(owner, 0) * 31 + digest) % 2**64
        return states


def list_weights(plan: Plan, component: str) -> Described:
    """Any thread may call it."""
    infos = [_info(route, manifests.prefix(component)) for route in _routes(plan, component)]
    return Described(weights=infos, skipped=plan.skipped(component))


def _routes(plan: Plan, component: str) -> list[Route]:
    prefix = manifests.prefix(component)
    routes = [route for model in plan.models for route in list(model.by_name.values())]
    return [route for route in routes if route.taken and (route.owner.prefix + route.name).startswith(prefix)]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Engines keep fp8 weights transposed, and reading across the strides would take fifty times as long."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _info(route: Route, cut: str) -> pb.WeightInfo:
    owner = route.owner
    aliases = [(owner.prefix + alias).removeprefix(cut) for alias, name in owner.aliases.items() if name == route.name]
    name = (owner.prefix + route.name).removeprefix(cut)
    info = pb.WeightInfo(spec=TensorSpec(name=name, dtype=to_wire(route.dtype), shape=route.shape), aliases=aliases)
    if scales := owner.block_scales(route.name):
        scales_name, shape = (owner.prefix + scales.name).removeprefix(cut), grid_of(route.shape)
        info.block_scales.CopyFrom(TensorSpec(name=scales_name, dtype=to_wire(scales.dtype), shape=shape))
    return info


def _attest(info: pb.WeightInfo, rank: RankId, sent: _Sent, evidence: pb.Evidence) -> None:
    info.spec.dtype, info.evidence = to_wire(sent.dtype), evidence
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
