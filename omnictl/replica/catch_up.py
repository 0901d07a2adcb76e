"""Has a replica that is behind get what it lacks: from files, where its fleet had it from those, or from a peer."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason, located
from omnictl.replica.machine import Machine
from omnictl.replica.updates import Updates
from omnictl.v1.weight_service_pb2 import LoraTarget, Update

if TYPE_CHECKING:
    from omnictl.replica.peers import Peers

_log = logging.getLogger("omnictl")
_FIRST_RETRY_SECONDS = 2.0
#: The errors of a peer that may well be able to serve in a moment.
_TEMPORARY = (Reason.BUSY, Reason.WRONG_STATE, Reason.UNREACHABLE)


class _Failure(NamedTuple):
    """A load that has failed: how long the back-off is, when it ends, and the cause."""

    wait: float
    retry: Deadline
    why: str


class CatchUp:
    def __init__(self, machine: Machine, updates: Updates) -> None:
        self._machine, self._updates = machine, updates
        #: None if the replica was started with --no-peers.
        self.peers: Peers | None = None
        #: The loads that have failed, by update id and path. The path is empty for peers.
        self._failures: dict[tuple[str, str], _Failure] = {}

    def run(self) -> None:
        """Tries each load that is due. Call it now and then, from a thread that can wait for a load."""
        machine, state = self._machine, self._machine.state
        with machine.changed:
            due = {(update.update_id, update.path): update for update in self._due()}
            self._failures = {key: self._failures[key] for key in due.keys() & self._failures.keys()}
            # A request that does not end would keep the load in its drain, and the lease from the trainer.
            if state.active or "start" in state.faults or "weights" in state.asleep or machine.gate.running():
                return
        done = set()
        for key, update in due.items():
            failure = self._failures.get(key)
            if update.update_id in done or (failure and (failure.wait == math.inf or failure.retry.left())):
                continue
            try:
                if update.path:
                    self._updates.run(update, Deadline(DEFAULT_SECONDS), catching_up=True)
                else:
                    self._from_peers(update)
                done.add(update.update_id)
            except Error as error:
                self._note_failure(update, error)

    def _from_peers(self, update: Update) -> None:
        """Tries each peer in turn. If all fail, it raises a temporary error rather than a lasting one."""
        assert self.peers is not None
        errors = []
        for address in self.peers.addresses:
            try:
                deadline = Deadline(DEFAULT_SECONDS)
                with self.peers.offer_of(address, update, deadline) as offer:
                    self._updates.run(update, deadline, catching_up=True, peer=offer)
                return
            except Error as error:
                errors.append(located(error, address))
        errors.sort(key=lambda error: error.reason not in _TEMPORARY)
        raise errors[0] if errors else Error(Reason.BUSY, "none is up to date")

    def _note_failure(self, update: Update, error: Error) -> None:
        key = update.update_id, update.path
        earlier = self._failures.get(key)
        wait = _FIRST_RETRY_SECONDS
        if update.path and error.reason == Reason.DIGEST_MISMATCH:
            wait = math.inf
        elif earlier and (update.path or error.reason not in _TEMPORARY):
            wait = min(2 * earlier.wait, DEFAULT_SECONDS)
        why = f"version {update.version} could not be loaded from {update.path or 'a peer'} ({error})"
        if earlier is None or earlier.why != why:
            _log.warning("omnictl has not caught up with the fleet: %s", why)
        self._failures[key] = _Failure(wait, Deadline(wait), why)
        with self._machine.changing() as state:
            state.obstacle = "; ".join(
                failure.why for (update_id, _), failure in self._failures.items() if update_id == update.update_id
            )

    def _due(self) -> Iterator[Update]:
        """The updates that would bring what the replica lacks.

        Files come first, as they cost other replicas nothing.
        """
        state, record = self._machine.state, self._machine.state.record
        has_peers = self.peers is not None and bool(self.peers.addresses)
        if state.stale and len(record.parts) == 1 and record.parts[0].path:
            part = record.parts[0]
            digest = part.engine_digests.get(self._machine.engine.name, part.digest)
            yield Update(update_id=record.update_id, version=record.version, path=part.path, digest=digest)
        if state.stale and has_peers and record.update_id:
            yield Update(update_id=record.update_id, version=record.version, partial=True)
        for lora in state.awaited:
            update = Update(
                update_id=lora.update_id, version=lora.version, digest=lora.digest, component=lora.component
            )
            update.lora.name = lora.name
            if lora.path:
                files = Update(path=lora.path, lora=LoraTarget(peft_config=lora.peft_config, adapter=lora.adapter))
                files.MergeFrom(update)
                yield files
            if has_peers:
                yield update
