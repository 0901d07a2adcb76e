"""An update's steps at a gateway. Each is a step of a `Transaction` over the replicas, under the caller's lease."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omnictl import record as records
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, to_failure
from omnictl.fanout import Calls, Peer, call_each, call_enough, combined, no_answer
from omnictl.members import Members, split
from omnictl.rpc import stubs
from omnictl.rpc.stubs import Request, Rpc
from omnictl.transaction import APPLIED, LEASE_SECONDS, Transaction, require_enough
from omnictl.v1 import weight_service_pb2 as pb

_RENEW_SECONDS = 2.0
#: How many transactions that are over are remembered.
_REMEMBERED = 16
#: How many are remembered in all.
_MOST_OPEN = 256


class Updates:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._transactions: dict[tuple[str, str], Transaction] = {}

    def plan(self, request: pb.PlanUpdateRequest, deadline: Deadline) -> list[pb.UpdatePlan]:
        peers, silent = split(self._members.survey(deadline))
        plans, refusals = call_enough(peers, stubs.PlanUpdate, request, deadline, request.min_replicas)
        require_enough(len(plans), request.min_replicas, [*silent.values(), *refusals.values()])
        return [plan for reply in plans.values() for plan in reply.replicas]

    def prepare(self, request: pb.PrepareUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        transaction = self._transactions.get((request.update.update_id, request.lease_id))
        if transaction and request.lease_id:  # the call has come twice
            raise Error(
                Reason.BUSY, f"update {request.update.update_id!r} is in another call; follow it with GetUpdate"
            )
        peers, silent = split(self._members.survey(deadline))
        require_enough(len(peers), request.min_replicas, list(silent.values()))
        transaction = Transaction([*peers, *silent], request.update, request.min_replicas, silent, self._members.ledger)
        transaction.lease.lease_id = request.lease_id
        self._remember(transaction)
        try:
            transaction.start_prepare(deadline, request.lease_seconds)
            transaction.prepared()
        except Error:
            transaction.abort(deadline)
            raise
        return self._before_commit(transaction)

    def drain(self, request: pb.DrainUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        transaction = self._transaction(request.lease, deadline)
        with _aborting(transaction, deadline):
            transaction.drain(deadline)
            if request.take_turn:
                transaction.take_turn(deadline)
        return self._before_commit(transaction)

    def commit(self, request: pb.CommitUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        """Raises only if no replica has applied the update. The caller knows whether those that have are enough."""
        transaction = self._transaction(request.lease, deadline)
        if request.HasField("version"):
            transaction.update.version = request.version
        with _aborting(transaction, deadline):
            if not transaction.has_written:  # a repeated call must not drop a replica that has since been cut off
                transaction.start_commit(deadline, hold=request.hold)
                transaction.written(deadline)
            statuses = transaction.taking_part()
            if not statuses:
                raise combined(transaction.errors.values())
        return self._reply(
            request.lease, statuses if request.hold else transaction.release(deadline), transaction.errors
        )

    def release(self, lease: pb.Lease, deadline: Deadline) -> list[pb.UpdateStatus]:
        transaction = self._transaction(lease, deadline)
        if not any(status.state in APPLIED for status in transaction.taking_part()):
            raise Error(Reason.WRONG_STATE, f"update {lease.update_id!r} has not been applied; commit or abort it")
        return self._reply(lease, transaction.release(deadline), {})

    def abort(self, request: pb.AbortUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        """The caller's record is of other replicas than these, so only `missed` means something here."""
        ledger = self._members.ledger
        passed_on = pb.AbortUpdateRequest(lease=request.lease)
        if request.HasField("missed"):
            self._members.survey(deadline)
            ledger.applied(records.after_missed(ledger.record, request.missed, ledger.width), ())
            passed_on.record = ledger.record.SerializeToString()
        return self._reply(request.lease, list(self._ask_all(stubs.AbortUpdate, passed_on, deadline).values()), {})

    def renew(self, request: pb.RenewLeaseRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        """Renews the lease.

        It also names the replicas that have failed in the open step, so no sender waits for them. It answers soon, but
        its calls go on, so that a replica which is slow to take them still has its lease renewed.
        """
        peers, silent = split(self._members.all or self._members.survey(Deadline(deadline.left(_RENEW_SECONDS))))
        calls = Calls(peers, stubs.RenewLease, request, Deadline(deadline.left(LEASE_SECONDS)))
        replies, errors = calls.outcomes(seconds=_RENEW_SECONDS)
        late = [no_answer(peer.name, stubs.RenewLease) for peer in calls.open()]
        require_enough(len(replies), 1, [*errors.values(), *late, *silent.values()])
        statuses = [reply.replicas[0] for reply in replies.values()]
        transaction = self._transactions.get((request.lease.update_id, request.lease.lease_id))
        return self._reply(request.lease, statuses, transaction.failures() if transaction else {})

    def get(self, request: pb.GetUpdateRequest, deadline: Deadline) -> list[pb.UpdateStatus]:
        self._members.survey(deadline)
        statuses = self._ask_all(stubs.GetUpdate, request, deadline)
        return self._reply(pb.Lease(update_id=request.update_id), list(statuses.values()), {})

    def _before_commit(self, transaction: Transaction) -> list[pb.UpdateStatus]:
        """The reply to a prepare or a drain.

        Each entry has the fleet's next version. A replica's own count says nothing if it is the odd one out.
        """
        statuses = transaction.taking_part()
        for status in statuses:
            status.version = transaction.version
        return self._reply(transaction.lease, statuses, transaction.errors)

    def _transaction(self, lease: pb.Lease, deadline: Deadline) -> Transaction:
        """The transaction of `lease`, which is rebuilt if the gateway has restarted.

        After a restart, the replicas that know the update are those that take part.
        """
        if transaction := self._transactions.get((lease.update_id, lease.lease_id)):
            return transaction
        self._members.survey(deadline)
        statuses = self._ask_all(stubs.GetUpdate, pb.GetUpdateRequest(update_id=lease.update_id), deadline)
        peers = [member.peer for member in self._members.all]
        transaction = Transaction(peers, pb.Update(update_id=lease.update_id), ledger=self._members.ledger)
        transaction.resume(lease, statuses)
        self._remember(transaction)
        return transaction

    def _remember(self, transaction: Transaction) -> None:
        self._transactions[transaction.lease.update_id, transaction.lease.lease_id] = transaction
        known = list(self._transactions.items())
        # A writer that has died leaves its transaction open.
        abandoned = [key for key, _ in known[:-_MOST_OPEN]]
        for key in [key for key, other in known if other.over][:-_REMEMBERED] + abandoned:
            self._transactions.pop(key, None)

    def _ask_all(self, method: Rpc[Request, Any], request: Request, deadline: Deadline) -> dict[Peer, pb.UpdateStatus]:
        """Calls every replica, and returns the statuses of those that know the update."""
        peers, silent = split(self._members.all or self._members.survey(deadline))
        replies, errors = call_each(peers, method, request, deadline)
        require_enough(len(replies), 1, [*errors.values(), *silent.values()])
        return {peer: reply.replicas[0] for peer, reply in replies.items()}

    def _reply(
        self, lease: pb.Lease, statuses: Sequence[pb.UpdateStatus], errors: Mapping[Peer, Error]
    ) -> list[pb.UpdateStatus]:
        """An entry for each replica. The record is the gateway's to keep, and not its caller's."""
        reply = pb.GetUpdateResponse(replicas=statuses)
        for status in reply.replicas:
            status.ClearField("record")
        headers = {member.peer: member.status.header for member in self._members.all} if errors else {}
        for peer, error in errors.items():
            status = reply.replicas.add(header=headers.get(peer), update_id=lease.update_id, failure=to_failure(error))
            status.header.replica = status.header.replica or peer.name
        return list(reply.replicas)


@contextlib.contextmanager
def _aborting(transaction: Transaction, deadline: Deadline) -> Iterator[None]:
    """Aborts the update if a step fails, but not on BUSY: a call that comes twice must not disturb the first."""
    try:
        yield
    except Error as error:
        if error.reason != Reason.BUSY:
            transaction.abort(deadline)
        raise
