"""The replicas that one try at an update can go to. Any that refuses its manifest or cannot be reached drops out."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from omnictl.client.connections import Connections
from omnictl.client.plans import Plan, Plans
from omnictl.client.requests import Order
from omnictl.deadline import Deadline
from omnictl.sender.carrier import Carrier
from omnictl.sender.carriers import Carriers
from omnictl.sender.link import Target
from omnictl.transaction import require_enough
from omnictl.v1.types_pb2 import TensorSpec


class Audience:
    """Each step records its result in the update's `transfer`, and raises once too few replicas are left."""

    def __init__(
        self, connections: Connections, plans: Plans, carriers: Carriers, order: Order, deadline: Deadline
    ) -> None:
        self._connections, self._plans, self._carriers, self._deadline = connections, plans, carriers, deadline
        self._update, self._transport, self._min_replicas = order.update, order.transport, order.min_replicas
        self.absent = dict(connections.absent)
        self._require_enough()

    def plan(self, specs: Sequence[TensorSpec], *, anew: bool = False) -> Plan:
        plan, refusals = self._plans.plan(specs, self._update, self._min_replicas, self._deadline, anew)
        self.absent |= refusals
        self._require_enough()
        self._update.transfer.manifest_fingerprint = plan.fingerprint
        return plan

    def reach(self, devices: Collection[torch.device]) -> list[Carrier]:
        """Links to every worker, for tensors that are on `devices`."""
        update = self._update
        replicas = {peer: statuses for peer, statuses in self._connections.replicas.items() if peer not in self.absent}
        statuses = [status for statuses in replicas.values() for status in statuses]
        lacking = [it for it in statuses if it.workers and all(a.update_id != update.update_id for a in it.loras)]
        targets = [Target(status.header, worker) for status in lacking or statuses for worker in status.workers]
        senders = update.transfer.senders or 1
        carriers, unreached = self._carriers.choose(targets, self._transport, devices, self._deadline, senders)
        for peer, its in replicas.items():
            errors = [unreached[it.header.incarnation] for it in its if it.header.incarnation in unreached]
            if errors and (len(errors) == len(its) or not self._min_replicas):
                self.absent[peer] = errors[0]
        self._require_enough()
        started = (it.header.incarnation for it in statuses if it.started)
        update.transfer.incarnations.extend(it for it in started if it not in unreached)
        return carriers

    def _require_enough(self) -> None:
        count = sum(len(statuses) for peer, statuses in self._connections.replicas.items() if peer not in self.absent)
        require_enough(count, self._min_replicas, list(self.absent.values()))
