"""Opens an update's source, and chooses how its tensors go: whole, as a delta, or one by one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl.client.audience import Audience
from omnictl.client.connections import Connections
from omnictl.client.plans import Plan, Plans
from omnictl.client.requests import Order
from omnictl.client.team import Round
from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.fanout import Peer
from omnictl.sender.carrier import Carrier
from omnictl.sender.carriers import Carriers
from omnictl.sender.delta import Base, DeltaTransfer
from omnictl.sender.source import Source, Sources, check_tensor
from omnictl.sender.stream import StreamTransfer
from omnictl.sender.transfer import Transfer
from omnictl.sender.whole import WholeTransfer
from omnictl.sources.shards import Shards, gathered
from omnictl.sources.source import Pairs, Selection, TensorMap, TensorStream, opened
from omnictl.tensors.copy import Memory, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import check_flags, reader
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import TensorSpec


class Shipment(NamedTuple):
    transfer: Transfer
    #: The dtypes that the engines expect, where they have been asked.
    wanted: Sequence[Sequence[int]]
    #: The peers that cannot take it.
    absent: dict[Peer, Error]


class Dispatch:
    def __init__(self, connections: Connections, plans: Plans, resident: bool) -> None:
        self._connections, self._plans = connections, plans
        self._carriers, self._sources = Carriers(resident, connections.token, connections.tls), Sources()
        self._shards = Shards()
        self._base: Base | None = None

    @contextlib.contextmanager
    def open(
        self, source: Any, update: pb.Update, selection: Selection, team: Round | None, deadline: Deadline
    ) -> Iterator[TensorMap | TensorStream]:
        if update.HasField("lora"):
            yield TensorMap({key: gathered(tensor) for key, tensor in source.items()})
            return
        if team and team.rank and (source is None or isinstance(source, (str, os.PathLike))):
            yield TensorMap({})
            return
        known = functools.partial(self._plans.names, update.component, deadline)
        with opened(source, selection, known, team is not None) as tensors:
            if isinstance(tensors, TensorStream):  # an engine cannot list its tensors in the middle of a write
                known()
                if team:
                    again = tensors.again and functools.partial(iter, team.in_step(tensors.again()))
                    tensors = TensorStream(team.in_step(tensors.tensors), again)
            yield tensors

    def ship(
        self, tensors: TensorMap | TensorStream, order: Order, team: Round | None, deadline: Deadline
    ) -> Shipment | None:
        """Fills in the update's `transfer`, and sends the workers nothing yet. None on a rank that sends nothing."""
        if team and team.rank and not tensors.unfuse:
            return None
        if not (order.delta or order.update.HasField("lora")):
            self._base = None
        if self._connections.stale() or not tensors.repeatable:
            self._connections.refresh(deadline)
        order.update.transfer.CopyFrom(pb.Transfer(transfer_id=uuid.uuid4().hex))
        audience = Audience(self._connections, self._plans, self._carriers, order, deadline)
        if isinstance(tensors, TensorMap):
            return self._at_hand(tensors, order, team, audience)
        return self._one_by_one(tensors, order, audience)

    def close(self) -> None:
        self._carriers.close()
        self._base = None

    def _at_hand(self, tensors: TensorMap, order: Order, team: Round | None, audience: Audience) -> Shipment:
        own, parts = tensors.tensors, None
        if team and tensors.unfuse:
            own, parts = self._shards.own(own, tensors.unfuse, not team.rank)
            order.update.transfer.senders = team.size
        source = self._sources.take(own, tensors.checkpoint, parts)
        plan = None if order.update.HasField("lora") else audience.plan(source.geometry.specs)
        carriers = audience.reach(source.geometry.devices)
        if plan and order.delta:
            transfer = self._delta(source, plan, carriers, order)
        else:
            transfer = WholeTransfer(source, carriers, order.max_staging_bytes, order.progress, planned=bool(plan))
        return Shipment(transfer, plan.wanted if plan else [], audience.absent)

    def _delta(self, source: Source, plan: Plan, carriers: Sequence[Carrier], order: Order) -> WholeTransfer:
        update, budget = order.update, order.max_staging_bytes
        terms = (plan.wanted, plan.patchable or [], budget)
        if self._base is None or self._base.made_for != (source.geometry, *terms):
            self._base = None  # frees the old copy first
            self._base = Base(source, *terms)
        update.transfer.base_update_id = self._base.update_id
        return DeltaTransfer(
            source, self._base, lambda: update.transfer.base_update_id, carriers, budget, order.progress
        )

    @staticmethod
    def _one_by_one(tensors: TensorStream, order: Order, audience: Audience) -> Shipment:
        first = list(itertools.islice(tensors.tensors, 1))
        carriers = audience.reach({tensor.device for _, tensor in first if isinstance(tensor, torch.Tensor)})
        pairs = itertools.chain((first.pop() for _ in range(len(first))), tensors.tensors)
        stream = StreamTransfer(pairs, carriers, order.max_staging_bytes, order.progress)
        wanted = audience.plan(stream.specs, anew=True).wanted if stream.closed else []
        if tensors.again and not stream.closed:
            _check_ahead(tensors.again(), audience)
            order.update.transfer.ClearField("manifest_fingerprint")
        return Shipment(stream, wanted, audience.absent)


def _check_ahead(pairs: Pairs, audience: Audience) -> None:
    """Makes every tensor once only to check it, so that a stream is not refused half-way."""
    specs, flags = [], []
    for name, tensor in pairs:
        check_tensor(name, tensor)
        specs.append(TensorSpec(name=name, dtype=to_wire(tensor.dtype, name), shape=tensor.shape))
        memory, sums = Memory([tensor]), Sums(1)
        reader([tensor], memory).run(memory, None, sums)
        flags.append(sums.read()[1][0])
    for dtypes in audience.plan(specs, anew=True).wanted:
        check_flags(np.array(flags, np.uint8), [spec.name for spec in specs], dtypes)
