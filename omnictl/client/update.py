"""An update from the trainer's side: the transaction with the replicas, and beside it the transfer to the workers."""

from __future__ import annotations

import contextlib
import copy
import logging
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from omnictl import telemetry
from omnictl.client.kept import KeptAdapters
from omnictl.client.plans import Plans
from omnictl.client.requests import Sending
from omnictl.client.results import Report
from omnictl.client.roster import Roster
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.transaction import Transaction
from omnictl.v1 import weight_service_pb2 as pb

if TYPE_CHECKING:
    from omnictl.client.dispatch import Dispatch, Shipment

_log = logging.getLogger("omnictl")
#: What a client that relies on an old status may be told: a replica or its workers are not the ones that it knew.
_OUTDATED = (Reason.MANIFEST_UNKNOWN, Reason.NO_TRANSPORT)


class PreparedUpdate:
    """Checked and staged on every replica, which goes on serving the old weights until `commit`."""

    def __init__(self, roster: Roster, transaction: Transaction, shipment: Shipment | None, seconds: float) -> None:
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
            with telemetry.span("commit", update_id=self.update_id), _only_errors():
                if transfer and recheck:
                    transfer.check_unchanged()
                transaction.start_commit(deadline)
                if transfer:
                    with telemetry.span("transfer"):
                        transfer.finish(self._awaiting, deadline)
                statuses = transaction.committed()
        finally:
            self._end()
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


class Writer:
    """Runs a client's updates, one at a time."""

    def __init__(self, roster: Roster, resident: bool) -> None:
        self.plans = Plans(roster)
        self._roster, self._resident = roster, resident
        self._dispatch: Dispatch | None = None
        self._busy = threading.Lock()
        self._kept = KeptAdapters()

    def run(self, source: Any, update: pb.Update, how: Sending, seconds: float) -> Report:
        deadline = Deadline(seconds)
        with self.prepare(source, update, how, seconds) as prepared:
            return prepared._commit(deadline)

    @contextlib.contextmanager
    def prepare(self, source: Any, update: pb.Update, how: Sending, seconds: float) -> Iterator[PreparedUpdate]:
        """`source` is ignored if `update` names its own."""
        deadline, started = Deadline(seconds), time.monotonic()
        self._roster.channels()
        if not self._busy.acquire(blocking=False):
            raise Error(Reason.BUSY, "this connection is in the middle of another update; wait for it to end")
        with contextlib.ExitStack() as stack:
            stack.callback(self._busy.release)
            stack.enter_context(telemetry.span("update", adapter=update.lora.name or None))
            with telemetry.span("prepare"), _only_errors():
                tensors = None
                if update.WhichOneof("source") is None:
                    tensors = stack.enter_context(self._dispatcher().open(source, update, how.merge, deadline))
                prepared = self._prepare(tensors, update, how, deadline, seconds)
            stack.callback(prepared._end)
            prepared._started = started
            yield prepared
            if prepared._report and self._roster.gateway:
                if update.HasField("lora") and update.HasField("transfer"):
                    self._kept.keep(update, prepared._report.version, source)
                self._send_kept(how, Deadline(seconds))

    def close(self) -> None:
        if self._dispatch:
            self._dispatch.close()

    def _prepare(self, tensors: Any, update: pb.Update, how: Sending, deadline: Deadline, seconds: float) -> Any:
        retry = tensors is not None and tensors.repeatable
        while True:
            prepared, errors = None, []
            try:
                shipment = None if tensors is None else self._dispatcher().ship(tensors, update, how, deadline)
                absent = shipment.absent if shipment else self._told(deadline)
                transaction = Transaction(self._roster.channels(), update, how.min_replicas, absent)
                prepared = PreparedUpdate(self._roster, transaction, shipment, seconds)
                prepared._prepare(deadline)
                errors = [*transaction.errors.values(), *transaction.dropped.values()]
                if not (retry and any(error.reason in _OUTDATED for error in errors)):
                    return prepared
                prepared._end()
            except BaseException as exception:
                if prepared:
                    prepared._end()
                if not (retry and isinstance(exception, Error) and exception.reason in _OUTDATED):
                    self._roster.replicas = {}
                    raise
            retry, self._roster.replicas = False, {}
            self.plans.forget()

    def _send_kept(self, how: Sending, deadline: Deadline) -> None:
        """Gives late joiners the adapters that they wait for. The update itself has succeeded, so this never raises."""
        if not self._kept:
            return
        self._roster.refresh(deadline)
        how = Sending(transport=how.transport, min_replicas=1)
        for update, source in self._kept.due(it for its in self._roster.replicas.values() for it in its):
            try:
                with _only_errors(), self._dispatcher().open(source, update, False, deadline) as tensors:
                    report = self._prepare(tensors, copy.deepcopy(update), how, deadline, 0)._commit(deadline)
                failures = [f"{replica}: {why}" for replica, why in report.dropped.items()]
            except Error as error:
                failures = [error.message]
            for failure in failures:
                _log.warning("adapter %r has not reached %s", update.lora.name, failure)

    def _told(self, deadline: Deadline) -> dict[Any, Error]:
        if self._roster.stale():
            self._roster.refresh(deadline)
        return self._roster.absent

    def _dispatcher(self) -> Dispatch:
        if self._dispatch is None:
            from omnictl.client.dispatch import Dispatch

            self._dispatch = Dispatch(self._roster, self.plans, self._resident)
        return self._dispatch


@contextlib.contextmanager
def _only_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as exception:
        raise as_error(exception, Reason.TRANSFER_FAILED) from exception
