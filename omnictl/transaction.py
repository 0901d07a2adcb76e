"""One update on many replicas, from the writer's side: prepare all, commit all, release all."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, from_failure, located
from omnictl.fanout import Calls, Peer, call_each, combined
from omnictl.v1 import weight_service_pb2 as pb

LEASE_SECONDS = 15.0
#: For what must be done even when the call's own deadline has passed.
_WIND_UP_SECONDS = 10.0
#: What a writer that relies on an old status may be told: the replica is not as it knew it.
OUTDATED = (Reason.MANIFEST_UNKNOWN, Reason.NO_TRANSPORT)
_APPLIED = (pb.UPDATE_STATE_HELD, pb.UPDATE_STATE_COMMITTED)


class Transaction:
    """Call `start_prepare`, `prepared`, `start_commit` and `committed`, or `abort` after any of them.

    Meanwhile, call `renew` every few seconds from any thread. Afterwards, deliver `missed`.
    """

    def __init__(
        self, peers: Sequence[Peer], update: pb.Update, min_replicas: int = 0, absent: Mapping[Peer, Error] = {}
    ) -> None:
        """`absent` has the peers that are known to fail, and are not asked."""
        update.update_id = update.update_id or uuid.uuid4().hex
        self.update = update
        self.lease = pb.Lease(update_id=update.update_id, lease_id=uuid.uuid4().hex)
        #: The peers that have dropped out, and what each of the others last said for its replicas.
        self.errors: dict[Peer, Error] = dict(absent)
        self.statuses: dict[Peer, list[pb.UpdateStatus]] = {}
        #: Replicas that a gateway has dropped, and will bring up to date itself.
        self.dropped: dict[str, Error] = {}
        #: What to tell each peer that the others left behind, until it has answered.
        self.missed: dict[Peer, pb.AbortUpdateRequest] = {}
        self._peers, self._min_replicas = list(peers), min_replicas
        self._asked = [peer for peer in peers if peer not in absent]
        self._calls: Calls | None = None
        self._renewals: Calls | None = None
        self._over = False

    def agree(self, behind: Mapping[Peer, Sequence[str]], deadline: Deadline) -> None:
        """Where several processes share the update, they settle its terms here, before anything is sent."""

    def start_prepare(self, deadline: Deadline) -> None:
        request = pb.PrepareUpdateRequest(
            update=self.update,
            lease_id=self.lease.lease_id,
            lease_seconds=LEASE_SECONDS,
            min_replicas=share_of(self._min_replicas, self._peers),
        )
        self._calls = Calls(self._asked, "PrepareUpdate", request, deadline)

    def prepared(self) -> None:
        self._collect(stop_at_error=not self._min_replicas)
        self._require_enough()

    def outdated(self) -> bool:
        """Whether a replica dropped out only because the writer's knowledge of it was out of date."""
        return any(it.reason in OUTDATED for it in self.left_out().values())

    def left_out(self) -> dict[str, Error]:
        """Why each replica has dropped out, by its address."""
        return {peer.name: error for peer, error in self.errors.items()} | self.dropped

    def proceed(self) -> None:
        """Where several processes share the update, the others learn here that this try is the one to commit."""

    def start_commit(self, deadline: Deadline) -> None:
        statuses = self._all_statuses()
        # A retry must give the rest the version that some already have.
        version = max(it.version for it in [it for it in statuses if it.state in _APPLIED] or statuses)
        request = pb.CommitUpdateRequest(lease=self.lease, hold=len(statuses) > 1 or bool(self.errors), version=version)
        if measures := [it for it in statuses if it.HasField("lineage")]:
            request.lineage = max(measures, key=lambda it: (it.state in _APPLIED, it.header.version)).lineage
        self._calls = Calls(list(self.statuses), "CommitUpdate", request, deadline)

    def awaiting(self, replicas: Mapping[Peer, Sequence[str]]) -> set[str]:
        """Of the incarnations behind each peer, those whose open call may still want tensors."""
        if self._calls and not self.statuses and not self._min_replicas and self._calls.outcomes(seconds=0)[1]:
            self.prepared()  # raises, as one failed prepare aborts all
        waiting = self._calls.open() if self._calls else []
        done = {it.header.incarnation for it in self._all_statuses() if it.state in _APPLIED}
        # A gateway's call stays open while any of its replicas' does. It names those that have failed when it renews.
        renewed = self._renewals.outcomes(seconds=0)[0].values() if self._renewals else ()
        done |= {it.header.incarnation for reply in renewed for it in reply.replicas if it.HasField("failure")}
        ready = {it.header.incarnation for it in self._all_statuses()}
        return {it for peer in waiting for it in replicas.get(peer, ()) if it in ready or not ready} - done

    def committed(self) -> list[pb.UpdateStatus]:
        """Releases those that have applied the update, even when they are too few and this raises."""
        self._collect()
        self._wind_up()
        self._require_enough()
        return self._all_statuses()

    def abort(self) -> None:
        """Never raises. A replica that it cannot reach does the same when the lease lapses."""
        if self._over:
            return
        deadline = Deadline(_WIND_UP_SECONDS)
        reachable = [peer for peer in self._asked if not self._is_gone(peer)]
        call_each(reachable, "AbortUpdate", pb.AbortUpdateRequest(lease=self.lease), deadline)
        if self._calls:  # once these have ended, the lease is free for the caller's next try
            self._collect(seconds=deadline.left())
        self._wind_up()

    def renew(self) -> None:
        if not self._over:
            peers = [peer for peer in self._asked if peer not in self.errors]
            request = pb.RenewLeaseRequest(lease=self.lease)
            self._renewals = Calls(peers, "RenewLease", request, Deadline(LEASE_SECONDS))

    def _collect(self, stop_at_error: bool = False, seconds: float | None = None) -> None:
        assert self._calls is not None
        replies, errors = self._calls.outcomes(stop_at_error=stop_at_error, seconds=seconds)
        self.errors |= errors
        for peer in errors:
            self.statuses.pop(peer, None)
        for peer, reply in replies.items():
            self._note(peer, reply.replicas)

    def _note(self, peer: Peer, statuses: Sequence[pb.UpdateStatus]) -> None:
        self.statuses[peer] = [it for it in statuses if not it.HasField("failure")]
        for it in statuses:
            if it.HasField("failure"):
                self.dropped[it.header.replica] = located(from_failure(it.failure), it.header.replica)

    def _wind_up(self) -> None:
        """Those that are left behind hear of it before the others serve again, if they can be reached."""
        self._over, deadline = True, Deadline(_WIND_UP_SECONDS)
        applied = {peer: done for peer, its in self.statuses.items() if (done := _applied(its))}
        if applied and (behind := [peer for peer in self._peers if peer not in applied]):
            request = pb.AbortUpdateRequest(lease=self.lease, missed=self.update)
            request.missed.version = next(iter(applied.values()))[0].version
            told, _ = call_each([it for it in behind if not self._is_gone(it)], "AbortUpdate", request, Deadline(2))
            self.missed = {peer: request for peer in behind if peer not in told}
        elif failed := [peer for peer in self._asked if peer in self.errors and not self._is_gone(peer)]:
            call_each(failed, "AbortUpdate", pb.AbortUpdateRequest(lease=self.lease), Deadline(2))
        held = [peer for peer, its in applied.items() if any(it.state == pb.UPDATE_STATE_HELD for it in its)]
        # One that does not answer has the update all the same, and resumes when the lease lapses.
        replies, _ = call_each(held, "ReleaseUpdate", pb.ReleaseUpdateRequest(lease=self.lease), deadline)
        for peer, reply in replies.items():
            self._note(peer, reply.replicas)

    def _require_enough(self) -> None:
        errors = [*self.errors.values(), *self.dropped.values()]
        require_enough(len(self._all_statuses()), self._min_replicas, errors)

    def _all_statuses(self) -> list[pb.UpdateStatus]:
        return [status for statuses in self.statuses.values() for status in statuses]

    def _is_gone(self, peer: Peer) -> bool:
        return peer in self.errors and self.errors[peer].reason == Reason.UNREACHABLE


def share_of(min_replicas: int, peers: Sequence[Peer]) -> int:
    """What to ask of each peer, since any may be a gateway with many replicas."""
    return min_replicas if len(peers) == 1 else min(min_replicas, 1)


def require_enough(count: int, min_replicas: int, errors: Sequence[Error]) -> None:
    if errors and not 0 < min_replicas <= count:
        raise combined(errors)
    if count < max(min_replicas, 1):
        raise Error(Reason.NOT_READY, f"the update needs {max(min_replicas, 1)} replicas, and the fleet has {count}")


def _applied(statuses: Sequence[pb.UpdateStatus]) -> list[pb.UpdateStatus]:
    return [status for status in statuses if status.state in _APPLIED]
