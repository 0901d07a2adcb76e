"""Runs a client's updates, one at a time, and tries once more when a replica is not as the client knew it."""

from __future__ import annotations

import contextlib
import copy
import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from omnictl import telemetry
from omnictl.client.kept import KeptAdapters
from omnictl.client.plans import Plans
from omnictl.client.requests import Sending
from omnictl.client.results import Report
from omnictl.client.roster import Roster
from omnictl.client.update import PreparedUpdate, only_errors
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Peer
from omnictl.transaction import OUTDATED, Transaction
from omnictl.v1 import weight_service_pb2 as pb

if TYPE_CHECKING:
    from omnictl.client.dispatch import Dispatch
    from omnictl.client.team import Round

_log = logging.getLogger("omnictl")


class Writer:
    def __init__(self, roster: Roster, resident: bool, group: Any) -> None:
        self._roster, self._resident, self._group = roster, resident, group
        self._plans = Plans(roster)
        self._dispatch: Dispatch | None = None
        self._busy = threading.Lock()
        self._kept = KeptAdapters()
        #: This try's, where the trainer has several ranks.
        self._team: Round | None = None

    def run(self, source: Any, update: pb.Update, how: Sending, seconds: float) -> Report:
        deadline = Deadline(seconds)
        with self.prepare(source, update, how, seconds) as prepared:
            return prepared._commit(deadline)

    @contextlib.contextmanager
    def prepare(self, source: Any, update: pb.Update, how: Sending, seconds: float) -> Iterator[PreparedUpdate]:
        """`source` is ignored if `update` names its own. For an adapter, it is a function that reads it."""
        deadline, started = Deadline(seconds), time.monotonic()
        self._roster.channels()
        if not self._busy.acquire(blocking=False):
            raise Error(Reason.BUSY, "this connection is in the middle of another update; wait for it to end")
        with contextlib.ExitStack() as stack:
            stack.callback(self._busy.release)
            stack.callback(self._leave)
            stack.enter_context(telemetry.span("update", adapter=update.lora.name or None))
            with telemetry.span("prepare"):
                self._join(self._group)
                with only_errors(self._team):
                    tensors = self._open(source, update, how, stack, deadline)
                prepared = self._prepare(tensors, update, how, deadline, seconds)
            stack.callback(prepared._end)
            prepared._started = started
            yield prepared
            if prepared._report and self._roster.gateway and not (self._team and self._team.rank):
                if update.HasField("lora") and tensors:
                    self._kept.keep(update, prepared._report.version, tensors.tensors)
                self._leave()
                self._send_kept(how, Deadline(seconds))

    def close(self) -> None:
        if self._dispatch:
            self._dispatch.close()

    def _open(
        self, source: Any, update: pb.Update, how: Sending, stack: contextlib.ExitStack, deadline: Deadline
    ) -> Any:
        if update.WhichOneof("source"):
            return None
        if update.HasField("lora"):
            update.lora.peft_config, source = source()
        if (how.merge or update.HasField("lora")) and self._team is None:
            self._join(_group_of(source))
        tensors = stack.enter_context(self._dispatcher().open(source, update, how.merge, self._team, deadline))
        if self._team is None and getattr(tensors, "unfuse", None):
            self._join(_group_of(tensors.tensors))
        return tensors

    def _prepare(self, tensors: Any, update: pb.Update, how: Sending, deadline: Deadline, seconds: float) -> Any:
        retry = tensors is not None and tensors.repeatable
        while True:
            prepared, team = None, self._team
            try:
                with only_errors(team):
                    shipment = tensors and self._dispatcher().ship(tensors, update, how, team, deadline)
                    transaction = self._transaction(update, how, shipment.absent if shipment else None, deadline)
                    prepared = PreparedUpdate(self._roster, transaction, shipment, team, seconds)
                    prepared._prepare(deadline)
                    if retry and transaction.outdated():
                        raise Error(Reason.MANIFEST_UNKNOWN, "a replica has changed")
                    transaction.proceed()
                    return prepared
            except BaseException as exception:
                if prepared:
                    prepared._end()
                self._roster.replicas = {}
                if not (retry and isinstance(exception, Error) and exception.reason in OUTDATED):
                    raise
            retry = False
            self._plans.forget()
            self._join(team and team.group)

    def _transaction(
        self, update: pb.Update, how: Sending, absent: Mapping[Peer, Error] | None, deadline: Deadline
    ) -> Transaction:
        roster, team = self._roster, self._team
        if absent is None and not (team and team.rank):
            if roster.stale():
                roster.refresh(deadline)
            absent = roster.absent
        if team is None:
            return Transaction(roster.channels(), update, how.min_replicas, absent or {})
        from omnictl.client.shared import Follower, Leader

        if team.rank:
            return Follower(team, update)
        return Leader(team, roster.channels(), update, how.min_replicas, absent or {})

    def _join(self, group: Any) -> None:
        self._leave()
        if group is not None:
            from omnictl.client.team import Round

            self._team = Round(group)

    def _leave(self) -> None:
        team, self._team = self._team, None
        if team:
            team.fail(Error(Reason.ABORTED, "it has left the update without committing it"))
            team.leave()

    def _send_kept(self, how: Sending, deadline: Deadline) -> None:
        """Gives late joiners the adapters that they wait for. The update itself has succeeded, so this never raises."""
        if not self._kept:
            return
        self._roster.refresh(deadline)
        how = Sending(transport=how.transport, min_replicas=1)
        for update, source in self._kept.due(it for its in self._roster.replicas.values() for it in its):
            try:
                with only_errors(), self._dispatcher().open(source, update, False, None, deadline) as tensors:
                    report = self._prepare(tensors, copy.deepcopy(update), how, deadline, 0)._commit(deadline)
                failures = [f"{replica}: {why}" for replica, why in report.dropped.items()]
            except Error as error:
                failures = [error.message]
            for failure in failures:
                _log.warning("adapter %r has not reached %s", update.lora.name, failure)

    def _dispatcher(self) -> Dispatch:
        if self._dispatch is None:
            from omnictl.client.dispatch import Dispatch

            self._dispatch = Dispatch(self._roster, self._plans, self._resident)
        return self._dispatch


def _group_of(source: Any) -> Any:
    """DTensors can only be sent by all ranks together, so they need no `process_group` to say so."""
    from omnictl.sources.shards import any_sharded

    tensors = dict(source.named_parameters()) if hasattr(source, "named_parameters") else source
    sharded = isinstance(tensors, Mapping) and any_sharded(tensors)
    return sys.modules["torch.distributed"].group.WORLD if sharded else None
