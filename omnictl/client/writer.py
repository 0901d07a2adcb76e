"""Runs a client's updates, one at a time, and tries once more when a replica is not as the client knew it."""

from __future__ import annotations

import contextlib
import copy
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from omnictl import telemetry
from omnictl.client.connections import Connections
from omnictl.client.kept import KeptAdapters
from omnictl.client.plans import Plans
from omnictl.client.requests import Order
from omnictl.client.results import Report
from omnictl.client.update import Attempt, PreparedUpdate, only_errors
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.transaction import OUTDATED

if TYPE_CHECKING:
    from omnictl.client.dispatch import Dispatch
    from omnictl.client.team import Round
    from omnictl.sources.source import TensorMap, TensorStream

_log = logging.getLogger("omnictl")


class Writer:
    def __init__(self, connections: Connections, resident: bool, group: Any) -> None:
        self._connections, self._resident, self._group = connections, resident, group
        self._plans = Plans(connections)
        self._dispatch: Dispatch | None = None
        self._busy = threading.Lock()
        self._kept = KeptAdapters()
        #: This try's, where the trainer has several ranks.
        self._team: Round | None = None

    def run(self, order: Order, deadline: Deadline) -> Report:
        with self._attempt(order, deadline) as attempt:
            return attempt.commit(deadline)

    @contextlib.contextmanager
    def prepare(self, order: Order, seconds: float) -> Iterator[PreparedUpdate]:
        with self._attempt(order, Deadline(seconds)) as attempt:
            yield PreparedUpdate(attempt, seconds)

    def close(self) -> None:
        if self._dispatch:
            self._dispatch.close()

    @contextlib.contextmanager
    def _attempt(self, order: Order, deadline: Deadline) -> Iterator[Attempt]:
        """A prepared one. The source stays open, and the connection busy, until the block ends."""
        seconds, update = deadline.left(), order.update
        self._connections.channels()
        if not self._busy.acquire(blocking=False):
            raise Error(Reason.BUSY, "this connection is in the middle of another update; wait for it to end")
        with contextlib.ExitStack() as stack:
            stack.callback(self._busy.release)
            stack.callback(self._leave)
            stack.enter_context(telemetry.span("update", adapter=update.lora.name or None))
            with telemetry.span("prepare"):
                self._join(self._group)
                with only_errors(self._team):
                    tensors = None if update.WhichOneof("source") else self._open(order, stack, deadline)
                attempt = self._prepare(order, tensors, deadline)
            stack.callback(attempt.end)
            yield attempt
            if attempt.report and self._connections.gateway and not (self._team and self._team.rank):
                if update.HasField("lora") and tensors:
                    self._kept.keep(update, attempt.report.version, dict(tensors.tensors))
                self._leave()
                self._send_kept(order.transport, Deadline(seconds))

    def _open(self, order: Order, stack: contextlib.ExitStack, deadline: Deadline) -> TensorMap | TensorStream:
        update, source = order.update, order.source
        if update.HasField("lora"):
            update.lora.peft_config, source = source()
        if (order.merge or update.HasField("lora")) and self._team is None:
            self._join(_group_of(source))
        from omnictl.sources.source import Selection

        selection = Selection(update.component, order.merge, order.ignore)
        tensors = stack.enter_context(self._dispatcher().open(source, update, selection, self._team, deadline))
        if self._team is None and tensors.unfuse:
            self._join(_group_of(tensors.tensors))
        return tensors

    def _prepare(self, order: Order, tensors: TensorMap | TensorStream | None, deadline: Deadline) -> Attempt:
        may_retry = tensors is not None and tensors.repeatable
        while True:
            attempt, team = None, self._team
            try:
                with only_errors(team):
                    shipment = self._dispatcher().ship(tensors, order, team, deadline) if tensors else None
                    attempt = Attempt(self._connections, order, shipment, team, deadline)
                    attempt.prepare(deadline, may_retry=may_retry)
                    return attempt
            except BaseException as exception:
                if attempt:
                    attempt.end()
                self._connections.replicas = {}
                if not (may_retry and isinstance(exception, Error) and exception.reason in OUTDATED):
                    raise
            may_retry = False
            self._plans.forget()
            self._join(team and team.group)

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

    def _send_kept(self, transport: str, deadline: Deadline) -> None:
        """Gives late joiners the adapters that they wait for. The update itself has succeeded, so this never raises."""
        if not self._kept:
            return
        from omnictl.sources.source import Selection

        self._connections.refresh(deadline)
        for update, source in self._kept.due(it for its in self._connections.replicas.values() for it in its):
            order = Order(copy.deepcopy(update), transport=transport, min_replicas=1)
            try:
                with only_errors(), self._dispatcher().open(source, update, Selection(), None, deadline) as tensors:
                    report = self._prepare(order, tensors, deadline).commit(deadline)
                failures = [f"{replica}: {why}" for replica, why in report.dropped.items()]
            except Error as error:
                failures = [error.message]
            for failure in failures:
                _log.warning("adapter %r has not reached %s", update.lora.name, failure)

    def _dispatcher(self) -> Dispatch:
        if self._dispatch is None:
            from omnictl.client.dispatch import Dispatch

            self._dispatch = Dispatch(self._connections, self._plans, self._resident)
        return self._dispatch


def _group_of(source: Any) -> Any:
    """DTensors can only be sent by all ranks together, so they need no `process_group` to say so."""
    from omnictl.sources.shards import any_sharded

    tensors = dict(source.named_parameters()) if hasattr(source, "named_parameters") else source
    sharded = isinstance(tensors, Mapping) and any_sharded(tensors)
    return sys.modules["torch.distributed"].group.WORLD if sharded else None
