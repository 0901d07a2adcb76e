"""Sets up the transfer of an update's tensors: finds the workers, picks their transports and agrees the manifest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from omnictl.client.plans import Plan, Plans
from omnictl.client.requests import Sending
from omnictl.client.roster import Roster
from omnictl.client.team import Round
from omnictl.client.tensors import AtHand, OneByOne, Pairs, opened
from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.fanout import Peer
from omnictl.sender.carrier import Carrier
from omnictl.sender.carriers import Carriers
from omnictl.sender.delta import Base, DeltaTransfer
from omnictl.sender.link import Target
from omnictl.sender.source import Source, Sources, check_tensor
from omnictl.sender.stream import StreamTransfer
from omnictl.sender.transfer import Transfer
from omnictl.sender.whole import WholeTransfer
from omnictl.sources.shards import Shards, gathered
from omnictl.tensors.copy import Memory, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import check_flags, reader
from omnictl.transaction import require_enough
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import TensorSpec


@dataclasses.dataclass
class Shipment:
    transfer: Transfer
    #: The dtypes that the engines expect, where they have been asked.
    wanted: Sequence[Sequence[int]]
    #: The peers that cannot take it.
    absent: dict[Peer, Error]


class Dispatch:
    def __init__(self, roster: Roster, plans: Plans, resident: bool) -> None:
        self._roster, self._plans = roster, plans
        self._carriers, self._sources = Carriers(resident, roster.token, roster.tls), Sources()
        self._shards = Shards()
        self._base: Base | None = None

    @contextlib.contextmanager
    def open(
        self, source: Any, update: pb.Update, merge: bool, team: Round | None, deadline: Deadline
    ) -> Iterator[AtHand | OneByOne]:
        if update.HasField("lora"):
            yield AtHand({key: gathered(tensor) for key, tensor in source.items()})
            return
        if team and team.rank and (source is None or isinstance(source, (str, os.PathLike))):
            yield AtHand({})
            return
        known = functools.partial(self._plans.names, update.component, deadline)
        with opened(source, update.component, merge, known, team is not None) as tensors:
            if isinstance(tensors, OneByOne):  # an engine cannot list its tensors in the middle of a write
                known()
                if team:
                    again = tensors.again and functools.partial(iter, team.in_step(tensors.again()))
                    tensors = OneByOne(team.in_step(tensors.tensors), again)
            yield tensors

    def ship(
        self, tensors: AtHand | OneByOne, update: pb.Update, how: Sending, team: Round | None, deadline: Deadline
    ) -> Shipment | None:
        """Fills in `update.transfer`. Nothing has been sent to a worker yet. None on a rank that sends nothing."""
        unfuse = tensors.unfuse if isinstance(tensors, AtHand) else None
        if team and team.rank and not unfuse:
            return None
        if not (how.delta or update.HasField("lora")):
            self._base = None
        if self._roster.stale() or isinstance(tensors, OneByOne):  # an iterator allows no second try
            self._roster.refresh(deadline)
        absent, planned = dict(self._roster.absent), not update.HasField("lora")
        self._require_enough(absent, how)
        update.transfer.CopyFrom(pb.Transfer(transfer_id=uuid.uuid4().hex))
        transfer: Transfer
        if isinstance(tensors, AtHand):
            own, parts = tensors.tensors, None
            if team and unfuse:
                own, parts = self._shards.own(own, unfuse, not team.rank)
                update.transfer.senders = team.size
            source = self._sources.take(own, tensors.checkpoint, parts)
            plan = self._plan(source.geometry.specs, update, how, absent, deadline) if planned else None
            wanted = plan.wanted if plan else []
            carriers = self._reach(source.geometry.devices, update, how, absent, deadline)
            if plan and how.delta:
                transfer = self._delta(source, plan, carriers, update, how)
            else:
                transfer = WholeTransfer(source, carriers, how.max_staging_bytes, how.progress, planned=planned)
        else:
            first = list(itertools.islice(tensors.tensors, 1))
            devices = {tensor.device for _, tensor in first if isinstance(tensor, torch.Tensor)}
            carriers = self._reach(devices, update, how, absent, deadline)
            pairs = itertools.chain((first.pop() for _ in range(len(first))), tensors.tensors)
            transfer = stream = StreamTransfer(pairs, carriers, how.max_staging_bytes, how.progress)
            wanted = self._plan(stream.specs, update, how, absent, deadline, anew=True).wanted if stream.closed else []
            if tensors.again and not stream.closed:
                self._check_ahead(tensors.again(), update, how, absent, deadline)
        return Shipment(transfer, wanted, absent)

    def close(self) -> None:
        self._carriers.close()
        self._base = None

    def _plan(
        self,
        specs: Sequence[TensorSpec],
        update: pb.Update,
        how: Sending,
        absent: dict[Peer, Error],
        deadline: Deadline,
        anew: bool = False,
    ) -> Plan:
        plan, refusals = self._plans.plan(specs, update, how.min_replicas, deadline, anew)
        absent |= refusals
        self._require_enough(absent, how)
        update.transfer.manifest_fingerprint = plan.fingerprint
        return plan

    def _delta(
        self, source: Source, plan: Plan, carriers: Sequence[Carrier], update: pb.Update, how: Sending
    ) -> Transfer:
        terms = (plan.wanted, plan.patchable or [], how.max_staging_bytes)
        if self._base is None or self._base.made_for != (source.geometry, *terms):
            self._base = None  # frees the old copy first
            self._base = Base(source, *terms)
        update.transfer.base_update_id = self._base.update_id
        return DeltaTransfer(
            source, self._base, lambda: update.transfer.base_update_id, carriers, how.max_staging_bytes, how.progress
        )

    def _check_ahead(
        self, pairs: Pairs, update: pb.Update, how: Sending, absent: dict[Peer, Error], deadline: Deadline
    ) -> None:
        """Makes every tensor once only to check it, so that a stream is not refused half-way."""
        specs, flags = [], []
        for name, tensor in pairs:
            check_tensor(name, tensor)
            specs.append(TensorSpec(name=name, dtype=to_wire(tensor.dtype, name), shape=tensor.shape))
            memory, sums = Memory([tensor]), Sums(1)
            reader([tensor], memory).run(memory, None, sums)
            flags.append(sums.read()[1][0])
        for dtypes in self._plan(specs, update, how, absent, deadline, anew=True).wanted:
            check_flags(np.array(flags, np.uint8), [spec.name for spec in specs], dtypes)
        update.transfer.ClearField("manifest_fingerprint")

    def _reach(
        self,
        devices: Collection[torch.device],
        update: pb.Update,
        how: Sending,
        absent: dict[Peer, Error],
        deadline: Deadline,
    ) -> list[Carrier]:
        replicas = {peer: statuses for peer, statuses in self._roster.replicas.items() if peer not in absent}
        statuses = [status for statuses in replicas.values() for status in statuses]
        lacking = [it for it in statuses if it.workers and all(a.update_id != update.update_id for a in it.loras)]
        targets = [Target(status.header, worker) for status in lacking or statuses for worker in status.workers]
        carriers, unreached = self._carriers.choose(
            targets, how.transport, devices, deadline, update.transfer.senders or 1
        )
        for peer, its in replicas.items():
            errors = [unreached[it.header.incarnation] for it in its if it.header.incarnation in unreached]
            if errors and (len(errors) == len(its) or not how.min_replicas):
                absent[peer] = errors[0]
        self._require_enough(absent, how)
        update.transfer.incarnations.extend(it.header.incarnation for it in statuses if it.started)
        for incarnation in unreached.keys() & set(update.transfer.incarnations):
            update.transfer.incarnations.remove(incarnation)
        return carriers

    def _require_enough(self, absent: dict[Peer, Error], how: Sending) -> None:
        count = sum(len(statuses) for peer, statuses in self._roster.replicas.items() if peer not in absent)
        require_enough(count, how.min_replicas, list(absent.values()))
