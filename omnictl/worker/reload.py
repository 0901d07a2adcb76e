"""Feeds the engine's own reload path, a whole layer at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from omnictl.internal.v1.worker_pb2 import Written
from omnictl.plan.plan import Share
from omnictl.plan.routes import Route, Routes
from omnictl.shim.engine import Options
from omnictl.worker.offer import Assembly, Offer, Shard

_Group = tuple[Routes, str | None]


class Reloader:
    def __init__(self, share: Share, options: Options, written: Written, *, closed: bool) -> None:
        self._options, self._written = options, written
        self._assembly = Assembly()
        self._held: dict[_Group, dict[Route, torch.Tensor]] = {}
        #: The tensors that have gone this way, by index, with the dtype that each came in.
        self.tensors: dict[int, torch.dtype] = {}
        self.follow(share, closed=closed)

    def follow(self, share: Share, *, closed: bool) -> None:
        """`closed` says that the share has the whole manifest, so that it tells what each layer waits for."""
        self._share = share
        self._awaited: dict[_Group, set[Route]] = {}
        catalogued = (it for routes in share.plan.models if routes.catalogued for it in routes.by_name.values())
        for route in (it for taking in share.routes for it in taking) if closed else catalogued:
            if route.group is not None:
                self._awaited.setdefault(_group(route), set()).add(route)

    def take(self, shards: Sequence[Shard], offer: Offer) -> None:
        """Loads what these shards complete, and copies the rest out of the bucket."""
        arrived = []
        for shard in shards:
            tensor = self._assembly.add(shard, offer, self._share.shapes[shard.tensor])
            if tensor is not None:
                self.tensors[shard.tensor] = tensor.dtype
                for route in self._share.routes[shard.tensor]:
                    if not route.replayed:
                        self._held.setdefault(_group(route), {})[route] = tensor
                        arrived.append(route)
        self._load([group for group in self._held if self._whole(group)])
        for route in arrived:
            if held := self._held.get(_group(route)):
                held[route] = held[route].clone()
        self._share.plan.synchronize()

    def finish(self) -> None:
        self._load(list(self._held))

    def _whole(self, group: _Group) -> bool:
        return group[1] is None or (group in self._awaited and self._awaited[group] <= self._held[group].keys())

    def _load(self, groups: Sequence[_Group]) -> None:
        batches: dict[Routes, dict[Route, torch.Tensor]] = {}
        for group in groups:
            batches.setdefault(group[0], {}).update(self._held.pop(group))
        for routes, batch in batches.items():
            layers = {layer for route in batch for layer in route.layers}
            self._written.touched = True
            routes.model.reload(_as_expected(batch), layers, self._options)


def _group(route: Route) -> _Group:
    return route.owner, route.owner.group_of(route.group)


def _as_expected(batch: dict[Route, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    for route, tensor in batch.items():
        # A loader that computes may work in place or keep the tensor, and the memory is the trainer's.
        yield route.name, tensor.to(route.dtype, copy=route.computed).contiguous()
