"""An update's steps, each passed on to every replica. The writer's lease is theirs: the gateway holds none."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, to_failure
from omnictl.fanout import Calls, Peer, call_each, combined
from omnictl.transaction import require_enough
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.engine_service_pb2 import ReplicaStatus
from omnictl_gateway.overview import Overview
from omnictl_gateway.record import WEIGHTS

_APPLIED = (pb.UPDATE_STATE_HELD, pb.UPDATE_STATE_COMMITTED)
_WIND_UP_SECONDS, _RENEW_SECONDS = 10.0, 2.0
_REMEMBERED = 16


@dataclasses.dataclass
class _Attempt:
    """Without this, as after a restart, a step goes to every replica, and those that were left out refuse it."""

    update: pb.Update | None
    #: Who still takes part, and what each last said.
    statuses: dict[Peer, pb.UpdateStatus]
    version: int | None = None
    #: Those that had the adapter already, and are not asked.
    done: dict[Peer, pb.UpdateStatus] = dataclasses.field(default_factory=dict)


class Updates:
    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        self._attempts: dict[tuple[str, str], _Attempt] = {}
        #: The step that each lease is in the middle of.
        self._open: dict[tuple[str, str], Calls] = {}
        self._lock = threading.Lock()

    def plan(self, request: pb.PlanUpdateRequest, deadline: Deadline) -> list[pb.UpdatePlan]:
        self._overview.survey(deadline)
        peers, errors = self._overview.peers()
        plans, refusals = call_each(peers, "PlanUpdate", request, deadline)
        require_enough(len(plans), request.min_replicas, [*errors.values(), *refusals.values()])
        return [plan for reply in plans.values() for plan in reply.replicas]

    def prepare(self, request: pb.PrepareUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        update, overview = request.update, self._overview
        update.update_id = update.update_id or uuid.uuid4().hex
        lease = pb.Lease(update_id=update.update_id, lease_id=request.lease_id)
        with overview.writing(deadline):
            version, known = self._version(update), overview.status_of()
            peers, errors = overview.peers()
            errors |= overview.uncompared()
            done = _having(update, {peer: known[peer] for peer in peers if peer in known and peer not in errors})
            peers = [peer for peer in peers if peer in known and peer not in errors and peer not in done]
            require_enough(len(peers) + len(done), request.min_replicas, list(errors.values()))
            with self._calling(peers, "PrepareUpdate", request, lease, deadline) as calls:
                statuses, refusals = _split(*calls.outcomes(stop_at_error=not request.min_replicas))
        errors |= refusals
        for peer in [it for it in statuses if statuses[it].header.incarnation != known[it].header.incarnation]:
            errors[peer] = Error(Reason.NOT_READY, f"{peer.name}: it has just restarted; retry")
            del statuses[peer]
        try:
            require_enough(len(statuses) + len(done) if statuses else 0, request.min_replicas, list(errors.values()))
        except Error:
            _abort(peers, pb.AbortUpdateRequest(lease=lease), errors)
            calls.outcomes(seconds=_WIND_UP_SECONDS)  # once these have ended, the lease is free for the next try
            raise
        _abort([peer for peer in peers if peer in errors], pb.AbortUpdateRequest(lease=lease), errors)
        applied = [it.version for it in statuses.values() if it.state in _APPLIED]
        version = max(applied or [version, *(it.version for it in statuses.values())])
        for status in statuses.values():
            status.version = version
        with self._lock:
            self._attempts[lease.update_id, lease.lease_id] = _Attempt(update, statuses, version, done)
            if len(self._attempts) > _REMEMBERED:
                del self._attempts[next(iter(self._attempts))]
        return [*statuses.values(), *done.values(), *self._failures(lease, errors)]

    def commit(self, request: pb.CommitUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        attempt, lease = self._attempt(request.lease, deadline), request.lease
        hold = pb.CommitUpdateRequest(lease=lease, hold=True)
        if (version := request.version if request.HasField("version") else attempt.version) is not None:
            hold.version = version
        if request.HasField("lineage"):
            hold.lineage = request.lineage
        self._overview.record.committed = lease.update_id
        with self._calling(attempt.statuses, "CommitUpdate", hold, lease, deadline) as calls:
            applied, errors = _split(*calls.outcomes())
        if not applied:
            raise combined(errors.values())
        attempt.statuses, applied = applied, applied | attempt.done
        if attempt.update is not None:  # before the others serve again
            missed = pb.AbortUpdateRequest(lease=lease, missed=attempt.update)
            missed.missed.version = next(iter(applied.values())).version
            _abort([peer for peer in self._overview.peers()[0] if peer not in applied], missed, errors)
        statuses = list(applied.values()) if request.hold else self.release(lease, Deadline(_WIND_UP_SECONDS))
        return [*statuses, *self._failures(lease, errors)]

    def release(self, lease: pb.Lease, deadline: Deadline) -> list[pb.UpdateStatus]:
        """One that does not answer has the update all the same, and resumes when the lease lapses."""
        attempt, request = self._attempt(lease, deadline), pb.ReleaseUpdateRequest(lease=lease)
        released, errors = _split(*call_each(attempt.statuses, "ReleaseUpdate", request, deadline))
        applied = [it for it in (attempt.statuses | released | attempt.done).values() if it.state in _APPLIED]
        if not applied:
            raise combined(errors.values())
        with contextlib.suppress(Error):  # so that the version is on record, even if every replica dies now
            self._overview.survey(deadline)
        return applied

    def abort(self, request: pb.AbortUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        return self._any("AbortUpdate", request, deadline)

    def renew(self, request: pb.RenewLeaseRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        """Also names those that have failed in the open step, so that a sender stops waiting for them."""
        statuses = self._any("RenewLease", request, Deadline(deadline.left(_RENEW_SECONDS)))
        calls = self._open.get((request.lease.update_id, request.lease.lease_id))
        return [*statuses, *self._failures(request.lease, calls.outcomes(seconds=0)[1] if calls else {})]

    def get(self, request: pb.GetUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        self._overview.survey(deadline)
        return self._any("GetUpdate", request, deadline)

    @contextlib.contextmanager
    def _calling(
        self, peers: Iterable[Peer], method: str, request: Any, lease: pb.Lease, deadline: Deadline
    ) -> Iterator[Calls]:
        key = lease.update_id, lease.lease_id
        self._open[key] = calls = Calls(peers, method, request, deadline)
        try:
            yield calls
        finally:
            self._open.pop(key, None)

    def _any(self, method: str, request: Any, deadline: Deadline) -> list[pb.UpdateStatus]:
        """The replies of those that know the update."""
        if not self._overview.statuses:
            self._overview.survey(deadline)
        peers, silent = self._overview.peers()
        statuses, errors = _split(*call_each(peers, method, request, deadline))
        if not statuses:
            raise combined((errors | silent).values())
        return list(statuses.values())

    def _attempt(self, lease: pb.Lease, deadline: Deadline) -> _Attempt:
        if attempt := self._attempts.get((lease.update_id, lease.lease_id)):
            return attempt
        self._overview.survey(deadline)
        peers, silent = self._overview.peers()
        request = pb.GetUpdateRequest(update_id=lease.update_id)
        statuses, errors = _split(*call_each(peers, "GetUpdate", request, deadline))
        if not statuses:
            raise combined((errors | silent).values())
        return _Attempt(None, statuses, max(it.version for it in statuses.values()))

    def _version(self, update: pb.Update) -> int:
        """The least that it may have. The replicas cannot tell when all those that were up to date are gone."""
        current = self._overview.record.current.get(update.lora.name or WEIGHTS)
        if current and current.update_id == update.update_id:
            return current.version
        if not update.HasField("version"):
            return current.version + 1 if current else 0
        if current and update.version <= current.version and not update.rewind:
            raise Error(
                Reason.STALE_VERSION,
                f"version {update.version} is not above the fleet's {current.version}; leave it out, "
                "or pass rewind=True to go back",
            )
        return update.version

    def _failures(self, lease: pb.Lease, errors: Mapping[Peer, Error]) -> list[pb.UpdateStatus]:
        known, failures = self._overview.status_of(), []
        for peer, error in errors.items():
            status = pb.UpdateStatus(update_id=lease.update_id, failure=to_failure(error))
            if peer in known:
                status.header.CopyFrom(known[peer].header)
            status.header.replica = status.header.replica or peer.name
            failures.append(status)
        return failures


def _having(update: pb.Update, statuses: Mapping[Peer, ReplicaStatus]) -> dict[Peer, pb.UpdateStatus]:
    """When an adapter is sent again for late joiners, the others. They may long have forgotten its update's id."""
    having = {
        peer: pb.UpdateStatus(
            header=status.header, update_id=it.update_id, state=pb.UPDATE_STATE_COMMITTED, version=it.version
        )
        for peer, status in statuses.items()
        for it in status.loras
        if it.update_id == update.update_id
    }
    return having if len(having) < len(statuses) else {}


def _split(replies: dict[Peer, Any], errors: dict[Peer, Error]) -> tuple[dict[Peer, Any], dict[Peer, Error]]:
    """A replica's reply has one entry."""
    return {peer: reply.replicas[0] for peer, reply in replies.items()}, errors


def _abort(peers: Iterable[Peer], request: pb.AbortUpdateRequest, errors: Mapping[Peer, Error]) -> None:
    reachable = [peer for peer in peers if peer not in errors or errors[peer].reason != Reason.UNREACHABLE]
    call_each(reachable, "AbortUpdate", request, Deadline(_RENEW_SECONDS))
