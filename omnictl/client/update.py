"""An update from the trainer's side: the transaction with the replicas, and beside it the transfer to the workers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from omnictl import telemetry
from omnictl.client.results import Report
from omnictl.client.roster import Roster
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.transaction import Transaction

if TYPE_CHECKING:
    from omnictl.client.dispatch import Shipment
    from omnictl.client.team import Round


class PreparedUpdate:
    """Checked and staged on every replica, which goes on serving the old weights until `commit`."""

    def __init__(
        self, roster: Roster, transaction: Transaction, shipment: Shipment | None, team: Round | None, seconds: float
    ) -> None:
        self._team = team
        self.update_id = transaction.update.update_id
        self._roster, self._transaction, self._shipment, self._seconds = roster, transaction, shipment, seconds
        self._transfer = shipment.transfer if shipment else None
        self._behind = {peer: [it.header.incarnation for it in its] for peer, its in roster.replicas.items()}
        self._started = 0.0
        self._report: Report | None = None
        self._open = True

    def commit(self, timeout: float | None = None) -> Report:
        """Switches every replica to the new weights."""
        if self._report is None:
            if not self._open:
                raise Error(Reason.WRONG_STATE, "this update has failed or its block has ended; prepare it again")
            self._commit(Deadline(self._seconds if timeout is None else timeout), recheck=True)
        assert self._report is not None
        return self._report

    def _prepare(self, deadline: Deadline) -> None:
        transaction, transfer = self._transaction, self._transfer
        self._roster.begin(transaction)
        transaction.agree(self._behind, deadline)
        self.update_id = transaction.update.update_id
        if transfer:
            transfer.begin(transaction.update.transfer.transfer_id, deadline)
        transaction.start_prepare(deadline)
        if transfer and self._shipment:
            with telemetry.span("transfer"):
                transfer.stage(self._shipment.wanted, self._awaiting, deadline)
                if transaction.update.HasField("lora"):  # an adapter is loaded in full before the commit
                    transfer.finish(self._awaiting, deadline)
        transaction.prepared()

    def _commit(self, deadline: Deadline, recheck: bool = False) -> Report:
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
            self._end()
        if transfer:
            transfer.applied(self.update_id)
        dropped = {peer.name: error for peer, error in transaction.errors.items()} | transaction.dropped
        self._report = Report(
            version=statuses[0].version,
            update_id=self.update_id,
            tensors=statuses[0].tensors,
            bytes=statuses[0].bytes,
            wire_bytes=transfer.wire_bytes if transfer else 0,
            transport="+".join(sorted({carrier.name for carrier in transfer.carriers})) if transfer else "",
            seconds=time.monotonic() - self._started,
            pause_seconds=max(it.pause_seconds for it in statuses),
            replayed_bytes=sum(it.replayed_bytes for it in statuses),
            reloaded_bytes=sum(it.reloaded_bytes for it in statuses),
            replicas=[it.header.replica for it in statuses],
            dropped={name: error.message.removeprefix(f"{name}: ") for name, error in dropped.items()},
        )
        return self._report

    def _awaiting(self) -> set[str]:
        return self._transaction.awaiting(self._behind)

    def _end(self) -> None:
        if self._open:
            transfer, self._open, self._transfer, self._shipment = self._transfer, False, None, None
            try:
                if transfer:
                    transfer.end()
                self._transaction.abort()
            finally:
                self._roster.end(self._transaction)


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
