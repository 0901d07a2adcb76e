"""Tells which of two states came later, where their versions cannot: after a rewind, or an adapter's removal.

A new gateway has not seen either happen. But a replica remembers its updates, and one that applied an update and now
holds something else shows that this update is past.
"""

from __future__ import annotations

from collections.abc import Mapping

from omnictl.deadline import Deadline
from omnictl.fanout import Peer, call_each
from omnictl.v1.engine_service_pb2 import GetStatusRequest, ReplicaStatus
from omnictl.v1.weight_service_pb2 import UPDATE_STATE_COMMITTED, GetUpdateRequest
from omnictl_gateway.record import Edition, Successors, editions

_ANSWER_SECONDS = 10.0


def successors(statuses: Mapping[Peer, ReplicaStatus], current: Mapping[str, Edition]) -> Successors:
    """What has replaced each edition, as far as any replica shows it. If they all agree, none is called."""
    held = {peer: editions(status) for peer, status in statuses.items()}
    deadline = Deadline(_ANSWER_SECONDS)
    found: Successors = {}
    for key, edition in dict.fromkeys(item for some in (current, *held.values()) for item in some.items()):
        others = [peer for peer, own in held.items() if own.get(key) != edition]
        replies, _ = call_each(others, "GetUpdate", GetUpdateRequest(update_id=edition.update_id), deadline)
        applied = [peer for peer, reply in replies.items() if reply.replicas[0].state == UPDATE_STATE_COMMITTED]
        # Their statuses are read again, since one may have applied the update only a moment ago.
        replies, _ = call_each(applied, "GetStatus", GetStatusRequest(), deadline)
        later = [
            editions(reply.replicas[0]).get(key)
            for peer, reply in replies.items()
            if reply.replicas[0].header.incarnation == statuses[peer].header.incarnation
        ]
        if later := [it for it in later if it != edition]:
            found[key, edition] = max(later, key=lambda it: it.version if it else -1)
    return found
