"""An update on one replica, from prepare to release."""

from __future__ import annotations

import functools
import logging
import math
import uuid
from collections.abc import Sequence

from omnictl import history, telemetry
from omnictl import manifest as manifests
from omnictl import offer as offers
from omnictl import record as records
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, listing
from omnictl.internal.v1 import worker_pb2 as work
from omnictl.internal.v1.member_pb2 import AlignRequest, AlignResponse, Record, Terms
from omnictl.internal.v1.peer_pb2 import PeerOffer
from omnictl.replica.adapters import Adapters
from omnictl.replica.attempt import LONGEST_ID, Attempt, is_read_by_workers
from omnictl.replica.leases import Leases
from omnictl.replica.machine import Machine
from omnictl.replica.manifests import Manifest, Manifests
from omnictl.replica.ranks import raise_failures
from omnictl.v1 import weight_service_pb2 as pb

_log = logging.getLogger("omnictl")
_DEFAULT_LEASE, _LONGEST_LEASE = 60.0, 3600.0
#: A drain leaves a tenth of the call's time to the write, or this much.
_WRITE_SECONDS = 30.0
_OPTION_TYPES = {"flag": bool, "number": int, "text": str}


class Updates:
    """Answers the calls of an update's steps. `Service` adds the replica's other calls."""

    def __init__(self, machine: Machine, roots: Sequence[str] | None) -> None:
        """`roots` has the folders that paths may lie in. Empty allows any path, and None allows none."""
        self._machine, self._state, self._ranks = machine, machine.state, machine.ranks
        self._roots = roots
        self._manifests = Manifests(machine)
        self._adapters = Adapters(machine)
        self._history = history.History(machine.state)
        self._leases = Leases(machine, self._history, self._adapters)
        #: The active attempt's manifest. None for an adapter, and for a stream that names its tensors as they come.
        self._manifest: Manifest | None = None

    def PlanUpdate(self, request: pb.PlanUpdateRequest, deadline: Deadline) -> pb.PlanUpdateResponse:
        return pb.PlanUpdateResponse(replicas=[self._manifests.plan(request, deadline)])

    def PrepareUpdate(self, request: pb.PrepareUpdateRequest, deadline: Deadline) -> pb.PrepareUpdateResponse:
        _check_ids(request.lease_id)
        seconds = request.lease_seconds or _DEFAULT_LEASE
        if not 0 < seconds <= _LONGEST_LEASE:
            raise Error(Reason.INVALID_ARGUMENT, f"lease_seconds must be above 0 and at most {_LONGEST_LEASE:.0f}")
        attempt = self._prepare(request.update, request.lease_id, seconds, deadline, keeps_record=request.keeps_record)
        return pb.PrepareUpdateResponse(replicas=[self._report(attempt)])

    def DrainUpdate(self, request: pb.DrainUpdateRequest, deadline: Deadline) -> pb.DrainUpdateResponse:
        machine = self._machine
        with machine.changing() as state:
            attempt = state.leased(request.lease)
            due = state.close_gate(attempt)
        if due:
            attempt.traceparent = telemetry.carried()
            deadline = _before_the_write(deadline)
            self._leases.drain(attempt, deadline)
            # The engine may be in a long step, or busy with another call. The commit must not have to wait for that.
            job = machine.pause_engine if attempt.lora is None else lambda: None
            try:
                machine.on_engine("the drain", job, deadline)
                with machine.changing():
                    if attempt.stop:
                        raise attempt.stop
                    attempt.status.state = pb.UPDATE_STATE_DRAINED
            except Error as error:
                raise self._leases.fail(attempt, error) from None
        if request.take_turn:
            self._leases.take_turn(attempt, deadline)
        return pb.DrainUpdateResponse(replicas=[self._report(attempt)])

    def CommitUpdate(self, request: pb.CommitUpdateRequest, deadline: Deadline) -> pb.CommitUpdateResponse:
        terms = records.parse(Terms, request.terms) if request.terms else None
        with self._machine.aligning() as state:
            attempt = state.leased(request.lease)
            drained = attempt.status.state == pb.UPDATE_STATE_DRAINED
            due = state.commit(attempt, request.version if request.HasField("version") else None, terms)
        if due:
            if not drained:
                attempt.traceparent = telemetry.carried()
                self._leases.drain(attempt, _before_the_write(deadline))
            self._commit(attempt, request.hold, deadline)
        return pb.CommitUpdateResponse(replicas=[self._report(attempt)])

    def run(
        self, update: pb.Update, deadline: Deadline, *, catching_up: bool = False, peer: PeerOffer | None = None
    ) -> pb.UpdateStatus:
        """Prepares and commits, under a lease that lasts as long as the call."""
        attempt = self._prepare(update, uuid.uuid4().hex, math.inf, deadline, peer=peer)
        attempt.catching_up = catching_up
        lease = pb.Lease(update_id=update.update_id, lease_id=attempt.lease_id)
        try:
            [status] = self.CommitUpdate(pb.CommitUpdateRequest(lease=lease), deadline).replicas
        except Error as error:
            self._leases.stop(attempt, error)
            raise
        status.ClearField("record")
        return status

    def ReleaseUpdate(self, request: pb.ReleaseUpdateRequest, deadline: Deadline) -> pb.ReleaseUpdateResponse:
        lease = request.lease
        with self._machine.changed:
            attempt = self._state.leased(lease)
            progress = attempt.status.state
        if progress == pb.UPDATE_STATE_HELD:
            self._machine.on_engine("the release", lambda: self._leases.release(attempt), deadline)
        elif progress != pb.UPDATE_STATE_COMMITTED:
            raise Error(Reason.WRONG_STATE, f"update {lease.update_id!r} has not been applied; commit or abort it")
        return pb.ReleaseUpdateResponse(replicas=[self._report(attempt)])

    def AbortUpdate(self, request: pb.AbortUpdateRequest, _: Deadline) -> pb.AbortUpdateResponse:
        _check_ids(request.lease.lease_id, request.missed.lora.name)
        with self._machine.aligning() as state:
            state.spend(request.lease.lease_id)
            if request.record:
                state.told(records.parse(Record, request.record))
            elif request.HasField("missed") and not state.applied(request.missed.update_id):
                state.told(records.after_missed(state.record, request.missed, 1, self._names(request.missed)))
            try:
                attempt = state.leased(request.lease)
            except Error:  # The prepare never arrived, and now it would be refused.
                update_id = request.lease.update_id
                status = pb.UpdateStatus(header=state.header, update_id=update_id, state=pb.UPDATE_STATE_ABORTED)
                return pb.AbortUpdateResponse(replicas=[status])
        self._leases.stop(attempt, Error(Reason.ABORTED, "its writer aborted the update"))
        return pb.AbortUpdateResponse(replicas=[self._report(attempt)])

    def RenewLease(self, request: pb.RenewLeaseRequest, _: Deadline) -> pb.RenewLeaseResponse:
        with self._machine.changing() as state:
            attempt = state.leased(request.lease)
            attempt.renewals += 1
            if attempt.expires != math.inf:
                state.renew(attempt)
        return pb.RenewLeaseResponse(replicas=[self._report(attempt)])

    def Align(self, request: AlignRequest, _: Deadline) -> AlignResponse:
        with self._machine.aligning() as state:
            latest = request.record.stamp.update_id
            writing = any(attempt.stamp.serial or attempt.update.update_id == latest for attempt in state.active)
            if writing or (request.incarnation, request.seen) != (state.header.incarnation, state.record.stamp):
                raise Error(Reason.BUSY, "it has changed since its status was read")
            state.align(request.record)
        return AlignResponse()

    def GetUpdate(self, request: pb.GetUpdateRequest, _: Deadline) -> pb.GetUpdateResponse:
        with self._machine.changed:
            return pb.GetUpdateResponse(replicas=[self._report(self._state.find(request.update_id))])

    def ListUpdates(self, _request: pb.ListUpdatesRequest, _: Deadline) -> pb.ListUpdatesResponse:
        return pb.ListUpdatesResponse(updates=self._history.entries())

    def ReportFailure(self, request: pb.ReportFailureRequest, _: Deadline) -> pb.ReportFailureResponse:
        entry = request.update
        _check_ids(entry.update_id, entry.lease_id, entry.adapter, entry.label)
        entry.ClearField("replicas")
        self._history.reported(entry)
        return pb.ReportFailureResponse()

    def _prepare(
        self,
        update: pb.Update,
        lease_id: str,
        lease_seconds: float,
        deadline: Deadline,
        *,
        keeps_record: bool = False,
        peer: PeerOffer | None = None,
    ) -> Attempt:
        """Checks the update, takes the lease and stages it. Returns the attempt to report on."""
        update.update_id = update.update_id or uuid.uuid4().hex
        try:
            _check_ids(update.update_id, update.lora.name, update.transfer.transfer_id)
            self._machine.require_workers()
            if peer is None:
                _check_source(update, self._machine, self._roots is not None)
            _check_update(update, self._machine)
            with self._machine.changing() as state:
                self._machine.wait_for_lease(deadline, update, lease_id)
                attempt, new = state.begin(update, lease_id, lease_seconds, keeps_record)
        except Error as error:
            self._history.failed(history.failure(update, lease_id, error), writer_reports=keeps_record)
            raise
        if not new:
            return attempt
        attempt.peer = peer
        try:
            self._stage(attempt, deadline)
            with self._machine.changing() as state:
                reported = state.prepared(attempt)
        except Exception as exception:
            raise self._leases.fail(attempt, attempt.stop or as_error(exception)) from exception
        finally:
            attempt.forget_offer()
        if attempt.repeats:
            self._ranks.drop(attempt.key)
        return reported

    def _stage(self, attempt: Attempt, deadline: Deadline) -> None:
        """Has the workers take in and check the update's tensors. An adapter is loaded too."""
        update, status = attempt.update, attempt.status
        if update.previous and attempt.lora is not None:  # The engine still holds the adapter to return to.
            return
        request = work.StageRequest(key=attempt.key, update=update, roots=self._roots, peer=attempt.peer)
        manifest, base = None, update.transfer.base_update_id
        if (is_read_by_workers(update) or attempt.peer) and attempt.lora is None:
            self._ranks.stage(request, deadline)  # opens the files, so that names are checked before values are read
            manifest = self._manifests.of_files(attempt, deadline)
        elif update.transfer.manifest_fingerprint:
            manifest = self._manifests.of_transfer(update)
        if manifest:
            manifest.require_whole(update.partial)
            if attempt.peer and (absent := set(attempt.peer.wanted) - manifest.written):
                raise Error(Reason.MISSING_TENSOR, f"the peer cannot give {listing(sorted(absent), 3)}")
        if base and not self._state.wrote_last(base, manifest.written if manifest else self._names(update)):
            raise manifests.no_base()
        staged = self._ranks.stage(request, deadline)
        status.tensors, status.bytes, attempt.staged_digest = staged.tensors, staged.bytes, staged.digest
        self._manifest = manifest
        if attempt.adapter_id:
            self._adapters.load(attempt, deadline)

    def _commit(self, attempt: Attempt, hold: bool, deadline: Deadline) -> None:
        def job() -> None:
            if attempt.lora is None:
                self._write(attempt, deadline)
            else:
                self._switch_adapter(attempt)
            if not hold or attempt.stop:
                self._leases.release(attempt)

        give_up = functools.partial(self._leases.fail, attempt)
        self._machine.on_engine("the commit", job, deadline, give_up, writes=lambda: attempt.writing)

    def _begin_writing(self, attempt: Attempt) -> None:
        """Call it under the lock.

        Until here, the call that waits for the control thread can still give the update up.
        """
        if attempt not in self._state.active:
            raise Error(Reason.ABORTED, "the update was given up while the engine was busy")
        if attempt.stop:
            raise attempt.stop
        attempt.writing = True

    def _write(self, attempt: Attempt, deadline: Deadline) -> None:
        """Writes the weights on every rank, and checks the result.

        Runs on the control thread, behind the closed gate.
        """
        machine, update, status = self._machine, attempt.update, attempt.status
        manifest = self._manifest
        # Whether any weight was changed, and whether a stream brought other tensors than were planned.
        touched = departed = False
        kept = None
        try:
            machine.pause_engine()
            with machine.changed:
                self._begin_writing(attempt)
                kept = self._state.previous
                self._state.previous = None
            if update.previous and kept is None:
                raise Error(Reason.WRONG_STATE, "the kept weights were lost after the prepare; send an update")
            touched = departed = True  # unless every rank says otherwise
            write = work.Write(key=attempt.key, version=status.version, seconds=deadline.sooner().left())
            with telemetry.span("apply", version=status.version):
                outcomes = self._ranks.run(work.Command(write=write))
                touched = any(outcome.written.touched for outcome in outcomes)
                departed = any(outcome.written.changed for outcome in outcomes)
                raise_failures(outcomes)
            if not update.previous:
                manifest = self._manifests.as_written(update, manifest, outcomes)
                manifest.require_whole(update.partial)
                manifest.check_digests(outcomes)
                part = None if attempt.peer else self._manifests.part(attempt, manifest, outcomes)
            with telemetry.span("clear_caches"):
                machine.engine.clear_caches()
            machine.engine.label(status.version)
        except Exception as exception:
            error = as_error(exception, Reason.ENGINE_FAILED)
            if touched and self._undo(attempt):
                touched = False
                error = Error(error.reason, f"{error.message}. The previous weights are back")
            # A stream may have departed from the manifest that it was prepared with.
            known = manifest.written if manifest and not departed else self._names(update)
            error = self._leases.fail(attempt, error, known if touched else set())
            if touched:
                machine.gate.abort()  # kept requests must not go on with a mixed model
            machine.resume_if_due()
            raise error from exception
        with machine.changing() as state:
            if manifest is None:
                assert kept is not None
                return state.rolled_back(attempt, kept)
            status.tensors, status.bytes = len(manifest.tensors), manifest.bytes
            status.replayed_bytes = sum(outcome.written.replayed_bytes for outcome in outcomes)
            status.reloaded_bytes = sum(outcome.written.reloaded_bytes for outcome in outcomes)
            if part is None:
                return state.caught_up(attempt, manifest.written)
            state.applied_weights(attempt, part, manifest.written, manifest.missing)

    def _undo(self, attempt: Attempt) -> bool:
        """Puts back what a failed write replaced, and returns whether every rank has. Runs on the control thread."""
        if not self._state.keeps(attempt.update):
            return False
        try:
            undo = work.Write(key=attempt.key, version=self._state.header.version)
            raise_failures(self._ranks.run(work.Command(undo=undo)))
            self._machine.engine.clear_caches()
            self._machine.engine.label(undo.version)
        except Exception:
            _log.exception("the previous weights could not be put back")
            return False
        return True

    def _switch_adapter(self, attempt: Attempt) -> None:
        """Moves the name to the adapter, which is loaded already. Runs on the control thread."""
        with self._machine.changing() as state:
            try:
                self._begin_writing(attempt)
                state.applied_adapter(attempt)
            except Error as error:
                raise self._leases.fail(attempt, error) from None
        try:
            self._machine.engine.adapters_changed(state.gate_state().adapters)
        except Exception:
            self._leases.release(attempt)
            raise

    def _names(self, update: pb.Update) -> set[str]:
        """The tensors that the engine needs of the update's component."""
        prefix = manifests.prefix(update.component)
        return {name for name in self._state.needed if name.startswith(prefix)}

    def _report(self, attempt: Attempt) -> pb.UpdateStatus:
        with self._machine.changed:
            return self._state.report(attempt)


