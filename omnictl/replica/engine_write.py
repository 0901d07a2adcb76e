"""A write that the engine makes itself, through one of its own routes. The replica learns nothing of its content."""

from __future__ import annotations

import functools
import math
import uuid

from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason, as_error, from_failure
from omnictl.internal.v1.member_pb2 import Part
from omnictl.internal.v1.worker_pb2 import Command
from omnictl.record import LAST_VERSION
from omnictl.replica.attempt import LONGEST_ID
from omnictl.replica.leases import Leases
from omnictl.replica.machine import Machine
from omnictl.replica.ranks import raise_failures
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import IN_FLIGHT_ABORT, IN_FLIGHT_KEEP, Header, InFlight


class EngineWrite:
    """A lease under which the engine writes its weights itself.

    Get one from `Replica.begin_write`, and end it with `commit` or `fail`. Any thread may call its methods.
    """

    def __init__(
        self, machine: Machine, leases: Leases, in_flight: InFlight, lease_seconds: float, deadline: Deadline
    ) -> None:
        self._machine, self._leases = machine, leases
        update = pb.Update(update_id=uuid.uuid4().hex, in_flight=in_flight)
        self.update_id = update.update_id
        try:
            machine.require_workers()
            machine.mode(in_flight)
            with machine.changing() as state:
                machine.wait_for_lease(deadline)
                if state.paused and "keep" in machine.engine.in_flight and in_flight != IN_FLIGHT_ABORT:
                    update.in_flight = IN_FLIGHT_KEEP
                attempt, _ = state.begin(update, uuid.uuid4().hex, lease_seconds, keeps_record=False)
                attempt.by_engine = True
                attempt.status.state = pb.UPDATE_STATE_PREPARED
                state.close_gate(attempt)
        except Error as error:
            leases.refused(update, error)
            raise
        self._attempt = attempt
        leases.drain(attempt, deadline)
        try:
            machine.on_engine("the pause", machine.pause_engine, deadline)
            self._before = self._fingerprint(deadline)
            with machine.changing():
                if attempt.stop:
                    raise attempt.stop
                attempt.status.state = pb.UPDATE_STATE_DRAINED
                attempt.writing = True
                state.renew(attempt)
        except Error as error:
            raise leases.fail(attempt, error) from None

    @property
    def open(self) -> bool:
        """False once the write has been ended, or its lease has lapsed."""
        return self._attempt.status.state == pb.UPDATE_STATE_DRAINED

    def renew(self) -> None:
        """Extends the lease. Call it before each of the engine's calls, which must not run if this raises."""
        with self._machine.changing() as state:
            self._require_open()
            self._attempt.renewals += 1
            state.renew(self._attempt)

    def commit(self, label: str | None = None, *, timeout: float = DEFAULT_SECONDS) -> int:
        """Serves what the engine has written, unless the replica is paused. Returns the version.

        The version is the next one, or the label's number if that is higher.
        """
        machine, attempt, deadline = self._machine, self._attempt, Deadline(timeout)
        with machine.changing() as state:
            self._require_open()
            attempt.label = "" if label is None else str(label)[:LONGEST_ID]
            state.commit(attempt, max(state.next_version(attempt.update), _number(attempt.label)), None)
            attempt.expires = math.inf
        machine.on_engine("the commit", self._adopt, deadline, self._give_up, writes=lambda: True)
        return attempt.status.version

    def fail(self, error: BaseException | str) -> bool:
        """Ends the write, and returns whether the weights have changed. If so, all must be written again."""
        cause = Error(Reason.WRITE_FAILED, error) if isinstance(error, str) else as_error(error, Reason.WRITE_FAILED)
        try:
            changed = self._fingerprint(Deadline(DEFAULT_SECONDS)) != self._before
        except Error:
            changed = True
        with self._machine.changed:
            if self.open:
                self._leases.fail(self._attempt, cause, self._machine.state.needed if changed else frozenset())
        return changed

    def _fingerprint(self, deadline: Deadline) -> list[bytes]:
        """Each rank's digests of its parameters, by which `fail` tells whether any has changed."""
        job = functools.partial(self._machine.ranks.run, Command(fingerprint=True))
        outcomes = self._machine.on_engine("reading the weights", job, deadline)
        raise_failures(outcomes)
        return [outcome.written.digests for outcome in outcomes]

    def _require_open(self) -> None:
        status = self._attempt.status
        if status.HasField("failure"):
            raise from_failure(status.failure)
        if not self.open:
            raise Error(Reason.WRONG_STATE, "this write has been committed; begin another")

    def _give_up(self, error: Error) -> Error:
        return self._leases.fail(self._attempt, error, self._machine.state.needed)

    def _adopt(self) -> None:
        """Makes what the engine has written the new version. Runs on the control thread."""
        machine, attempt, version = self._machine, self._attempt, self._attempt.status.version
        try:
            raise_failures(machine.ranks.run(Command(adopt=Header(version=version, update_id=self.update_id))))
            machine.engine.clear_caches()
            machine.engine.label(version)
        except Exception as exception:
            raise self._give_up(as_error(exception, Reason.ENGINE_FAILED)) from exception
        with machine.changing() as state:
            state.applied_weights(attempt, Part(), frozenset(state.needed), frozenset())
        self._leases.release(attempt)


def _number(label: str) -> int:
    """The label as a version, or 0 if it cannot be one."""
    return int(label) if label.isascii() and label.isdigit() and int(label) <= LAST_VERSION else 0
