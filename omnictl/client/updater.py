"""Runs a connection's updates one at a time, in the caller's thread or in the background."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from omnictl import telemetry
from omnictl.client.connections import Connections
from omnictl.client.manifests import Manifests
from omnictl.client.pending import PendingUpdate
from omnictl.client.requests import UpdateArguments
from omnictl.client.results import Report
from omnictl.client.update import Update
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason

if TYPE_CHECKING:
    from omnictl.client.divider import Divider
    from omnictl.owner.owner import Owner

_log = logging.getLogger("omnictl")


class Updater:
    """Runs one update at a time, and keeps what the next can use again."""

    def __init__(self, connections: Connections, resident: bool, group: Any) -> None:
        self.connections = connections
        self.group = group
        self.manifests = Manifests(connections)
        self.resident = resident
        #: Set by a trainer that shares its GPUs with the engines, and whose ranks all yield the whole model. Each rank
        #: then streams to the workers on its own GPU, and gives the staging memory back afterwards. An adapter is sent
        #: by one rank alone.
        self.colocated = False
        #: Holds a token of the running update, if there is one. Unlike a lock, it tells its holder after a Ctrl-C.
        self._running: dict[None, object] = {}
        #: The last update that was left to the background, and the lock that is held while one is being started.
        self._pending: PendingUpdate | None = None
        self._starting = threading.RLock()

    @functools.cached_property
    def owner(self) -> Owner:
        """The owner is made at first use: it imports torch, which a command that sends no tensors does not need."""
        from omnictl.owner.owner import Owner

        return Owner(self.connections.token, self.connections.tls)

    @functools.cached_property
    def divider(self) -> Divider:
        from omnictl.client.divider import Divider

        return Divider()

    def run(self, arguments: UpdateArguments) -> Report:
        deadline = Deadline(arguments.seconds)
        self.wait_for_background(deadline)
        return self._finish(self._new_update(arguments), deadline)

    @contextlib.contextmanager
    def prepare(self, arguments: UpdateArguments) -> Iterator[PreparedUpdate]:
        deadline = Deadline(arguments.seconds)
        self.wait_for_background(deadline)
        with self._prepared(self._new_update(arguments), deadline) as update:
            yield PreparedUpdate(update, arguments.seconds)

    def start(self, arguments: UpdateArguments, holder: object) -> PendingUpdate:
        """Copies the source, and leaves the rest to a thread, which keeps `holder` alive."""
        deadline = Deadline(arguments.seconds)
        if not self._starting.acquire(timeout=deadline.left()):
            raise Error(Reason.TIMEOUT, "another thread is still starting an update; allow a longer timeout")
        try:
            self.wait_for_background(deadline)
            update = self._new_update(arguments)
            with self._exclusively(), self._closed_on_failure(update):
                copied = update.copy_source(deadline)
            if copied is None:
                _log.warning("omnictl has no room for a copy of the source, so the call waits for the update")
            finish = functools.partial(self._finish, update, Deadline(arguments.seconds), holder)
            self._pending = PendingUpdate(finish, copied)
            return self._pending
        finally:
            self._starting.release()

    def wait_for_background(self, deadline: Deadline | None) -> None:
        """Waits for the background update. Without a deadline, the update's own timeout ends the wait."""
        if self._pending:
            self._pending._wait(deadline)

    def warm_up(self) -> None:
        """Does the work that would make a GPU trainer's first update slow, which is mostly starting Triton."""
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized() and "owner" not in vars(self):
            self.owner.load_kernel()

    def release_staging(self) -> None:
        """Gives the staging memory back, unless an update is using it."""
        with contextlib.suppress(Error), self._exclusively():
            if "owner" in vars(self):
                self.owner.staging.release()

    def close(self) -> None:
        if owner := vars(self).pop("owner", None):
            owner.close()

    def _new_update(self, arguments: UpdateArguments) -> Update:
        self.connections.channels()  # raises if the connection cannot be used any more
        return Update(self, arguments, None if self.colocated and arguments.update.HasField("lora") else self.group)

    def _finish(self, update: Update, deadline: Deadline, _holder: object = None) -> Report:
        with self._prepared(update, deadline):
            return update.commit(deadline, recheck=False)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Keeps other updates out during the block. Raises BUSY if one is running."""
        turn = object()
        try:
            try:
                if self._running.setdefault(None, turn) is not turn:
                    raise Error(Reason.BUSY, "this connection is in the middle of another update; wait for it to end")
                yield
            finally:
                if self._running.get(None) is turn:
                    self._running.clear()
        finally:  # a Ctrl-C can cut the first clean-up short
            if self._running.get(None) is turn:
                self._running.clear()

    @contextlib.contextmanager
    def _prepared(self, update: Update, deadline: Deadline) -> Iterator[Update]:
        """Prepares an update, and aborts it unless the block commits it."""
        span = telemetry.span("update", adapter=update.message.lora.name or None)
        with contextlib.closing(update), self._exclusively(), span, self._closed_on_failure(update):
            update.prepare(deadline)
            yield update
            update.close()

    @contextlib.contextmanager
    def _closed_on_failure(self, update: Update) -> Iterator[None]:
        try:
            try:
                yield
            except BaseException:
                update.close()
                raise
        except (KeyboardInterrupt, SystemExit):  # the interrupt may have struck anywhere, even in the clean-up
            update.close()
            self.close()
            raise
        except Error as error:
            if update.leads and not update.report:
                self.connections.report_failure(update.message, error, time.monotonic() - update.called_at)
            raise


class PreparedUpdate:
    """An update that is checked and staged on every replica. The replicas serve the old weights until `commit`."""

    def __init__(self, update: Update, seconds: float) -> None:
        self._update = update
        self._seconds = seconds
        self.update_id = update.message.update_id

    def commit(self, timeout: float | None = None) -> Report:
        """Switches every replica to the new weights."""
        if self._update.report:
            return self._update.report
        if not self._update.open:
            raise Error(Reason.WRONG_STATE, "this update has failed or its block has ended; prepare it again")
        return self._update.commit(Deadline(self._seconds if timeout is None else timeout), recheck=True)
