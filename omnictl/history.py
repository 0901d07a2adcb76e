"""What became of a fleet's updates: each replica's own account, and the accounts of many put together."""

from __future__ import annotations

import collections
import logging
import threading
import time
from collections.abc import Iterable, Sequence

from omnictl import telemetry
from omnictl.deadline import Deadline
from omnictl.errors import Error, from_failure, to_failure
from omnictl.fanout import Calls, Peer, call_each, combined
from omnictl.replica.attempt import LONGEST_ID, Attempt
from omnictl.replica.state import State
from omnictl.rpc import stubs
from omnictl.transaction import OUTDATED
from omnictl.v1 import weight_service_pb2 as pb

_log = logging.getLogger("omnictl")
#: How long a replica's own cause of a failure waits for the writer's, which is the one that the caller saw.
_WRITER_SECONDS = 15.0
_REPORT_SECONDS = 0.25
_LONGEST_TEXT = 2000


class History:
    """One replica's history.

    Each failure is listed, logged and counted once. `State.successes` has what was applied.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._failures: collections.deque[pb.UpdateEntry] = collections.deque(maxlen=state.successes.maxlen)
        #: By lease id, the failures whose writers may yet give their own cause.
        self._unsettled: dict[str, tuple[pb.UpdateEntry, Deadline]] = {}
        self._lock = threading.Lock()

    def failed(self, entry: pb.UpdateEntry, *, writer_reports: bool) -> None:
        """Notes a failure that the replica has seen.

        With `writer_reports`, it waits for the writer's own cause. A writer whose knowledge was only out of date tries
        again by itself, so that is not listed.
        """
        with self._lock:
            if not writer_reports:
                self._settle(entry)
            elif entry.failure.reason not in OUTDATED and not self._is_listed(entry):
                self._unsettled.setdefault(entry.lease_id, (entry, Deadline(_WRITER_SECONDS)))

    def reported(self, entry: pb.UpdateEntry) -> None:
        """Lists a failure as its writer reports it, unless the attempt is on the list already."""
        with self._lock:
            self._unsettled.pop(entry.lease_id, None)
            self._settle(entry)

    def tick(self) -> None:
        """Lists the failures whose writers have not reported in time."""
        with self._lock:
            for lease_id, (entry, patience) in list(self._unsettled.items()):
                if not patience.left():
                    del self._unsettled[lease_id]
                    self._settle(entry)

    def entries(self) -> list[pb.UpdateEntry]:
        with self._lock:
            failures = [*self._failures, *(entry for entry, _ in self._unsettled.values())]
        entries = _merged([*map(entry_of, list(self._state.successes)), *failures])
        for entry in entries:
            entry.replicas[:] = [self._state.header.replica]
        return entries

    def _is_listed(self, entry: pb.UpdateEntry) -> bool:
        listed: list[pb.UpdateEntry | Attempt] = [*self._failures, *self._state.successes]
        return bool(entry.lease_id) and any(earlier.lease_id == entry.lease_id for earlier in listed)

    def _settle(self, entry: pb.UpdateEntry) -> None:
        if self._is_listed(entry):
            return
        error = from_failure(entry.failure)  # so that a caller cannot make up new values of a metric's attribute
        entry.failure.reason, entry.failure.message = error.reason.name, error.message[:_LONGEST_TEXT]
        self._failures.append(entry)
        replica, kind = self._state.header.replica, "adapter" if entry.adapter else "weights"
        telemetry.record("failures", 1, replica, kind=kind, reason=error.reason.name)
        what = f"adapter {entry.adapter!r}" if entry.adapter else "weights"
        text = "omnictl %s: update %r of %s was not applied: %s, %r"
        _log.warning(text, replica, entry.update_id, what, error.reason, entry.failure.message)


def failure(update: pb.Update, lease_id: str, error: Error, seconds: float = 0.0) -> pb.UpdateEntry:
    entry = _entry(update, lease_id, time.time(), seconds)
    entry.failure.CopyFrom(to_failure(error))
    return entry


def report(peers: Sequence[Peer], entry: pb.UpdateEntry) -> None:
    """Tells the replicas of a failure. It never raises and hardly waits, since the caller has an error to hand on."""
    calls = Calls(peers, stubs.ReportFailure, pb.ReportFailureRequest(update=entry), Deadline(_WRITER_SECONDS))
    calls.wait(_REPORT_SECONDS)


def of_fleet(peers: Sequence[Peer], deadline: Deadline) -> list[pb.UpdateEntry]:
    """The fleet's history, as the replicas that answer remember it. Raises only if none answers."""
    replies, errors = call_each(peers, stubs.ListUpdates, pb.ListUpdatesRequest(), deadline)
    if not replies:
        raise combined(errors.values())
    return _merged(entry for reply in replies.values() for entry in reply.updates)


def _merged(entries: Iterable[pb.UpdateEntry]) -> list[pb.UpdateEntry]:
    """Oldest first, with one entry for all the replicas on which an update had the same outcome."""
    alike: dict[tuple[object, ...], pb.UpdateEntry] = {}
    for entry in sorted(entries, key=lambda entry: entry.time):
        # A late joiner applies an update under a lease of its own.
        attempt = (entry.lease_id or entry.time, entry.failure.reason) if entry.HasField("failure") else entry.version
        key = entry.update_id, entry.adapter, attempt
        if key in alike:
            first = alike[key]
            first.replicas[:] = sorted({*first.replicas, *entry.replicas})
            if entry.lease_id == first.lease_id:
                first.seconds = max(first.seconds, entry.seconds)
        else:
            alike[key] = pb.UpdateEntry()
            alike[key].CopyFrom(entry)
    return list(alike.values())


def entry_of(attempt: Attempt) -> pb.UpdateEntry:
    """The history's entry for an attempt that has ended."""
    entry = _entry(attempt.update, attempt.lease_id, attempt.ended_at, attempt.seconds)
    if attempt.by_engine:
        entry.kind, entry.label = pb.UPDATE_KIND_ENGINE, attempt.label
    if attempt.status.HasField("failure"):
        entry.failure.CopyFrom(attempt.status.failure)
    else:
        entry.version = attempt.status.version
    return entry


def _entry(update: pb.Update, lease_id: str, ended_at: float, seconds: float) -> pb.UpdateEntry:
    kind = pb.UPDATE_KIND_ROLLBACK if update.previous else pb.UPDATE_KIND_WEIGHTS
    if update.HasField("lora") and not update.previous:
        kind = pb.UPDATE_KIND_ADAPTER
    return pb.UpdateEntry(
        update_id=update.update_id[:LONGEST_ID],  # a longer one is refused, and that refusal is listed too
        lease_id=lease_id,
        kind=kind,
        adapter=update.lora.name[:LONGEST_ID],
        time=ended_at - seconds,
        seconds=seconds,
    )
