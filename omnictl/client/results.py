"""What the client's calls take and return."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from omnictl.errors import Error
from omnictl.record import lags
from omnictl.v1.engine_service_pb2 import ReplicaState, ReplicaStatus
from omnictl.v1.weight_service_pb2 import UpdateEntry, UpdateKind


@dataclasses.dataclass(frozen=True)
class OnEngine:
    """A checkpoint's or an adapter's path on the engines' disks."""

    path: str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Report:
    """The outcome of an update that was applied."""

    version: int
    update_id: str
    #: How many tensors the update had, and their size as the caller gave them.
    tensors: int
    bytes: int
    #: What the sender lent, copied or sent, counted once for each transport.
    wire_bytes: int
    #: Such as "cuda-ipc" or "shm+gloo". Empty when the engines already had the tensors or their files.
    transport: str
    seconds: float
    #: The longest that any replica kept requests waiting.
    pause_seconds: float
    #: Bytes written by the replayed plan and by the engine's own loader, summed over all ranks.
    replayed_bytes: int
    reloaded_bytes: int
    #: The replicas that applied the update.
    replicas: list[str]
    #: With `min_replicas`, why each other replica did not apply it.
    dropped: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How a source compares with what the engines hold."""

    #: Tensors that some replica holds with other values, or does not hold at all.
    mismatched: list[str]
    #: Tensors that a replica holds, and that no update has written.
    unwritten: list[str]
    #: Tensors that an engine repacks. They are compared with what the last update sent, if one has.
    unverified: list[str]
    #: Nothing is mismatched, and every tensor of the source could be compared.
    ok: bool


@dataclasses.dataclass(frozen=True)
class ReplicaInfo:
    """One replica's status."""

    address: str
    engine: str
    ready: bool
    version: int
    loras: list[str]
    #: "serving", "updating", "paused", "asleep", "not-ready" or "unreachable".
    state: str
    not_ready: str
    #: The whole message that the replica sent.
    message: ReplicaStatus = dataclasses.field(repr=False)

    @property
    def lora_versions(self) -> dict[str, int]:
        return {lora.name: lora.version for lora in self.message.loras}

    @property
    def lora_lags(self) -> dict[str, int]:
        """How many versions each adapter is behind the fleet's, as far as the replica has been told."""
        return lags(self.message.loras, self.message.awaited_loras)

    @classmethod
    def _of(cls, status: ReplicaStatus) -> ReplicaInfo:
        known = status.state in ReplicaState.values()
        state = ReplicaState.Name(status.state).removeprefix("REPLICA_STATE_") if known else "unknown"
        return cls(
            status.header.replica,
            status.engine,
            status.ready,
            status.header.version,
            [lora.name for lora in status.loras],
            state.lower().replace("_", "-") if status.header.incarnation else "unreachable",
            status.not_ready,
            status,
        )


@dataclasses.dataclass(frozen=True)
class Status:
    replicas: list[ReplicaInfo]


@dataclasses.dataclass(frozen=True)
class PastUpdate:
    """An entry of the fleet's history."""

    update_id: str
    #: The version that the update made, or None if it was not applied.
    version: int | None
    #: "weights", "adapter", "rollback" or "engine" (its own routes), and the adapter's name if it is about one.
    kind: str
    adapter: str
    #: When the update began, as `time.time()` gives it, and how long it took.
    time: float
    seconds: float
    #: "applied", or else the error's reason, with its message.
    outcome: str
    message: str
    #: The replicas on which the update had this outcome.
    replicas: list[str]
    #: What the caller of one of the engine's own routes has called the weights.
    label: str

    @classmethod
    def _of(cls, entry: UpdateEntry) -> PastUpdate:
        kind = UpdateKind.Name(entry.kind) if entry.kind in UpdateKind.values() else "unknown"
        return cls(
            entry.update_id,
            None if entry.HasField("failure") else entry.version,
            kind.removeprefix("UPDATE_KIND_").lower(),
            entry.adapter,
            entry.time,
            entry.seconds,
            entry.failure.reason or "applied",
            entry.failure.message,
            list(entry.replicas),
            entry.label,
        )


@dataclasses.dataclass(frozen=True)
class CallResult:
    """What a worker method returned or raised on one rank."""

    replica: str
    stage: int
    rank: int
    value: Any
    error: Error | None
