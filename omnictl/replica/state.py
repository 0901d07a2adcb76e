"""What a replica knows, and the rules by which that changes. No threads, no I/O, and a clock that is handed in."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from omnictl import manifest as manifests
from omnictl import record as records
from omnictl.deadline import Clock
from omnictl.errors import Error, Reason, from_failure, listing, to_failure
from omnictl.internal.v1.member_pb2 import Part, Record, Stamp, Terms
from omnictl.recent import Recent
from omnictl.record import GATEWAY, Held
from omnictl.replica.attempt import Attempt, Removal, is_read_by_workers
from omnictl.replica.gate import GateState, WeightsVersion, unknown_adapter
from omnictl.replica.named import NamedAdapters
from omnictl.transaction import APPLIED
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import Header, Lora

_REMEMBERED = 1024


class KeptWeights(NamedTuple):
    """What the replica knew of the weights that the workers have kept for a rollback."""

    held: tuple[Held, ...]
    unwritten: set[str]


class State:
    """One replica's state. `Machine` holds the lock that guards it."""

    def __init__(
        self, address: str, incarnation: str, clock: Clock, serials: Iterator[int], wait_for_weights: bool = False
    ) -> None:
        """`serials` numbers the attempts and adapters. It rises from 1 or more."""
        self.header = Header(replica=address, incarnation=incarnation)
        #: What the caller of one of the engine's own routes has called the weights.
        self.label = ""
        #: The weights and adapters that the replica holds, and the record of what its fleet holds.
        self.held: tuple[Held, ...] = ()
        self.adapters = NamedAdapters()
        self.record = Record(stamp=Stamp())
        #: How the replica differs from the record: tensors that have other values, and adapters that it lacks.
        self.stale: Set[str] = frozenset()
        self.awaited: list[Lora] = []
        #: The checkpoint tensors that the engine needs, those that a failure has left in doubt, and those never sent.
        self.needed: set[str] = set()
        self.doubtful: set[str] = set()
        self.unwritten: set[str] = set()
        #: Set while the workers hold the weights from before the last update.
        self.previous: KeptWeights | None = None
        self.paused = False
        self.asleep: set[str] = set()
        self.falling_asleep = False
        #: Other causes of not being ready, each under a key that whoever set it removes.
        self.faults: dict[str, str] = {"start": "its workers are starting"}
        #: The attempts that hold a lease: one of the weights, or one for each of any number of adapters.
        self.active: list[Attempt] = []
        #: The latest attempts that were applied, oldest first.
        self.successes: collections.deque[Attempt] = collections.deque(maxlen=_REMEMBERED)
        #: Why each retired adapter that the engine failed to unload is still there.
        self.stuck: dict[int, str] = {}
        self._clock = clock
        self._awaits_weights = wait_for_weights
        #: Why the replica could not load what it lacks, from the fleet's files or from a peer.
        self.obstacle = ""
        #: Why tensors are in doubt.
        self._doubt = ""
        self._epoch = 0
        self._serial = serials
        #: The attempts that have ended, by update id.
        self._history: Recent[str, Attempt] = Recent(_REMEMBERED)
        self._spent_leases: Recent[str, None] = Recent(_REMEMBERED)

    # What follows from the state

    @property
    def loras(self) -> Mapping[str, Lora]:
        return self.adapters.loras

    def not_ready(self) -> Error | None:
        """The error with which requests are refused, or None if the replica is ready."""
        if self.asleep:
            return Error(Reason.ASLEEP, f"it is asleep ({', '.join(sorted(self.asleep))}); wake it")
        causes = list(self.faults.values())
        if self.doubtful:
            causes.append(f"{self._doubt}; send {listing(sorted(self.doubtful), 5)} again")
        if behind := self.behind():
            causes.append(behind)
        if causes:
            return Error(Reason.NOT_READY, "; ".join(causes))
        if self._awaits_weights:
            return Error(Reason.NOT_READY, "it waits for its first update")
        return None

    def behind(self) -> str:
        """What the replica lacks of the fleet's weights and adapters, and the way out. Empty if nothing."""
        causes = [f"it lacks version {lora.version} of adapter {lora.name!r}; add that again" for lora in self.awaited]
        if self.stale:
            names = listing(heapq.nsmallest(5, self.stale)) + (" and more" if len(self.stale) > 5 else "")
            causes.insert(
                0, f"it does not hold its fleet's version {self.record.version} of the weights; send {names} again"
            )
        if causes and self.obstacle:
            causes.append(self.obstacle)
        return "; ".join(causes)

    def lacking(self) -> Set[str]:
        """The tensors that the replica needs before it can serve its fleet's weights."""
        return self.needed if self._awaits_weights else self.stale | self.doubtful

    def source(self) -> Part:
        """The part whose files hold all of the replica's weights. It is empty if no files do."""
        whole = len(self.held) == 1 and not self.doubtful
        return self.held[0].part if whole and self.held[0].part.path else Part()

    def wrote_last(self, update_id: str, names: Set[str]) -> bool:
        """Whether these tensors are as that update left them, so that a delta against it applies."""
        own = (held.names for held in self.held if held.update_id == update_id)
        # Tensors that are stale may come from another run, which has used the same id.
        trusted = self.doubtful.isdisjoint(names) and self.stale.isdisjoint(names)
        return trusted and any(names is held or names <= held for held in own)

    def applied(self, update_id: str) -> bool:
        attempt = self._known(update_id)
        return attempt is not None and attempt.status.state in APPLIED

    def superseded(self, attempt: Attempt) -> bool:
        """Whether any of what an applied attempt wrote has been replaced."""
        if attempt.lora is not None:
            return self.loras.get(attempt.lora, Lora()).update_id != attempt.update.update_id
        if attempt.part is None:
            return self.header.update_id != attempt.update.update_id
        return not any(
            held.part is attempt.part and len(held.names) == len(held.written) and self.doubtful.isdisjoint(held.names)
            for held in self.held
        )

    def switching(self) -> list[Attempt]:
        """The updates for which requests wait."""
        closing = (pb.UPDATE_STATE_COMMITTING, pb.UPDATE_STATE_DRAINED, pb.UPDATE_STATE_HELD)
        return [attempt for attempt in self.active if attempt.status.state in closing]

    def closed(self) -> bool:
        """Whether the gate holds all new requests back."""
        return self.paused or self.falling_asleep or any(attempt.lora is None for attempt in self.switching())

    def may_step(self) -> bool:
        """Whether the engine itself should run.

        A closed gate is not the only obstacle, since kept requests are past it.
        """
        return not (self.closed() or self.asleep or self.doubtful or self.stale)

    def gate_state(self) -> GateState:
        return GateState(
            refusal=self.not_ready(),
            closed=self.closed(),
            held_adapters={attempt.lora for attempt in self.switching() if attempt.lora},
            weights=WeightsVersion(self.header.version, self.header.update_id),
            label=self.label,
            epoch=self._epoch,
            adapters=self.adapters.ids,
            loras=self.loras,
        )

    def report(self, attempt: Attempt) -> pb.UpdateStatus:
        status = pb.UpdateStatus(header=self.header, behind=self.behind(), stale=bool(self.stale))
        status.MergeFrom(attempt.status)
        status.superseded = status.state == pb.UPDATE_STATE_COMMITTED and self.superseded(attempt)
        if attempt.keeps_record:
            status.record = self.record.SerializeToString()
        return status

    def find(self, update_id: str) -> Attempt:
        if attempt := self._known(update_id):
            return attempt
        raise Error(Reason.UNKNOWN_UPDATE, f"it knows no update {update_id!r}; if it restarted, prepare again")

    def _known(self, update_id: str) -> Attempt | None:
        open_attempts = (attempt for attempt in self.active if attempt.update.update_id == update_id)
        return next(open_attempts, None) or self._history.get(update_id)

    def holder(self, update: pb.Update | None = None) -> Attempt | None:
        """An attempt whose lease stands in the way of `update`, or of a change of the whole engine."""
        return next((attempt for attempt in self.active if update is None or attempt.excludes(update)), None)

    def leased(self, lease: pb.Lease) -> Attempt:
        """The attempt that `lease` belongs to. Raises if another attempt has replaced it.

        Another writer may have applied other content under the same id, so the id alone proves nothing.
        """
        attempt = self.find(lease.update_id)
        if attempt.lease_id != lease.lease_id and lease.lease_id not in attempt.later_leases:
            raise Error(Reason.ABORTED, f"another attempt at update {lease.update_id!r} has replaced this one")
        return attempt

    def require_awake(self) -> None:
        if "weights" in self.asleep or self.falling_asleep:
            raise Error(Reason.ASLEEP, 'its weights are asleep; call wake(tags=["weights"]) first')

    def require_no_writer(self, update: pb.Update | None = None) -> None:
        if holder := self.holder(update):
            left = holder.expires - self._clock()
            lapse = f", or for its lease to lapse in {left:.0f} s" if 0 < left < math.inf else ""
            name = holder.update.update_id
            raise Error(Reason.BUSY, f"update {name!r} holds the lease; wait for it to end{lapse}")

    # An update's steps

    def begin(self, update: pb.Update, lease_id: str, lease_seconds: float, keeps_record: bool) -> tuple[Attempt, bool]:
        """Gives the lease to a new attempt, or finds the one that this call repeats.

        Returns it, and whether it is new.
        """
        for active in self.active:
            if (active.update.update_id, active.lease_id) == (update.update_id, lease_id):
                return active, False
        earlier = self._applied_before(update)
        if earlier:
            earlier.keeps_record |= keeps_record
            compares = not update.previous and (is_read_by_workers(update) or update.HasField("lora"))
            if earlier.lease_id == lease_id != "" or not compares:
                earlier.later_leases.add(lease_id)
                return earlier, False  # the owner of a transfer's tensors compares their digest itself
        if lease_id in self._spent_leases:
            raise Error(Reason.ABORTED, f"lease {lease_id!r} has ended; prepare again with a new lease id")
        self.require_no_writer(update)
        self.require_awake()
        kept = self.adapters.previous(update.lora.name) if update.previous and update.HasField("lora") else None
        if update.previous and not kept and self.previous is None:
            raise Error(Reason.WRONG_STATE, "it has kept no weights to return to; pass keep_previous=True to an update")
        serial = next(self._serial)
        status = pb.UpdateStatus(update_id=update.update_id, state=pb.UPDATE_STATE_PREPARING)
        attempt = Attempt(update, lease_id, serial, status, lease_seconds, self._clock() + lease_seconds)
        attempt.began = self._clock()
        attempt.keeps_record = keeps_record
        attempt.serial_before = self.record.stamp.serial
        attempt.repeats = earlier
        if not earlier:
            asked = update.version if update.HasField("version") else None
            status.version = asked if keeps_record and asked is not None else self._version_for(update, asked)
        if kept:
            attempt.staged_digest = kept.lora.digest
        elif attempt.lora is not None and not earlier:
            attempt.adapter_id = serial
        if not update.HasField("transfer"):  # reading files can take long, and waits for no one who could die
            attempt.expires = math.inf
        self.active.append(attempt)
        return attempt, True

    def prepared(self, attempt: Attempt) -> Attempt:
        """Marks a staged attempt as prepared.

        Returns the attempt to report on, which for a repeat is the earlier one.
        """
        if attempt.stop:
            raise attempt.stop
        if earlier := attempt.repeats:
            if attempt.staged_digest != earlier.staged_digest:
                raise manifests.reused_id(attempt.update.update_id, "with other tensors or values")
            earlier.later_leases.add(attempt.lease_id)
            self.active.remove(attempt)
            return earlier
        if attempt.lora is not None:
            self._expect(attempt, self._digest_on_record(attempt.update))
        attempt.status.state = pb.UPDATE_STATE_PREPARED
        self.renew(attempt)
        return attempt

    def renew(self, attempt: Attempt) -> None:
        attempt.expires = self._clock() + attempt.lease_seconds

    def lapsed(self) -> list[Attempt]:
        return [attempt for attempt in self.active if not attempt.stop and self._clock() > attempt.expires]

    def close_gate(self, attempt: Attempt) -> bool:
        """Closes the gate for a prepared attempt. Returns False if it is drained or applied already."""
        status = attempt.status
        if status.state in APPLIED or status.state == pb.UPDATE_STATE_DRAINED:
            return False
        if status.HasField("failure"):
            raise from_failure(status.failure)
        if status.state != pb.UPDATE_STATE_PREPARED:
            raise Error(Reason.BUSY, f"update {status.update_id!r} is in another call; follow it with GetUpdate")
        status.state = pb.UPDATE_STATE_COMMITTING
        attempt.closed_at = self._clock()
        return True

    def commit(self, attempt: Attempt, version: int | None, terms: Terms | None) -> bool:
        """Settles the update's version and its place in the record, and closes the gate.

        Returns False if the update is applied already.
        """
        update, status = attempt.update, attempt.status
        if status.state in APPLIED:
            if terms and terms.stamp.serial > self.record.stamp.serial and not self.superseded(attempt):
                self._adopt_applied(attempt, terms)
            return False
        if status.state not in (pb.UPDATE_STATE_PREPARED, pb.UPDATE_STATE_DRAINED):
            self.close_gate(attempt)  # In any of these states, this raises.
        if attempt.catching_up and records.current(self.record, update).update_id != update.update_id:
            raise Error(Reason.ABORTED, "the fleet has gone on to another update")
        if terms is None:
            status.version = self._version_for(update, status.version if version is None else version)
            attempt.base = self.record
            attempt.stamp = records.next_stamp(self.record, update.update_id, 1)
        elif self.record.stamp.serial > max(attempt.serial_before, terms.base.stamp.serial):
            raise Error(Reason.ABORTED, "another writer has updated the fleet since the prepare; send it again")
        else:
            self._expect(attempt, terms.digest)
            if version is not None:
                status.version = version
            attempt.base, attempt.stamp = terms.base, terms.stamp
            attempt.rebase()
            self.align(attempt.less_removed(attempt.base))
        if not attempt.expected_digest and not update.digest:
            self._expect(attempt, self._digest_on_record(update))
        self.close_gate(attempt)
        status.state = pb.UPDATE_STATE_COMMITTING
        return True

    def applied_weights(self, attempt: Attempt, part: Part, written: Set[str], missing: Set[str]) -> None:
        """Records that `written` has been applied. `missing` is what a partial update left out of its component."""
        update = attempt.update
        self.previous = KeptWeights(self.held, set(self.unwritten)) if self.keeps(update) else None
        base = attempt.base or self.record
        on_record = base.update_id == update.update_id and base.parts
        part.serial = base.parts[-1].serial if on_record else attempt.stamp.serial
        attempt.part = part
        attempt.status.digest = part.digest
        self.held = records.overwritten(self.held, Held(update.update_id, part, written, written))
        if self._awaits_weights:
            self._awaits_weights = False
            self.doubt(missing, "its first update was partial")
        # Subtracting from an empty set would still walk all of `written`.
        if self.doubtful:
            self.doubtful -= written
        if self.unwritten:
            self.unwritten -= written
        self._applied(attempt)

    def caught_up(self, attempt: Attempt, written: Set[str]) -> None:
        """Records that a peer has given the replica all that it lacked, so that it holds what the record says."""
        assert attempt.peer is not None
        self.held = records.as_held(self.record, self.needed)
        self.previous = None
        self._awaits_weights = False
        self.doubtful -= written
        self.unwritten -= written
        attempt.label = attempt.peer.label
        attempt.status.digest = records.digest_of(self.record, attempt.update)
        self._applied(attempt)

    def keeps(self, update: pb.Update) -> bool:
        """Whether the weights that `update` replaces are to be kept, and are worth keeping."""
        return update.keep_previous and not (update.previous or self.doubtful or self.stale or self._awaits_weights)

    def rolled_back(self, attempt: Attempt, kept: KeptWeights) -> None:
        self.held, self.unwritten = kept
        self.previous = None
        self._applied(attempt)

    def applied_adapter(self, attempt: Attempt) -> None:
        """Points the adapter's name at the id that was loaded, or for a rollback at the one that was kept."""
        update, name, lora = attempt.update, attempt.update.lora.name, Lora()
        if update.previous:
            adapter_id, kept = self.adapters.previous(name)
            lora.CopyFrom(kept)
        else:
            adapter_id = attempt.adapter_id
            lora.name, lora.component = name, update.component
        if update.path:
            lora.path, lora.peft_config, lora.adapter = update.path, update.lora.peft_config, update.lora.adapter
        lora.version, lora.update_id = attempt.status.version, update.update_id
        lora.digest = attempt.status.digest = attempt.staged_digest
        has_the_fleets = all(awaited.name != name for awaited in self.awaited)
        keep_previous = update.keep_previous and has_the_fleets and not update.previous
        self.adapters.switch(adapter_id, lora, keep_previous=keep_previous)
        attempt.rebase()
        self._applied(attempt)
        if self.record.stamp.update_id != update.update_id:
            return
        for other in self.active:  # The open updates of other adapters must build on this one.
            if other is not attempt:
                other.beside[self.record.stamp.width] = self.record
                other.serial_before = max(other.serial_before, self.record.stamp.serial)

    def end(self, attempt: Attempt, error: Error | None = None, doubtful: Set[str] = frozenset()) -> None:
        """Gives up the lease and opens the gate: after a hold, or with the `error` that kept it from being applied."""
        if attempt not in self.active:
            return
        status = attempt.status
        self.time_pause(attempt)
        attempt.seconds = self._clock() - attempt.began
        if status.state == pb.UPDATE_STATE_HELD or error is None:
            status.state = pb.UPDATE_STATE_COMMITTED
        else:
            status.state = pb.UPDATE_STATE_FAILED if doubtful else pb.UPDATE_STATE_ABORTED
            status.failure.CopyFrom(to_failure(error))
            self.doubt(doubtful, f"update {status.update_id!r} failed after it had begun to write")
            if attempt.adapter_id:
                self.adapters.retired.add(attempt.adapter_id)
        self.active.remove(attempt)
        attempt.stop = None
        attempt.beside = {}
        earlier = self._history.pop(status.update_id, None)
        # A failed repeat does not replace the success that it repeated.
        stands = earlier and earlier.status.state == pb.UPDATE_STATE_COMMITTED and status.HasField("failure")
        self._history[status.update_id] = earlier if earlier and stands and attempt.repeats else attempt
        self.spend(attempt.lease_id)

    def time_pause(self, attempt: Attempt) -> None:
        if attempt.closed_at is not None:
            attempt.status.pause_seconds = self._clock() - attempt.closed_at

    def spend(self, lease_id: str) -> None:
        """Keeps a late or repeated PrepareUpdate from taking the lease for a writer that has gone."""
        if lease_id:
            self._spent_leases[lease_id] = None

    def is_spent(self, lease_id: str) -> bool:
        return lease_id in self._spent_leases

    # The fleet's record

    def align(self, record: Record) -> None:
        """Takes a keeper's word for what the fleet holds, and drops the adapters that the fleet does not have."""
        if record.stamp.run != self.record.stamp.run and self.record.stamp.run:
            # Another run may use the same update ids for other contents.
            for update_id, known in list(self._history.items()):
                if not _is_on_record(known, record):
                    del self._history[update_id]
        if record.stamp.width == GATEWAY:
            self.faults.pop("gateway", None)
        for name in self.loras.keys() - {lora.name for lora in record.loras} - set(record.local_loras):
            self.adapters.remove(name)
        self._compare(record)

    def told(self, record: Record) -> None:
        """Takes the record of an update that the replica was left out of, unless it has heard of a later one."""
        if records.order(record.stamp) >= records.order(self.record.stamp):
            self.align(record)

    def _compare(self, record: Record) -> None:
        """Stores `record`, and works out what the replica lacks of it."""
        if record.stamp.serial != self.record.stamp.serial:
            self.obstacle = ""
        self.record = record
        self.awaited = records.awaited_adapters(self.loras, record)
        self.stale = records.stale_tensors(self.held, record, self.needed)
        if self.stale:
            self.previous = None
        for lora in self.awaited:
            self.adapters.forget_previous(lora.name)

    def _applied(self, attempt: Attempt) -> None:
        """Moves an attempt to HELD, and enters it in the record."""
        if attempt.lora is None:
            self.header.version, self.header.update_id = attempt.status.version, attempt.update.update_id
            self.label = attempt.label
            self._epoch += 1
        attempt.status.state = pb.UPDATE_STATE_HELD
        base = attempt.base or self.record
        on_record = records.current(base, attempt.update).update_id == attempt.update.update_id
        overtaken = self.record.stamp.serial > attempt.stamp.serial
        self.align(self.record if on_record or overtaken else self._record_after(attempt, base))

    def _adopt_applied(self, attempt: Attempt, terms: Terms) -> None:
        """Enters in the fleet's record an update that only this replica had applied."""
        if records.current(terms.base, attempt.update).update_id == attempt.update.update_id:
            self.align(terms.base)
        elif attempt.status.version > records.current(terms.base, attempt.update).version or attempt.update.rewind:
            attempt.stamp = terms.stamp
            self.align(self._record_after(attempt, terms.base))

    def _record_after(self, attempt: Attempt, base: Record) -> Record:
        if attempt.lora is None:
            record = records.with_weights(base, attempt.stamp, attempt.status.version, attempt.part)
        else:
            record = records.with_adapter(base, attempt.stamp, self.loras[attempt.lora])
        return attempt.less_removed(record)

    def _applied_before(self, update: pb.Update) -> Attempt | None:
        """The applied attempt that `update` repeats, or None.

        It is None too if the update must be applied again, because the fleet holds it and this replica no longer does.
        """
        earlier = self._history.get(update.update_id)
        if earlier is None or earlier.status.state != pb.UPDATE_STATE_COMMITTED:
            return None
        superseded = self.superseded(earlier) or (earlier.lora is None and bool(self.stale or self.doubtful))
        if superseded and not update.previous and records.current(self.record, update).update_id == update.update_id:
            return None
        if _target(earlier.update) != _target(update):
            raise manifests.reused_id(update.update_id, f"and was {_target(earlier.update)}")
        if self.superseded(earlier) and update.rewind:
            raise manifests.reused_id(update.update_id, f"as version {earlier.status.version}, and has been replaced")
        return earlier

    def _digest_on_record(self, update: pb.Update) -> int:
        on_record = records.current(self.record, update).update_id == update.update_id
        return records.digest_of(self.record, update) if on_record else 0

    @staticmethod
    def _expect(attempt: Attempt, digest: int) -> None:
        """Sets the digest that the attempt's content must have. A staged adapter is checked at once."""
        attempt.expected_digest = digest
        if attempt.lora is not None and digest and attempt.staged_digest not in (0, digest):
            raise manifests.reused_id(attempt.update.update_id, "with other tensors or values")

    # Other changes

    def need(self, names: Set[str]) -> None:
        """Sets what the engine needs. Doubt about the old names cannot be traced to the new ones, so it covers all."""
        self.doubtful = set(names) if self.doubtful else set()
        self.needed, self.unwritten = set(names), set(names)
        self._compare(self.record)

    def doubt(self, names: Set[str], cause: str) -> None:
        """Puts tensors in doubt. The replica is not ready until they are written again."""
        if names:
            self.doubtful |= names
            self._doubt = cause
            self.previous = None
            self._epoch += 1

    def discard_weights(self, kept_components: Collection[str]) -> None:
        lost = {name for name in self.needed if name.partition(".")[0] not in kept_components}
        self.doubt(lost, "a level-2 sleep discarded its weights")
        self.unwritten |= lost

    def remove_adapter(self, name: str, width: int, update_ids: Sequence[str]) -> None:
        """Removes an adapter's name. With `update_ids`, it does so only if one of those updates made the adapter.

        `width` is the number of replicas that get the same call.
        """
        on_record = [lora for lora in self.record.loras if lora.name == name]
        known = [*on_record, *([self.loras[name]] if name in self.loras else [])]
        if not known:
            raise unknown_adapter(name, self.loras)
        if update_ids and known[0].update_id not in update_ids:
            later = f"adapter {name!r} has been replaced by update {known[0].update_id!r}"
            raise Error(Reason.UNKNOWN_ADAPTER, f"{later} since the removal was sent; send it again to remove that")
        for attempt in self.active:
            attempt.removed += [Removal(lora, width) for lora in on_record]
        self.adapters.remove(name)
        self._compare(records.without_adapter(self.record, name, width))

    def next_version(self, update: pb.Update) -> int:
        return self._version_for(update, None)

    def _version_for(self, update: pb.Update, asked: int | None) -> int:
        on_record = records.current(self.record, update)
        if on_record.update_id == update.update_id:
            return on_record.version
        own = self.loras.get(update.lora.name, Lora()) if update.HasField("lora") else self.header
        present = max((known.version for known in (own, on_record) if known.update_id), default=None)
        return records.version_after(present, update, asked)


def _is_on_record(attempt: Attempt, record: Record) -> bool:
    entry, status = records.current(record, attempt.update), attempt.status
    same_name = (entry.update_id, entry.version) == (status.update_id, status.version)
    return same_name and status.digest != 0 and status.digest == records.digest_of(record, attempt.update)


def _target(update: pb.Update) -> str:
    """What an update changes and from where, in words. A repeat must have the same."""
    what = f"adapter {update.lora.name!r}" if update.HasField("lora") else "the weights"
    if update.previous:
        return f"a rollback of {what}"
    where = f" of {update.component!r}" if update.component else ""
    return f"an update of {what}{where} from {'files on the engine' if update.path else 'a trainer'}"