def _before_the_write(deadline: Deadline) -> Deadline:
    """The deadline for a drain, which leaves some of the call's time to the write."""
    left = deadline.left()
    return Deadline(left - min(left / 10, _WRITE_SECONDS))


def _check_ids(*ids: str) -> None:
    """Refuses long ids and names, since a replica remembers them."""
    if max(map(len, ids)) > LONGEST_ID:
        raise Error(Reason.LIMIT_EXCEEDED, f"ids and adapter names have at most {LONGEST_ID} characters")


def _check_source(update: pb.Update, machine: Machine, reads_files: bool) -> None:
    source = update.WhichOneof("source")
    if source is None or not getattr(update, source):
        raise Error(
            Reason.INVALID_ARGUMENT,
            "the update has no source; set `path` to a checkpoint on the engine's disk, or `offer`",
        )
    if source == "offer":
        offers.check(update.offer)
    if not reads_files and (update.path or any(buffer.path for buffer in update.offer.buffers)):
        raise Error(Reason.PATH_NOT_ALLOWED, "it is open to other hosts, so it reads no files; start it with --root")
    if source == "transfer" and machine.state.header.incarnation not in update.transfer.incarnations:
        raise manifests.unknown_fingerprint()


def _check_update(update: pb.Update, machine: Machine) -> None:
    """Refuses an update that is ill-formed, or that this engine cannot take, before it gets the lease."""
    engine = machine.engine
    if not 0 <= update.version <= records.LAST_VERSION:
        raise Error(Reason.INVALID_ARGUMENT, f"version {update.version} is not between 0 and {records.LAST_VERSION}")
    if not update.grace_seconds >= 0:
        raise Error(Reason.INVALID_ARGUMENT, f"grace is a number of seconds, not {update.grace_seconds}")
    machine.mode(update.in_flight)
    manifests.check_component(update.component, machine.state.needed)
    for option in update.engine_options:
        if engine.options.get(option.name, "") is not _OPTION_TYPES.get(option.WhichOneof("value") or ""):
            known = listing(f"{name} ({kind.__name__})" for name, kind in engine.options.items()) or "none"
            raise Error(Reason.INVALID_ARGUMENT, f"no engine option {option.name!r} of that type; it has {known}")
    if update.HasField("lora"):
        if engine.no_lora:
            raise Error(Reason.UNIMPLEMENTED, engine.no_lora)
        if not update.lora.name or update.lora.name == engine.model:
            raise Error(Reason.INVALID_ARGUMENT, "an adapter needs a name, other than the model's")
        if update.transfer.manifest_fingerprint:
            raise Error(Reason.INVALID_ARGUMENT, "an adapter's transfer has no manifest; leave the fingerprint out")
