"""What the replicas have said about manifests, so that an unchanged one is not sent again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from omnictl import manifest as manifests
from omnictl.client.connections import Connections
from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.fanout import Peer, call_each, combined
from omnictl.transaction import share_of
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import TensorSpec


@dataclasses.dataclass
class Plan:
    specs: Sequence[TensorSpec]
    component: str
    fingerprint: bytes
    #: The dtypes that each replica expects, by its incarnation.
    dtypes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    #: Whether every replica that has been asked can take a delta of each tensor.
    patchable: list[bool] | None = None
    #: The distinct ones among `dtypes`.
    wanted: list[tuple[int, ...]] = dataclasses.field(default_factory=list)


class Plans:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._plans: list[Plan] = []
        self._names: dict[str, set[str]] = {}

    def plan(
        self, specs: Sequence[TensorSpec], update: pb.Update, min_replicas: int, deadline: Deadline, anew: bool
    ) -> tuple[Plan, dict[Peer, Error]]:
        """Also returns the peers that refuse it. `anew` asks all again, in case one has forgotten it."""
        plan, replicas = self._find(specs, update.component), self._connections.replicas
        present = {peer: [it.header.incarnation for it in its if it.started] for peer, its in replicas.items()}
        new = [peer for peer, incarnations in present.items() if anew or not plan.dtypes.keys() >= set(incarnations)]
        if not new:
            return plan, {}
        request = pb.PlanUpdateRequest(
            tensors=specs,
            component=update.component,
            partial=update.partial,
            min_replicas=share_of(min_replicas, self._connections.channels()),
        )
        replies, errors = call_each(new, "PlanUpdate", request, deadline)
        dtypes = plan.dtypes | {
            it.header.incarnation: tuple(it.dtypes) for reply in replies.values() for it in reply.replicas if it.dtypes
        }
        plan.dtypes = {it: dtypes[it] for incarnations in present.values() for it in incarnations if it in dtypes}
        for answer in (it.patchable for reply in replies.values() for it in reply.replicas if it.dtypes):
            answers = zip(plan.patchable or [True] * len(specs), answer or [False] * len(specs), strict=True)
            plan.patchable = [before and now for before, now in answers]
        plan.wanted = list(dict.fromkeys(plan.dtypes.values()))
        return plan, errors

    def names(self, component: str, deadline: Deadline) -> set[str]:
        """The tensors that the engines hold, as the first to answer lists them."""
        errors = []
        for channel in () if component in self._names else self._connections.channels():
            try:
                request = pb.DescribeWeightsRequest(component=component)
                pages = channel.stream("DescribeWeights", request, deadline.left())
                self._names[component] = {weight.spec.name for page in pages for weight in page.weights}
                break
            except Error as error:
                errors.append(error)
        if errors and component not in self._names:
            raise combined(errors)
        return self._names.get(component, set())

    def forget(self) -> None:
        self._plans, self._names = [], {}

    def _find(self, specs: Sequence[TensorSpec], component: str) -> Plan:
        plan = next((it for it in self._plans if it.specs is specs and it.component == component), None)
        if plan is None:
            fingerprint = manifests.fingerprint(specs, component)
            plan = next(
                (it for it in self._plans if it.fingerprint == fingerprint), Plan(specs, component, fingerprint)
            )
            plan.specs = specs
        self._plans = [plan, *(it for it in self._plans if it is not plan)][: manifests.REMEMBERED]
        return plan
