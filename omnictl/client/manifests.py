"""Asks the replicas about a manifest, and remembers their answers so that an unchanged one is not sent again."""

from __future__ import annotations

from typing import TYPE_CHECKING

from omnictl.client.connections import Connections
from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.fanout import Peer, call_enough, combined
from omnictl.manifest import REMEMBERED
from omnictl.recent import Recent
from omnictl.rpc import stubs
from omnictl.transaction import share_of
from omnictl.v1 import weight_service_pb2 as pb

if TYPE_CHECKING:
    from omnictl.owner.base import Manifest, Requirements
    from omnictl.sources.formats import Listing


class Manifests:
    """What one connection's replicas have said about manifests, and about the tensors that they hold."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        #: By fingerprint: the incarnations of the replicas that have accepted it, and what they said.
        self.accepted: Recent[bytes, tuple[frozenset[str], Requirements]] = Recent(REMEMBERED)
        #: By component: the tensors that the engines hold.
        self.names: dict[str, Listing] = {}

    def plan(
        self, manifest: Manifest, update: pb.Update, peers: list[Peer], min_replicas: int, deadline: Deadline
    ) -> tuple[Requirements, dict[Peer, Error]]:
        """Returns what the replicas require of a manifest's tensors, and the errors of the peers that refuse it."""
        from omnictl.owner.base import Requirements

        request = pb.PlanUpdateRequest(
            tensors=manifest.specs,
            component=update.component,
            partial=update.partial,
            min_replicas=share_of(min_replicas, self._connections.channels()),
            beginning=not manifest.whole,
        )
        replies, errors = call_enough(peers, stubs.PlanUpdate, request, deadline, min_replicas)
        plans = [plan for reply in replies.values() for plan in reply.replicas if plan.dtypes]
        answers = (plan.patchable or [False] * len(manifest.specs) for plan in plans)
        wanted = tuple(dict.fromkeys(tuple(plan.dtypes) for plan in plans))
        requirements = Requirements(manifest.fingerprint, wanted, list(map(all, zip(*answers, strict=True))))
        if manifest.whole:
            self.accepted[manifest.fingerprint] = frozenset(plan.header.incarnation for plan in plans), requirements
        return requirements, errors

    def list_names(self, component: str, deadline: Deadline) -> Listing:
        """Lists the tensors of the first engine that answers.

        Silent peers are asked last, since a frozen one would use up the caller's time.
        """
        from omnictl.sources.formats import Listing

        connections = self._connections
        errors = []
        if len(connections.channels()) > 1:
            connections.refresh(deadline)
        request = pb.DescribeWeightsRequest(component=component, any_replica=True)
        for channel in sorted(connections.channels(), key=lambda channel: channel in connections.absent):
            try:
                pages = channel.stream(stubs.DescribeWeights, request, deadline.left())
                self.names[component] = Listing.of(weight for page in pages for weight in page.weights)
                return self.names[component]
            except Error as error:
                errors.append(error)
        raise combined(errors)

    def forget(self) -> None:
        self.accepted = Recent(REMEMBERED)
        self.names = {}
