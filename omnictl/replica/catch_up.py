"""Has a replica that is behind load what it lacks, where its fleet had that from files on the engines' disks."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason
from omnictl.replica.machine import Machine
from omnictl.replica.updates import Updates
from omnictl.v1.weight_service_pb2 import LoraTarget, Update

_log = logging.getLogger("omnictl")
_FIRST_RETRY_SECONDS = 2.0


class _Failure(NamedTuple):
    wait: float
    retry: Deadline


class CatchUp:
    def __init__(self, machine: Machine, updates: Updates) -> None:
        self._machine, self._updates = machine, updates
        #: By update id.
        self._failures: dict[str, _Failure] = {}

    def run(self) -> None:
        """Call it now and then, from a thread that can wait for a load."""
        machine, state = self._machine, self._machine.state
        with machine.changed:
            due = list(self._due())
            self._failures = {
                key: self._failures[key] for key in {update.update_id for update in due} & self._failures.keys()
            }
            # A request that does not end would keep the load in its drain, and the lease from the trainer.
            if state.active or "start" in state.faults or "weights" in state.asleep or machine.gate.running():
                return
        for update in due:
            failure = self._failures.get(update.update_id)
            if failure and (failure.wait == math.inf or failure.retry.left()):
                continue
            try:
                self._updates.run(update, Deadline(DEFAULT_SECONDS), catching_up=True)
            except Error as error:
                wait = min(2 * failure.wait, DEFAULT_SECONDS) if failure else _FIRST_RETRY_SECONDS
                wait = math.inf if error.reason == Reason.DIGEST_MISMATCH else wait
                self._failures[update.update_id] = _Failure(wait, Deadline(wait))
                _log.warning("omnictl could not catch up with the fleet: %s", error)
                with machine.changing():
                    state.obstacle = f"version {update.version} could not be loaded from {update.path} ({error})"

    def _due(self) -> Iterator[Update]:
        state, record = self._machine.state, self._machine.state.record
        if state.stale and len(record.parts) == 1 and record.parts[0].path:
            part = record.parts[0]
            digest = part.engine_digests.get(self._machine.engine.name, part.digest)
            yield Update(update_id=record.update_id, version=record.version, path=part.path, digest=digest)
        for lora in state.awaited:
            if lora.path:
                yield Update(
                    update_id=lora.update_id,
                    version=lora.version,
                    path=lora.path,
                    digest=lora.digest,
                    component=lora.component,
                    lora=LoraTarget(name=lora.name, peft_config=lora.peft_config, adapter=lora.adapter),
                )
