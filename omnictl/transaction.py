"""One update on many replicas, from the writer's side: prepare all, drain all, commit all, release all.

A client runs it over its replicas and gateways, and a gateway over its replicas.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from omnictl import manifest as manifests
from omnictl import record as records
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, from_failure, located
from omnictl.fanout import Call, Calls, Peer, combined
from omnictl.internal.v1.member_pb2 import Record, Terms
from omnictl.ledger import Ledger, Report
from omnictl.rpc import stubs
from omnictl.rpc.stubs import Reply, Request, Rpc
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import IN_FLIGHT_ABORT, IN_FLIGHT_KEEP, TensorSpec

LEASE_SECONDS = 15.0
#: The errors which tell a writer that a replica has changed since the writer last read its status.
OUTDATED = (Reason.MANIFEST_UNKNOWN, Reason.NO_TRANSPORT)
APPLIED = (pb.UPDATE_STATE_HELD, pb.UPDATE_STATE_COMMITTED)
#: The time for a release or an abort, which must be sent even when the call's own deadline has passed.
_WIND_UP_SECONDS = 10.0
#: The time for telling a replica that it has been left behind.
_TELL_SECONDS = 2.0
#: How long enough drained replicas wait for the rest: by default, and at the least.
_DEFAULT_GRACE = 10.0
_LEAST_GRACE = 1.0


class Transaction:
    """One attempt at one update of a fleet.

    Call `start_prepare`, `prepared`, `start_commit` and `committed`, or `abort` after any of them.

    Meanwhile, call `renew` every few seconds from any thread.
    """

    def __init__(
        self,
        peers: Sequence[Peer],
        update: pb.Update,
        min_replicas: int = 0,
        absent: Mapping[Peer, Error] = {},
        ledger: Ledger | None = None,
    ) -> None:
        """`absent` has the peers that are known to fail, and are not asked."""
        update.update_id = update.update_id or uuid.uuid4().hex
        self.update = update
        self.ledger = ledger or Ledger(len(peers))
        self.lease = pb.Lease(update_id=update.update_id, lease_id=uuid.uuid4().hex)
        #: The peers that have dropped out, and what each of the others last said for its replicas.
        self.errors: dict[Peer, Error] = dict(absent)
        self.statuses: dict[Peer, list[pb.UpdateStatus]] = {}
        #: Replicas that a gateway has dropped, and will bring up to date itself.
        self.dropped: dict[str, Error] = {}
        #: The version that the update makes. It is known once the update is prepared.
        self.version = 0
        #: What to tell each peer that the others left behind and that has not answered.
        self.missed: dict[Peer, pb.AbortUpdateRequest] = {}
        #: Whether the replicas have answered the commit.
        self.has_written = False
        self._peers = list(peers)
        self._min_replicas = min_replicas
        self._asked = [peer for peer in peers if peer not in absent]
        #: The calls of the current step.
        self._calls: Calls | None = None
        self._renewals: Calls | None = None
        self._deadline = Deadline(0)
        #: Ends once the ledger has what became of the commit.
        self._turn: Call[None] = Call()
        self._seen = self.ledger.record, self.ledger.confirmed
        #: Each replica's copy of the record, by incarnation. A gateway gives none.
        self._reports: dict[str, Report] = {}
        #: The content's digest, if the update id has been applied before.
        self._digest = 0
        self._drained = self._has_turn = self._committing = False
        #: Whether the update has been released or aborted.
        self.over = False

    # The steps

    def start_prepare(self, deadline: Deadline, lease_seconds: float | None = None) -> None:
        request = pb.PrepareUpdateRequest(
            update=self.update,
            lease_id=self.lease.lease_id,
            lease_seconds=LEASE_SECONDS if lease_seconds is None else lease_seconds,
            min_replicas=share_of(self._min_replicas, self._peers),
            keeps_record=True,
        )
        self._seen = self.ledger.record, self.ledger.confirmed
        self._calls = Calls(self._asked, stubs.PrepareUpdate, request, deadline)
        self._deadline = deadline

    def prepared(self) -> None:
        """Waits for the prepares, and settles the version. Raises if too few replicas are prepared."""
        self._collect_enough(lambda _late: math.inf, "it was not prepared in time")
        if reused := [error for error in self.left_out().values() if error.reason == Reason.UPDATE_ID_REUSED]:
            raise combined(reused)
        self._require_enough()
        self._read_reports()
        self.ledger.learn(self._reports, self._seen)
        self._check_superseded()
        self._check_base()
        self._settle_version(self.ledger.record)
        self.ledger.sent.append(self.update.update_id)

    @property
    def repeats(self) -> bool:
        """Whether the id has been applied before, so that the owner of the tensors must call `check_repeat`."""
        return bool(self._digest) and self.update.HasField("transfer") and not self.update.HasField("lora")

    def check_repeat(self, tensors: Sequence[TensorSpec], digests: bytes) -> None:
        if manifests.content(manifests.content_keys(tensors), digests) != self._digest:
            raise manifests.reused_id(self.update.update_id, "with other tensors or values")

    def needs_tensors(self) -> bool:
        return any(status.state not in APPLIED for status in self.taking_part())

    def drain(self, deadline: Deadline) -> None:
        """Closes every gate and writes nothing, so that a failure here leaves every replica as it was."""
        if self._drained:
            return
        self._start(stubs.DrainUpdate, pb.DrainUpdateRequest(lease=self.lease), deadline)
        self._collect_enough(self._grace, "its requests outlasted `grace`; allow longer, or pass in_flight=abort")
        self._require_enough()
        self._drained = True

    def take_turn(self, deadline: Deadline) -> None:
        """Waits for the turn to commit an adapter. Call it once drained.

        Updates of different adapters overlap until here, and change the record one after another. Only one peer gives
        the turn, so no two writers wait for each other. That peer also gives its latest record.
        """
        while not self._has_turn:
            statuses = {peer: replicas for peer, replicas in self.statuses.items() if replicas}
            first = min(statuses, key=lambda peer: min(status.header.incarnation for status in statuses[peer]))
            self._start(stubs.DrainUpdate, pb.DrainUpdateRequest(lease=self.lease, take_turn=True), deadline, [first])
            self._collect()
            self._require_enough()
            self._has_turn = first in self.statuses
            prepared_with = self._reports
            self._read_reports()
            if self._reports != prepared_with:
                self.ledger.learn(self._reports, self._seen)

    def start_commit(self, deadline: Deadline, *, hold: bool = False) -> None:
        self._require_enough()
        together = hold or len(self.taking_part()) > 1 or bool(self.errors or self.dropped)
        if together:  # a lone replica drains in its commit, which saves two calls
            self.drain(deadline)
            if self.update.HasField("lora") and (self._reports or len(self._peers) > 1):  # a gateway takes its own
                self.take_turn(deadline)
                self.ledger.await_turn(self._turn, deadline)
        base = self.ledger.record
        self._settle_version(base)
        request = pb.CommitUpdateRequest(lease=self.lease, hold=together, version=self.version)
        if self._reports and not self._is_done_everywhere(base):
            newest = max(report.record.stamp.serial for report in self._reports.values())
            stamp = records.next_stamp(base, self.update.update_id, self.ledger.width, newest)
            request.terms = Terms(base=base, stamp=stamp, digest=self._digest).SerializeToString()
        self._committing = True
        self._start(stubs.CommitUpdate, request, deadline)

    def committed(self) -> list[pb.UpdateStatus]:
        """Waits for the commits, and releases the replicas that have applied the update.

        It releases them even when they are too few, and then raises.
        """
        self.written()
        self.release()
        self._require_enough()
        return self.taking_part()

    def written(self, limit: Deadline | None = None) -> list[pb.UpdateStatus]:
        """Waits for the commits. Replicas that are left behind hear of that before the others serve again."""
        self._collect()
        self.has_written = True
        self._tell_others(limit)
        self._turn.settle()
        return self.taking_part()

    def release(self, limit: Deadline | None = None) -> list[pb.UpdateStatus]:
        """Opens the gates.

        A replica that does not answer has the update all the same, and resumes when the lease lapses.
        """
        self.over = True
        held = [
            peer
            for peer, statuses in self.statuses.items()
            if any(status.state == pb.UPDATE_STATE_HELD for status in statuses)
        ]
        replies = self._wind_up(held, stubs.ReleaseUpdate, pb.ReleaseUpdateRequest(lease=self.lease), limit)
        for peer, reply in replies.items():
            self._note(peer, reply.replicas)
        return self.taking_part()

    def abort(self, limit: Deadline | None = None) -> None:
        """Gives the update up, and never raises. A replica that it cannot reach aborts when the lease lapses.

        `limit` is for a gateway, whose caller should get the error that names the replica before it gives up.
        """
        if self.over:
            return
        self.over = True
        try:
            self._abort(limit)
        finally:
            self._turn.settle()

    def _abort(self, limit: Deadline | None) -> None:
        seconds = _TELL_SECONDS if self._has_overrun() else _WIND_UP_SECONDS
        patience = Deadline(limit.left(seconds) if limit else seconds)
        self._wind_up(
            self._reachable(self._asked), stubs.AbortUpdate, pb.AbortUpdateRequest(lease=self.lease), patience
        )
        if self._calls:  # once these have ended, the lease is free for the caller's next try
            self._collect(seconds=patience.left())
        if self._committing:
            self._tell_others(limit)

    def renew(self) -> None:
        if not self.over:
            peers = [peer for peer in self._asked if peer not in self.errors]
            request = pb.RenewLeaseRequest(lease=self.lease)
            self._renewals = Calls(peers, stubs.RenewLease, request, Deadline(LEASE_SECONDS))

    def resume(self, lease: pb.Lease, statuses: Mapping[Peer, pb.UpdateStatus]) -> None:
        """Takes over an update that an earlier process prepared. Only its id and version are known."""
        self.lease = lease
        self.statuses = {peer: [status] for peer, status in statuses.items() if not status.HasField("failure")}
        if not self.statuses:
            raise combined(located(from_failure(status.failure), peer.name) for peer, status in statuses.items())
        self._read_reports()
        self.version = max(status.version for status in self.taking_part())
        self.update.version = self.version
        self.update.rewind = True

    # What the sender of the tensors asks

    def taking_part(self) -> list[pb.UpdateStatus]:
        return [status for statuses in list(self.statuses.values()) for status in statuses]

    def outdated(self) -> bool:
        """Whether a replica dropped out only because the writer's knowledge of it was out of date."""
        return any(error.reason in OUTDATED for error in self.left_out().values())

    def left_out(self) -> dict[str, Error]:
        """Why each replica has dropped out, by its address."""
        return {peer.name: error for peer, error in self.errors.items()} | self.dropped

    def failures(self) -> dict[Peer, Error]:
        """The peers that have dropped out, including those that have failed in the open step."""
        return self.errors | (self._calls.outcomes(seconds=0)[1] if self._calls else {})

    def awaiting(self, replicas: Mapping[Peer, Sequence[str]]) -> set[str]:
        """Of the incarnations behind each peer, those whose open call may still want tensors."""
        if self._calls and not self.statuses and not self._min_replicas and self._calls.failed():
            self.prepared()  # raises, as one failed prepare aborts all
        waiting = [peer for peer in self._calls.open() if peer not in self.errors] if self._calls else []
        statuses = self.taking_part()
        done = {status.header.incarnation for status in statuses if status.state in APPLIED}
        # A gateway's call stays open while any of its replicas' does. It names those that have failed when it renews.
        renewed = self._renewals.outcomes(seconds=0)[0].values() if self._renewals else ()
        done |= {
            status.header.incarnation for reply in renewed for status in reply.replicas if status.HasField("failure")
        }
        ready = {status.header.incarnation for status in statuses}
        return {name for peer in waiting for name in replicas.get(peer, ()) if name in ready or not ready} - done

    # The rules

    def _read_reports(self) -> None:
        self._reports = {
            status.header.incarnation: Report(records.parse(Record, status.record), not status.stale)
            for status in self.taking_part()
            if status.record
        }

    def _settle_version(self, record: Record) -> None:
        """Chooses the update's version. A gateway has done so for its own replicas, whose statuses have no record."""
        update, statuses = self.update, self.taking_part()
        ours = records.current(record, update)
        applied = next((status for status in statuses if status.state in APPLIED), None)
        if self._reports and ours.update_id == update.update_id:  # a retry, for those that missed it
            self.version = ours.version
            self._digest = records.digest_of(record, update) or (applied.digest if applied else 0)
            return
        asked = update.version if update.HasField("version") else None
        if applied:
            asked, self._digest = applied.version, applied.digest
        versions = [status.version for status in statuses if not status.record]
        if self._reports and not self._is_done_everywhere(record):
            # Until it has written, a connection cannot tell which replicas are the odd ones, so no version may fall.
            known = [record] if self.ledger.in_charge else [report.record for report in self._reports.values()]
            present = [records.current(known_record, update) for known_record in known]
            highest = max(
                (held.version for held in present if held.update_id not in ("", update.update_id)), default=None
            )
            versions.append(records.version_after(highest, update, asked))
        self.version = applied.version if applied else max(versions)

    def _is_done_everywhere(self, record: Record) -> bool:
        """Whether every replica has had this update, and has since gone on with the fleet."""
        return not self.needs_tensors() and all(
            holds and theirs.stamp.serial == record.stamp.serial for theirs, holds in self._reports.values()
        )

    def _check_superseded(self) -> None:
        """Refuses an update id whose update has been applied and since replaced, unless this is a late retry.

        A retry that comes late is told what became of its update. Anyone else would take that for the weights.
        """
        gone = [status for status in self.taking_part() if status.state in APPLIED and status.superseded]
        is_retry = self.ledger.gateway or self.update.update_id in self.ledger.sent
        if gone and not (is_retry and self._is_done_everywhere(self.ledger.record)):
            raise manifests.reused_id(self.update.update_id, f"as version {gone[0].version}, and has been replaced")

    def _check_base(self) -> None:
        """Refuses an adapter whose base weights no replica holds. A gateway checks this for its own replicas."""
        parts, reports = self.ledger.record.parts, self._reports.values()
        if not (self.update.HasField("lora") and parts and len(reports) == len(self.taking_part())):
            return
        if not any(holds and records.serials(record.parts) == records.serials(parts) for record, holds in reports):
            raise Error(
                Reason.NOT_READY,
                f"no replica that answers holds version {self.ledger.record.version} of the weights any more, as "
                "after a restart; send the weights, and then the adapter",
            )

    def _grace(self, draining: Sequence[Peer]) -> float:
        """How long enough drained replicas wait for those that are still `draining`.

        A replica that is out of service already is not worth keeping the others waiting.
        """
        if all(status.behind for peer in draining for status in self.statuses[peer]):
            return _LEAST_GRACE
        if self.update.in_flight in (IN_FLIGHT_ABORT, IN_FLIGHT_KEEP):
            return self.update.grace_seconds + _DEFAULT_GRACE
        return max(self.update.grace_seconds, _LEAST_GRACE) if self.update.HasField("grace_seconds") else _DEFAULT_GRACE

    def _tell_others(self, limit: Deadline | None) -> None:
        """Records the update if any replica has applied it, and ends the lease of those that have not."""
        applied = {
            peer: statuses
            for peer, statuses in self.statuses.items()
            if any(status.state in APPLIED for status in statuses)
        }
        others = [peer for peer in self._peers if peer not in applied]
        request = pb.AbortUpdateRequest(lease=self.lease)
        made = {
            peer: records.parse(Record, statuses[0].record) for peer, statuses in applied.items() if statuses[0].record
        }
        made = {peer: record for peer, record in made.items() if record.stamp.update_id == self.update.update_id}
        if made:
            record = records.merged(list(made.values()))
            for peer in [peer for peer, theirs in made.items() if records.read_other_files(theirs, record)]:
                changed = f"{peer.name}: it read other files at {self.update.path} than the rest; load them again"
                self._drop(peer, Error(Reason.SOURCE_CHANGED, changed))
                others.append(peer)
            self.ledger.applied(record, (applied[peer][0].header.incarnation for peer in made if peer not in others))
            request.record = self.ledger.record.SerializeToString()
        if applied and others:
            request.missed.CopyFrom(self.update)
            request.missed.version = self.version
        due = self._reachable(others if applied else [peer for peer in others if peer in self._asked])
        told = self._wind_up(due, stubs.AbortUpdate, request, limit, _TELL_SECONDS)
        if applied:
            self.missed = {peer: request for peer in others if peer not in told}

    # Calls

    def _wind_up(
        self,
        peers: Sequence[Peer],
        method: Rpc[Request, Reply],
        request: Request,
        limit: Deadline | None,
        most: float = _WIND_UP_SECONDS,
    ) -> dict[Peer, Reply]:
        """Calls `peers`, and returns the replies that came. The calls go on after `limit`; only the wait ends."""
        if not peers:
            return {}
        return Calls(peers, method, request, Deadline(most)).outcomes(seconds=limit.left() if limit else None)[0]

    def _start(
        self, method: Rpc[Request, Any], request: Request, deadline: Deadline, peers: Sequence[Peer] = ()
    ) -> None:
        """Starts the next step on `peers`, or else on all that still take part."""
        if self._calls and any(peer not in self.errors for peer in self._calls.open()):
            raise Error(Reason.BUSY, f"update {self.update.update_id!r} is in another call; follow it with GetUpdate")
        self._calls = Calls(peers or list(self.statuses), method, request, deadline)
        self._deadline = deadline

    def _collect_enough(self, patience: Callable[[Sequence[Peer]], float], lateness: str) -> None:
        """Once `min_replicas` have answered, the rest get `patience`, and at most half of the time that is left."""
        calls = self._calls
        assert calls is not None
        if not self._min_replicas:
            return self._collect(stop_at_error=True)

        def answered() -> int:
            replies = calls.outcomes(seconds=0)[0].values()
            return sum(not status.HasField("failure") for reply in replies for status in reply.replicas)

        def decided() -> bool:
            # Before its first answer, any peer may be a gateway with many replicas.
            pending = sum(len(self.statuses[peer]) if self.statuses else math.inf for peer in calls.open())
            return not answered() < self._min_replicas <= answered() + pending

        calls.wait(enough=decided)
        if calls.open() and answered() >= self._min_replicas:
            calls.wait(min(patience(calls.open()), self._deadline.left() / 2))
            for peer in calls.open():
                self._drop(peer, Error(Reason.TIMEOUT, f"{peer.name}: {lateness}"))
        self._collect(seconds=0)

    def _collect(self, stop_at_error: bool = False, seconds: float | None = None) -> None:
        """Waits for the current step, and notes each peer's reply or error."""
        assert self._calls is not None
        replies, errors = self._calls.outcomes(stop_at_error=stop_at_error, seconds=seconds)
        for peer, error in errors.items():
            self._drop(peer, error)
        for peer, reply in replies.items():
            if peer not in self.errors:
                self._note(peer, reply.replicas)

    def _drop(self, peer: Peer, error: Error) -> None:
        self.errors = {**self.errors, peer: self.errors.get(peer, error)}
        self.statuses.pop(peer, None)

    def _note(self, peer: Peer, statuses: Sequence[pb.UpdateStatus]) -> None:
        self.statuses[peer] = [status for status in statuses if not status.HasField("failure")]
        for status in statuses:
            if status.HasField("failure"):
                self.dropped[status.header.replica] = located(from_failure(status.failure), status.header.replica)

    def _require_enough(self) -> None:
        errors = [*self.errors.values(), *self.dropped.values()]
        require_enough(len(self.taking_part()), self._min_replicas, errors)

    def _has_overrun(self) -> bool:
        """Whether a peer has let the deadline pass. It may be frozen, and the caller's time is up."""
        return any(error.reason == Reason.TIMEOUT for error in self.errors.values())

    def _reachable(self, peers: Sequence[Peer]) -> list[Peer]:
        return [peer for peer in peers if peer not in self.errors or self.errors[peer].reason != Reason.UNREACHABLE]


def share_of(min_replicas: int, peers: Sequence[Peer]) -> int:
    """The `min_replicas` to ask of each peer, since any may be a gateway with many replicas."""
    return min_replicas if len(peers) == 1 else min(min_replicas, 1)


def require_enough(count: int, min_replicas: int, errors: Sequence[Error]) -> None:
    """Raises unless `count` replicas are enough. With `min_replicas=0`, any error is too many."""
    if errors and not 0 < min_replicas <= count:
        raise combined(errors)
    if count < max(min_replicas, 1):
        raise Error(Reason.NOT_READY, f"the update needs {max(min_replicas, 1)} replicas, and the fleet has {count}")
