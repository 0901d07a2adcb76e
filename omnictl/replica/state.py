"""What a replica knows, and the rules by which that changes. No threads, no I/O, and a clock that is handed in."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Set
from typing import NamedTuple

from omnictl.deadline import Clock
from omnictl.errors import Error, Reason, from_failure, listing, to_failure
from omnictl.internal.v1.member_pb2 import AlignRequest
from omnictl.replica.gate import Door, unknown_adapter
from omnictl.replica.lineage import Lineage
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import Header, Lora

APPLIED = (pb.UPDATE_STATE_HELD, pb.UPDATE_STATE_COMMITTED)
_REMEMBERED = 1024


@dataclasses.dataclass(eq=False)
class Attempt:
    """One writer's try at one update."""

    update: pb.Update
    lease_id: str
    #: Names the attempt to the workers.
    key: int
    status: pb.UpdateStatus
    lease_seconds: float
    expires: float
    #: The id under which an adapter is loaded.
    adapter_id: int = 0
    #: Why it should end as soon as it can.
    stop: Error | None = None
    closed_at: float | None = None
    #: Of what was read from the update's path.
    digest: int = 0
    #: Whether the tensors that it leaves alone are not the fleet's.
    diverged: bool = False
    #: The commit's span, which the pause outlasts.
    traceparent: str = ""

    @property
    def lora(self) -> str | None:
        return self.update.lora.name if self.update.HasField("lora") else None


class Kept(NamedTuple):
    """What was true of the weights that the workers have kept."""

    path: str
    digest: int
    unwritten: set[str]
    lineage: Lineage


