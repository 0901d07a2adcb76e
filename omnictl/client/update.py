"""An update from the trainer's side: the transaction with the replicas, and beside it the transfer to the workers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from omnictl import telemetry
from omnictl.client.connections import Connections
from omnictl.client.requests import Order
from omnictl.client.results import Report
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.transaction import Transaction
from omnictl.v1.weight_service_pb2 import UpdateStatus

if TYPE_CHECKING:
    from omnictl.client.dispatch import Shipment
    from omnictl.client.team import Round
    from omnictl.sender.transfer import Transfer


class Attempt:
    """One try at an update. Call `prepare` and `commit`, and `end` whatever happens."""

    def __init__(
        self, connections: Connections, order: Order, shipment: Shipment | None, team: Round | None, deadline: Deadline
    ) -> None:
        """It keeps nothing of the source past `end`, since the caller may keep the attempt and free the tensors."""
        self._connections, self._team, self._given = connections, team, order.given
        self._transfer = shipment.transfer if shipment else None
        self._wanted = shipment.wanted if shipment else ()
        self._transaction = self._new_transaction(order, shipment, deadline)
        self._behind = {peer: [it.header.incarnation for it in its] for peer, its in connections.replicas.items()}
        self.open = True
        self.report: Report | None = None

    @property
    def update_id(self) -> str:
        return self._transaction.update.update_id

    def prepare(self, deadline: Deadline, *, may_retry: bool) -> None:
        """With `may_retry`, it fails rather than go on without a replica that a second try would reach."""
        transaction, transfer = self._transaction, self._transfer
        self._connections.begin(transaction)
        transaction.agree(self._behind, deadline)
        if transfer:
            transfer.begin(transaction.update.transfer.transfer_id, deadline)
        transaction.start_prepare(deadline)
        if transfer:
            with telemetry.span("transfer"):
                transfer.stage(self._wanted, self._awaiting, deadline)
                if transaction.update.HasField("lora"):  # an adapter is loaded in full before the commit
                    transfer.finish(self._awaiting, deadline)
        transaction.prepared()
        if may_retry and transaction.outdated():
            raise Error(Reason.MANIFEST_UNKNOWN, "a replica has changed")
        transaction.proceed()

    def commit(self, deadline: Deadline, *, recheck: bool = False) -> Report:
        """`recheck` is for a caller whose own code has run since `prepare`, and may have changed the tensors."""
        transaction, transfer = self._transaction, self._transfer
        try:
            with telemetry.span("commit", update_id=self.update_id), only_errors(self._team):
                if transfer and recheck:
                    transfer.check_unchanged()
                transaction.start_commit(deadline)
                if transfer:
                    with telemetry.span("transfer"):
                        transfer.finish(self._awaiting, deadline)
                statuses = transaction.committed()
        finally:
            self.end()
        if transfer:
            transfer.applied(self.update_id)
        self.report = self._summary(statuses, transfer)
        return self.report

    def end(self) -> None:
        """Takes the memory back, and aborts the update unless it was committed."""
        if self.open:
            transfer, self.open, self._transfer = self._transfer, False, None
            try:
                if transfer:
                    transfer.end()
                self._transaction.abort()
            finally:
                self._connections.end(self._transaction)

    def _new_transaction(self, order: Order, shipment: Shipment | None, deadline: Deadline) -> Transaction:
        connections, team = self._connections, self._team
        if team and team.rank:
            from omnictl.client.shared import Follower

            return Follower(team, order.update)
        if shipment is None and connections.stale():
            connections.refresh(deadline)
        terms = (
            connections.channels(),
            order.update,
            order.min_replicas,
            shipment.absent if shipment else connections.absent,
        )
        if team:
            from omnictl.client.shared import Leader

            return Leader(team, *terms)
        return Transaction(*terms)

    def _awaiting(self) -> set[str]:
        return self._transaction.awaiting(self._behind)

    def _summary(self, statuses: list[UpdateStatus], transfer: Transfer | None) -> Report:
        dropped = self._transaction.left_out()
        return Report(
            version=statuses[0].version,
            update_id=self.update_id,
            tensors=statuses[0].tensors,
            bytes=statuses[0].bytes,
            wire_bytes=transfer.wire_bytes if transfer else 0,
            transport="+".join(sorted({carrier.name for carrier in transfer.carriers})) if transfer else "",
            seconds=time.monotonic() - self._given,
            pause_seconds=max(it.pause_seconds for it in statuses),
            replayed_bytes=sum(it.replayed_bytes for it in statuses),
            reloaded_bytes=sum(it.reloaded_bytes for it in statuses),
            replicas=[it.header.replica for it in statuses],
            dropped={name: error.message.removeprefix(f"{name}: ") for name, error in dropped.items()},
        )


class PreparedUpdate:
    """Checked and staged on every replica, which goes on serving the old weights until `commit`."""

    def __init__(self, attempt: Attempt, seconds: float) -> None:
        self._attempt, self._seconds = attempt, seconds
        self.update_id = attempt.update_id

    def commit(self, timeout: float | None = None) -> Report:
        """Switches every replica to the new weights."""
        if self._attempt.report:
            return self._attempt.report
        if not self._attempt.open:
            raise Error(Reason.WRONG_STATE, "this update has failed or its block has ended; prepare it again")
        return self._attempt.commit(Deadline(self._seconds if timeout is None else timeout), recheck=True)


@contextlib.contextmanager
def only_errors(team: Round | None = None) -> Iterator[None]:
    """Every failure leaves as an `Error`, and as the same one on every rank of a trainer."""
    try:
        yield
    except BaseException as exception:
        shared = team.fail(as_error(exception, Reason.TRANSFER_FAILED)) if team else None
        if not isinstance(exception, Exception) or (isinstance(exception, Error) and not shared):
            raise
        raise shared or as_error(exception, Reason.TRANSFER_FAILED) from exception
