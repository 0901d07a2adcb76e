"""Digests what a rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.plan.plan import Plan, Share, boxes_of, part_id
from omnictl.plan.routes import Route
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Move, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import digestible, digests_of
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import RankId, TensorSpec
from omnictl.worker.program import target


class _Sent(NamedTuple):
    digest: int
    dtype: torch.dtype
    boxes: list[Box]


class Ledger:
    """A repacked tensor cannot be read back. What stands for it is what was sent, and its layer's state just after."""

    def __init__(self) -> None:
        self._sent: dict[tuple[object, str], _Sent] = {}
        self._layers: dict[torch.nn.Module, int] = {}

    def copy(self) -> Ledger:
        twin = Ledger()
        twin._sent, twin._layers = dict(self._sent), dict(self._layers)
        return twin

    def record(self, share: Share, digests: np.ndarray, reloaded: dict[int, torch.dtype]) -> None:
        routes = [(index, route) for index in reloaded for route in share.routes[index] if not route.replayable]
        for index, route in routes:
            self._sent[route.owner.model, route.name] = _Sent(int(digests[index]), reloaded[index], share.boxes[index])
        self._layers |= _states(route for _, route in routes)

    def describe(self, plan: Plan, request: pb.DescribeWeightsRequest, rank: RankId) -> list[pb.WeightInfo]:
        prefix = manifests.prefix(request.component)
        routes = [
            route
            for routes in plan.models
            for route in routes.by_name.values()
            if route.taken and (routes.prefix + route.name).startswith(prefix)
        ]
        infos = [_info(route, prefix) for route in routes]
        if request.digests:
            plan.synchronize()
            live, states = _live_digests(plan, routes), _states(it for it in routes if not it.replayable)
            for route, info, digest in zip(routes, infos, live, strict=True):
                if route.replayable:
                    sent = _Sent(digest, route.dtype, boxes_of([route], route.shape))
                    _attest(info, rank, sent, pb.EVIDENCE_LIVE)
                elif (key := (route.owner.model, route.name)) in self._sent and (owners := _owners(route)):
                    same = all(states.get(owner) == self._layers.get(owner) for owner in owners)
                    _attest(info, rank, self._sent[key], pb.EVIDENCE_LAST_COMMIT if same else pb.EVIDENCE_CORRUPT)
        return infos


def _info(route: Route, cut: str) -> pb.WeightInfo:
    owner = route.owner
    aliases = [(owner.prefix + alias).removeprefix(cut) for alias, name in owner.aliases.items() if name == route.name]
    name = (owner.prefix + route.name).removeprefix(cut)
    return pb.WeightInfo(spec=TensorSpec(name=name, dtype=to_wire(route.dtype), shape=route.shape), aliases=aliases)


def _attest(info: pb.WeightInfo, rank: RankId, sent: _Sent, evidence: pb.Evidence) -> None:
    info.spec.dtype, info.evidence = to_wire(sent.dtype), evidence
    info.ranks.add(rank=rank, digest=sent.digest, elements=sum(it.size for it in sent.boxes), part=part_id(sent.boxes))


def _live_digests(plan: Plan, routes: Sequence[Route]) -> list[int]:
    moves = [
        Move(index, route.shape, *copy.box, target(plan, copy, copy.box), None, route.dtype)
        for index, route in enumerate(routes)
        if route.replayable
        for copy in {copy.box: copy for copy in route.copies}.values()
    ]
    sums = Sums(len(routes), flags=False)
    Copier(moves, plan.live.memory).run(plan.live.memory, None, sums)
    return sums.read()[0].tolist()


def _owners(route: Route) -> set[torch.nn.Module]:
    return {landing.slot.owner for landing in route.landings}


def _states(routes: Iterable[Route]) -> dict[torch.nn.Module, int]:
    """One digest for each layer that the routes land in. Buffers that they don't land in may change as it runs."""
    slots = {landing.slot for route in routes for landing in route.landings}
    held = [
        (owner, tensor)
        for owner in {slot.owner for slot in slots}
        for key, tensor in (*owner._parameters.items(), *owner._buffers.items())
        if tensor is not None and (key in owner._parameters or (owner, key) in slots) and digestible(tensor)
    ]
    states: dict[torch.nn.Module, int] = {}
    for (owner, _), digest in zip(
        held, digests_of([tensor for _, tensor in held]).tolist() if held else (), strict=True
    ):
        states[owner] = (states.get(owner, 0) * 31 + digest) % 2**64
    return states