class State:
    def __init__(
        self, address: str, incarnation: str, clock: Clock, serials: Iterator[int], wait_for_weights: bool = False
    ) -> None:
        """`serials` numbers the attempts and adapters. It rises from 1 or more."""
        self.header = Header(replica=address, incarnation=incarnation)
        self.path, self.digest = "", 0
        #: Whether it knows that its fleet has other weights.
        self.behind = False
        self.loras: dict[str, Lora] = {}
        #: The checkpoint tensors that the engine needs, those that it must be sent again, and those never sent.
        self.needed: set[str] = set()
        self.doubtful: set[str] = set()
        self.unwritten: set[str] = set()
        #: Set while the workers hold the weights from before the last update.
        self.previous: Kept | None = None
        self.paused = False
        self.asleep: set[str] = set()
        self.falling_asleep = False
        #: Other causes of not being ready, each under a key that whoever set it removes.
        self.faults: dict[str, str] = {"start": "its workers are starting"}
        self.active: Attempt | None = None
        #: Adapter ids that no name leads to, to unload once their requests end.
        self.retired: set[int] = set()
        self._clock = clock
        self._awaits_weights = wait_for_weights
        self._lineage = Lineage()
        self._doubt = ""
        self._epoch = 0
        self._adapter_ids: dict[str, int] = {}
        self._serial = serials
        self._history: dict[str, Attempt] = {}
        self._spent_leases: dict[str, None] = {}

    # What follows from the state

    def not_ready(self) -> Error | None:
        if self.asleep:
            return Error(Reason.ASLEEP, f"it is asleep ({', '.join(sorted(self.asleep))}); wake it")
        causes = list(self.faults.values())
        if self.doubtful:
            causes.append(f"{self._doubt}; send {listing(sorted(self.doubtful), 5)} again")
        if causes:
            return Error(Reason.NOT_READY, "; ".join(causes))
        if self._awaits_weights:
            return Error(Reason.NOT_READY, "it waits for its first update")
        return None

    def switching(self) -> Attempt | None:
        """The update for which requests wait."""
        closing = (pb.UPDATE_STATE_COMMITTING, pb.UPDATE_STATE_HELD)
        return self.active if self.active and self.active.status.state in closing else None

    def closed(self) -> bool:
        switching = self.switching()
        return self.paused or self.falling_asleep or (switching is not None and switching.lora is None)

    def may_step(self) -> bool:
        """Whether the engine itself should run. Kept requests make this more than the gate's being closed."""
        return not (self.closed() or self.asleep or self.doubtful)

    def door(self) -> Door:
        switching = self.switching()
        held = switching.lora if switching else None
        return Door(self.not_ready(), self.closed(), held, self.header.version, self._epoch, self._adapter_ids)

    def report(self, attempt: Attempt) -> pb.UpdateStatus:
        status = pb.UpdateStatus(header=self.header)
        status.MergeFrom(attempt.status)
        return status

    def find(self, update_id: str) -> Attempt:
        if self.active and self.active.update.update_id == update_id:
            return self.active
        if update_id not in self._history:
            raise Error(Reason.UNKNOWN_UPDATE, f"it knows no update {update_id!r}; if it restarted, prepare again")
        return self._history[update_id]

    def leased(self, lease: pb.Lease) -> Attempt:
        attempt = self.find(lease.update_id)
        if attempt.lease_id != lease.lease_id and attempt.status.state != pb.UPDATE_STATE_COMMITTED:
            raise Error(Reason.ABORTED, f"another attempt at update {lease.update_id!r} has replaced this one")
        return attempt

    def require_awake(self) -> None:
        if "weights" in self.asleep or self.falling_asleep:
            raise Error(Reason.ASLEEP, 'its weights are asleep; call wake(tags=["weights"]) first')

    def require_no_writer(self) -> None:
        if self.active is not None:
            left = self.active.expires - self._clock()
            lapse = f", or for its lease to lapse in {left:.0f} s" if 0 < left < math.inf else ""
            name = self.active.update.update_id
            raise Error(Reason.BUSY, f"update {name!r} holds the lease; wait for it to end{lapse}")

    # An update's steps

    def begin(self, update: pb.Update, lease_id: str, lease_seconds: float) -> tuple[Attempt, bool]:
        """Gives the lease to a new attempt, or returns the one that this call repeats. The flag says which."""
        earlier = self._history.get(update.update_id)
        if earlier and earlier.status.state == pb.UPDATE_STATE_COMMITTED:
            return earlier, False
        active = self.active
        if active and (active.update.update_id, active.lease_id) == (update.update_id, lease_id):
            return active, False
        if lease_id in self._spent_leases:
            raise Error(Reason.ABORTED, f"lease {lease_id!r} has ended; prepare again with a new lease id")
        self.require_no_writer()
        self.require_awake()
        if update.previous and self.previous is None:
            raise Error(Reason.WRONG_STATE, "it has kept no weights to return to; pass keep_previous=True to an update")
        serial = next(self._serial)
        status = pb.UpdateStatus(update_id=update.update_id, state=pb.UPDATE_STATE_PREPARING)
        attempt = Attempt(update, lease_id, serial, status, lease_seconds, self._clock() + lease_seconds)
        status.version = self._version_for(attempt, update.version if update.HasField("version") else None)
        if attempt.lora is not None:
            attempt.adapter_id = serial
        if not update.HasField("transfer"):  # reading files can take long, and waits for no one who could die
            attempt.expires = math.inf
        self.active = attempt
        return attempt, True

    def prepared(self, attempt: Attempt, written: Set[str]) -> None:
        """`written` has the tensors that it is known to bring."""
        if attempt.stop:
            raise attempt.stop
        if attempt.update.previous and self.previous:
            attempt.status.lineage = self.previous.lineage.number()
        elif attempt.lora is None and self.doubtful <= written:  # one that stays in doubt is no measure for others
            attempt.status.lineage = self._lineage.without(written).number()
        attempt.status.state = pb.UPDATE_STATE_PREPARED
        self.renew(attempt)

    def renew(self, attempt: Attempt) -> None:
        attempt.expires = self._clock() + attempt.lease_seconds

    def lapsed(self) -> Attempt | None:
        attempt = self.active
        return attempt if attempt and not attempt.stop and self._clock() > attempt.expires else None

    def commit(self, attempt: Attempt, version: int | None, lineage: int | None) -> bool:
        """Closes the gate. False if the update is applied already."""
        status = attempt.status
        if status.state in APPLIED:
            return False
        if status.HasField("failure"):
            raise from_failure(status.failure)
        if status.state != pb.UPDATE_STATE_PREPARED:
            raise Error(Reason.BUSY, f"update {status.update_id!r} is in another call; follow it with GetUpdate")
        if version is not None:
            status.version = self._version_for(attempt, version)
        attempt.diverged = lineage is not None and not (status.HasField("lineage") and status.lineage == lineage)
        status.state, attempt.closed_at = pb.UPDATE_STATE_COMMITTING, self._clock()
        return True

    def applied_weights(self, attempt: Attempt, written: Set[str], missing: Set[str]) -> None:
        """`missing` is what a partial update left out of its component."""
        update = attempt.update
        keeps = self.keeps(update)
        self.previous = Kept(self.path, self.digest, set(self.unwritten), self._lineage) if keeps else None
        self._lineage = self._lineage.after(update.update_id, written)
        if self._awaits_weights:
            self._awaits_weights = False
            self.doubt(missing, "its first update was partial")
        for names in (self.doubtful, self.unwritten):
            if names:
                names -= written
        self.header.version, self.header.update_id = attempt.status.version, update.update_id
        self.path = update.path if len(written) == len(self.needed) else ""
        self.digest, self.behind = attempt.digest, False
        self._epoch += 1
        attempt.status.state = pb.UPDATE_STATE_HELD
        if attempt.diverged and not self.doubtful:
            self.doubt(self.needed - written, "it missed an earlier update that the rest of the fleet has")

    def keeps(self, update: pb.Update) -> bool:
        """Whether the weights that `update` replaces are to be kept, and are worth keeping."""
        return update.keep_previous and not (update.previous or self.doubtful or self._awaits_weights)

    def rolled_back(self, attempt: Attempt, kept: Kept) -> None:
        self.applied_weights(attempt, frozenset(), frozenset())
        self.unwritten, self._lineage = kept.unwritten, kept.lineage
        if kept.path and not self.doubtful:  # a late joiner loads these files under the rollback's id
            self.path, self.digest = kept.path, kept.digest
            self._lineage = Lineage().after(attempt.update.update_id, frozenset(self.needed))

    def applied_adapter(self, attempt: Attempt) -> None:
        update, name = attempt.update, attempt.update.lora.name
        if name in self.loras:
            self.remove_adapter(name)
        self.faults.pop(f"lora {name}", None)
        self._adapter_ids = self._adapter_ids | {name: attempt.adapter_id}
        self.loras[name] = Lora(name=name, version=attempt.status.version, update_id=update.update_id)
        self.loras[name].component, self.loras[name].path = update.component, update.path
        if update.path:
            self.loras[name].MergeFrom(
                Lora(peft_config=update.lora.peft_config, adapter=update.lora.adapter, digest=attempt.digest)
            )
        attempt.status.state = pb.UPDATE_STATE_HELD

    def end(self, attempt: Attempt, error: Error | None = None, doubtful: Set[str] = frozenset()) -> None:
        """Gives up the lease and opens the gate: after a hold, or with the `error` that kept it from being applied."""
        if attempt is not self.active:
            return
        status = attempt.status
        self.time_pause(attempt)
        if status.state == pb.UPDATE_STATE_HELD or error is None:
            status.state = pb.UPDATE_STATE_COMMITTED
        else:
            status.state = pb.UPDATE_STATE_FAILED if doubtful else pb.UPDATE_STATE_ABORTED
            status.failure.CopyFrom(to_failure(error))
            self.doubt(doubtful, f"update {status.update_id!r} failed after it had begun to write")
            if attempt.adapter_id:
                self.retired.add(attempt.adapter_id)
        self.active, attempt.stop = None, None
        self._history.pop(status.update_id, None)
        self._history[status.update_id] = attempt
        _trim(self._history)
        self.spend(attempt.lease_id)

    def time_pause(self, attempt: Attempt) -> None:
        if attempt.closed_at is not None:
            attempt.status.pause_seconds = self._clock() - attempt.closed_at

    def spend(self, lease_id: str) -> None:
        """Keeps a late or repeated PrepareUpdate from taking the lease for a writer that has gone."""
        if lease_id:
            self._spent_leases[lease_id] = None
            _trim(self._spent_leases)

    def missed(self, update: pb.Update, names: Set[str]) -> None:
        """The rest of the fleet has applied `update`, which writes `names`."""
        earlier = self._history.get(update.update_id) or self.active
        if earlier and earlier.update.update_id == update.update_id and earlier.status.state in APPLIED:
            return
        name = update.lora.name if update.HasField("lora") else None
        held = self.header if name is None else self.loras.get(name, Lora())
        if held.update_id == update.update_id or (held.version > update.version and not update.rewind):
            return
        if name is None:
            self.behind = True
            self.doubt(names, f"the fleet went on to version {update.version} without it")
        else:
            self.faults[f"lora {name}"] = f"it missed version {update.version} of adapter {name!r}; add it again"

    def align(self, request: AlignRequest) -> None:
        """Takes a gateway's word for what it lacks of its fleet's weights and adapters."""
        self.require_no_writer()
        loras = {it.name: it for it in request.loras}
        if "start" in self.faults or request.header != self.header or loras != self.loras:
            raise Error(Reason.BUSY, "it has changed since the gateway read its status")
        if request.weights:
            self.behind = True
            self.doubt(self.needed.intersection(request.tensors) or self.needed, request.weights)
        self.faults = {key: it for key, it in self.faults.items() if key != "gateway" and not key.startswith("lora ")}
        self.faults |= {f"lora {name}": why for name, why in sorted(request.adapters.items())}

    # Other changes

    def need(self, names: Set[str]) -> None:
        """Sets what the engine needs. Doubt about the old names cannot be traced to the new ones, so it covers all."""
        self.doubtful = set(names) if self.doubtful else set()
        self.needed, self.unwritten = set(names), set(names)

    def doubt(self, names: Set[str], cause: str) -> None:
        if names:
            self.doubtful |= names
            self._doubt, self.path, self.previous = cause, "", None
            self._epoch += 1

    def discard_weights(self) -> None:
        self.doubt(self.needed, "a level-2 sleep discarded its weights")
        self.unwritten = set(self.needed)

    def remove_adapter(self, name: str) -> None:
        missed = self.faults.pop(f"lora {name}", None)
        if name in self.loras:
            del self.loras[name]
            self.retired.add(self._adapter_ids[name])
            self._adapter_ids = {other: it for other, it in self._adapter_ids.items() if other != name}
        elif not missed:
            raise unknown_adapter(name, self.loras)

    def _version_of(self, lora: str | None) -> int:
        return self.header.version if lora is None else self.loras.get(lora, Lora()).version

    def _version_for(self, attempt: Attempt, asked: int | None) -> int:
        current = self._version_of(attempt.lora)
        if asked is None:
            return current + 1
        if asked <= current and not attempt.update.rewind:
            raise Error(
                Reason.STALE_VERSION,
                f"version {asked} is not above the current {current}; leave it out, or pass rewind=True to go back",
            )
        return asked


def _trim(oldest_first: dict[str, Attempt] | dict[str, None]) -> None:
    if len(oldest_first) > _REMEMBERED:
        del oldest_first[next(iter(oldest_first))]
