"""Surveys the fleet, every second and before each call that depends on it, and acts on what it finds."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.fanout import Peer
from omnictl.rpc.channel import Channel
from omnictl.threads import repeat
from omnictl.v1.engine_service_pb2 import ReplicaStatus
from omnictl.v1.types_pb2 import Lora
from omnictl_gateway.discovery import finder
from omnictl_gateway.joiners import Joiners
from omnictl_gateway.members import Members
from omnictl_gateway.record import WEIGHTS, Record, editions

_SURVEY_SECONDS, _LOAD_SECONDS = 1.0, 0.1


class Overview:
    def __init__(self, targets: Sequence[str], connect: Callable[[str], Channel]) -> None:
        self.closed = threading.Event()
        self.record = Record()
        #: As of the last survey.
        self.statuses: list[ReplicaStatus] = []
        self._targets = targets
        try:
            self._members = Members(finder(targets, self.closed), connect, self.record)
        except Error:
            self.closed.set()
            raise
        self._joiners = Joiners(self._members, self.record)
        self._lock = threading.Lock()
        self._writers: set[object] = set()
        self._watching = False

    def watch(self) -> None:
        """Starts the surveys in the background."""
        if not self._watching:
            self._watching = True
            repeat("omnictl-gateway", _SURVEY_SECONDS, self._tick, self.closed)

    def survey(self, deadline: Deadline) -> list[ReplicaStatus]:
        with self._locked(deadline):
            self.watch()
            self._survey()
            return self.statuses

    def peers(self) -> tuple[list[Peer], dict[Peer, Error]]:
        """The replicas that answered the last survey, and why each of the others did not."""
        peers, silent = self._members.peers()
        if not peers and not silent:
            raise Error(Reason.NOT_READY, f"{listing(self._targets)} has no replicas; start some, and wait for them")
        return peers, silent

    def uncompared(self) -> dict[Peer, Error]:
        """These must not take an update: one that covers a part would pass them off as up to date."""
        errors: dict[Peer, Error] = {}
        for member, status in self._members.answering():
            if not self._joiners.compared(member):
                holder = status.active_update_id
                why = f"update {holder!r} holds the lease" if holder else status.not_ready or "it is joining"
                reason = Reason.BUSY if holder else Reason.NOT_READY
                errors[member.channel] = Error(reason, f"{member.channel.name}: {why}; wait for that, then retry")
        return errors

    def status_of(self) -> dict[Peer, ReplicaStatus]:
        return {member.channel: member.status or member.report() for member in self._members.all}

    @contextlib.contextmanager
    def writing(self, deadline: Deadline) -> Iterator[None]:
        """Lets late joiners finish loading, as that takes their lease, and starts no other load inside the block."""
        writer = object()
        while True:
            with self._locked(deadline):
                self.watch()
                self._survey()
                if self._writers or not self._joiners.load():
                    self._writers.add(writer)
                    break
            deadline.check("a late joiner to load the fleet's files")
            self.closed.wait(deadline.left(_LOAD_SECONDS))
        try:
            yield
        finally:
            self._writers.discard(writer)

    def removed(self, adapter: str, deadline: Deadline) -> None:
        with self._locked(deadline):
            self.record.set(adapter, None)

    def close(self) -> None:
        self.closed.set()
        self._members.close()  # which ends a survey's waits
        with self._lock:
            self._members.close()

    def _tick(self) -> None:
        with contextlib.suppress(Error), self._locked(Deadline(DEFAULT_SECONDS)):  # callers get the same error
            self._survey()
            if not self._writers:
                self._joiners.load()

    def _survey(self) -> None:
        self._members.refresh()
        if self._joiners.align():
            self._members.refresh()
        self.statuses = [self._with_awaited(member.report()) for member in self._members.all]

    def _with_awaited(self, status: ReplicaStatus) -> ReplicaStatus:
        own = editions(status)
        awaited = [
            Lora(name=name, version=it.version, update_id=it.update_id)
            for name, it in self.record.current.items()
            if name != WEIGHTS and own.get(name) != it
        ]
        if not awaited or not status.started:
            return status
        copy = ReplicaStatus(awaited_loras=awaited)
        copy.MergeFrom(status)
        return copy

    @contextlib.contextmanager
    def _locked(self, deadline: Deadline) -> Iterator[None]:
        if not self._lock.acquire(timeout=deadline.left()):
            raise Error(Reason.TIMEOUT, "timed out waiting for the replicas' statuses; allow a longer timeout")
        try:
            if self.closed.is_set():
                raise Error(Reason.UNREACHABLE, "the gateway is shutting down")
            yield
        finally:
            self._lock.release()
