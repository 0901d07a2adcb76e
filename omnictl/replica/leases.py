"""What every kind of update does under its lease: it drains, and it ends by a release, a stop or a failure."""

from __future__ import annotations

import logging
import time
from collections.abc import Set

from omnictl import history, telemetry
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, from_failure, listing
from omnictl.replica.adapters import Adapters
from omnictl.replica.attempt import Attempt
from omnictl.replica.machine import Machine
from omnictl.v1 import weight_service_pb2 as pb

_log = logging.getLogger("omnictl")


class Leases:
    """Drains for an attempt, and ends it."""

    def __init__(self, machine: Machine, updates_history: history.History, adapters: Adapters) -> None:
        self._machine, self._state, self._ranks = machine, machine.state, machine.ranks
        self._history = updates_history
        self._adapters = adapters

    def refused(self, update: pb.Update, error: Error) -> None:
        """Lists a write by the engine that did not get the lease."""
        entry = history.failure(update, "", error)
        entry.kind = pb.UPDATE_KIND_ENGINE
        self._history.failed(entry, writer_reports=False)

    def drain(self, attempt: Attempt, deadline: Deadline) -> None:
        machine, update = self._machine, attempt.update
        try:
            with telemetry.span("drain"):
                mode = machine.mode(update.in_flight)
                machine.drain(mode, deadline, attempt.lora, lambda: attempt.stop, update.grace_seconds)
        except Error as error:
            raise self.fail(attempt, error) from None

    def take_turn(self, attempt: Attempt, deadline: Deadline) -> None:
        """Waits until no other attempt has the turn to commit, and takes it. See DrainUpdateRequest.take_turn."""
        state = self._state

        def others() -> list[str]:
            return [other.update.update_id for other in state.active if other.has_turn and other is not attempt]

        with self._machine.changed:
            self._machine.changed.wait_for(lambda: attempt not in state.active or not others(), deadline.left())
            if attempt.status.HasField("failure"):
                raise from_failure(attempt.status.failure)
            if attempt.status.state != pb.UPDATE_STATE_DRAINED:
                return
            if late := others():
                text = f"timed out waiting for update {late[0]!r} to be committed; allow a longer timeout"
                raise self.fail(attempt, Error(Reason.TIMEOUT, text))
            attempt.has_turn = True

    def end_lapsed(self) -> None:
        with self._machine.changed:
            lapsed = self._state.lapsed()
        for attempt in lapsed:
            self.stop(
                attempt, Error(Reason.ABORTED, "the lease lapsed, as its writer stopped renewing it; start again")
            )

    def release(self, attempt: Attempt) -> None:
        """Ends an applied attempt, and lets the engine run again. Runs on the control thread."""
        with self._machine.changing() as state:
            if attempt not in state.active:
                return
            state.end(attempt)
        self._machine.resume_if_due()
        state.time_pause(attempt)
        self._measure(attempt)
        if state.adapters.retired:
            self._adapters.unload_retired()

    def stop(self, attempt: Attempt, why: Error) -> None:
        """Ends an attempt, or has the call that is busy with it do so."""
        with self._machine.changing() as state:
            if attempt not in state.active:
                return
            attempt.stop = attempt.stop or why
            if attempt.status.state in (pb.UPDATE_STATE_PREPARED, pb.UPDATE_STATE_DRAINED):
                self.fail(attempt, why, state.needed if attempt.by_engine else frozenset())
            elif attempt.status.state == pb.UPDATE_STATE_HELD:
                self._machine.later(lambda: self.release(attempt))
            else:
                self._ranks.drop(attempt.key)

    def fail(self, attempt: Attempt, error: Error, doubtful: Set[str] = frozenset()) -> Error:
        """Ends an attempt with `error`, and puts `doubtful` in doubt. Returns the error to raise."""
        if doubtful:
            consequence = f"The replica is not ready until {listing(sorted(doubtful), 2)} are written again"
            error = Error(error.reason, f"{error.message}. {consequence}")
        with self._machine.changing() as state:
            ending = attempt in state.active
            state.end(attempt, error, doubtful)
        self._ranks.drop(attempt.key)
        if ending and attempt.closed_at is not None:
            self._machine.later(self._machine.resume_if_due)
        if ending:
            self._measure(attempt)
        return error

    def _measure(self, attempt: Attempt) -> None:
        """Enters an attempt that has ended in the history, the metrics and the log."""
        status, replica = attempt.status, self._state.header.replica
        kind = "weights" if attempt.lora is None else "adapter"
        if attempt.closed_at is not None:
            telemetry.elapsed("pause", attempt.traceparent, status.pause_seconds, replica=replica)
            telemetry.record("pause", status.pause_seconds, replica, kind=kind)
        attempt.ended_at = time.time()
        if status.HasField("failure"):
            self._history.failed(history.entry_of(attempt), writer_reports=attempt.keeps_record)
            return
        self._state.successes.append(attempt)
        telemetry.record("bytes", status.bytes, replica, kind=kind)
        what = "weights" if attempt.lora is None else f"adapter {attempt.lora!r}"
        if attempt.by_engine:
            what += f", written by the engine itself with the label {attempt.label!r},"
        text = "omnictl %s: update %r made version %d of %s in %.3f s, and paused for %.3f s"
        _log.info(text, replica, status.update_id, status.version, what, attempt.seconds, status.pause_seconds)
