"""An update on one replica, from plan to release."""

from __future__ import annotations

import functools
import logging
import math
import uuid
from collections.abc import Sequence, Set

from omnictl import manifest as manifests
from omnictl import telemetry
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, listing
from omnictl.internal.v1 import worker_pb2 as work
from omnictl.replica.machine import Machine
from omnictl.replica.manifests import Manifest
from omnictl.replica.ranks import raise_failures
from omnictl.replica.requests import check_component, check_ids, check_update
from omnictl.replica.state import Attempt
from omnictl.v1 import weight_service_pb2 as pb

_log = logging.getLogger("omnictl")
_DEFAULT_LEASE, _LONGEST_LEASE = 60.0, 3600.0


class Updates:
    def __init__(self, machine: Machine, roots: Sequence[str] | None) -> None:
        """`roots` holds the paths that may be read: empty for all, and None for none."""
        self._machine, self._state, self._ranks = machine, machine.state, machine.ranks
        self._roots = roots
        self._manifests: dict[bytes, Manifest] = {}
        #: The active attempt's. None for an adapter, and for a stream that names its tensors as they come.
        self._manifest: Manifest | None = None

    def plan(self, request: pb.PlanUpdateRequest, deadline: Deadline) -> pb.UpdatePlan:
        self._machine.require_workers()
        manifests.check(request.tensors)
        check_component(request.component, self._state.needed)
        if request.beginning:
            plan = work.Plan(tensors=request.tensors, component=request.component, beginning=True)
            return pb.UpdatePlan(header=self._state.header, dtypes=self._plan(plan, deadline).dtypes)
        fingerprint = manifests.fingerprint(request.tensors, request.component)
        plan = work.Plan(fingerprint=fingerprint, tensors=request.tensors, component=request.component)
        manifest = self._plan(plan, deadline)
        with self._machine.changed:
            self._manifests.pop(fingerprint, None)
            self._manifests[fingerprint] = manifest
            if len(self._manifests) > manifests.REMEMBERED:
                del self._manifests[next(iter(self._manifests))]
        manifest.require_whole(request.partial)
        return pb.UpdatePlan(
            header=self._state.header,
            manifest_fingerprint=fingerprint,
            dtypes=manifest.dtypes,
            patchable=manifest.patchable,
        )

    def prepare(self, request: pb.PrepareUpdateRequest, deadline: Deadline) -> pb.UpdateStatus:
        check_ids(request.lease_id)
        seconds = request.lease_seconds or _DEFAULT_LEASE
        if not 0 < seconds <= _LONGEST_LEASE:
            raise Error(Reason.INVALID_ARGUMENT, f"lease_seconds must be above 0 and at most {_LONGEST_LEASE:.0f}")
        return self._report(self._prepare(request.update, request.lease_id, seconds, deadline))

    def commit(self, request: pb.CommitUpdateRequest, deadline: Deadline) -> pb.UpdateStatus:
        with self._machine.changing() as state:
            attempt = state.leased(request.lease)
            version = request.version if request.HasField("version") else None
            due = state.commit(attempt, version, request.lineage if request.HasField("lineage") else None)
        if due:
            attempt.traceparent = telemetry.carried()
            self._commit(attempt, request.hold, deadline)
        return self._report(attempt)

    def run(self, update: pb.Update, deadline: Deadline) -> pb.UpdateStatus:
        """Prepares and commits, under a lease that lasts as long as the call."""
        attempt = self._prepare(update, uuid.uuid4().hex, math.inf, deadline)
        lease = pb.Lease(update_id=update.update_id, lease_id=attempt.lease_id)
        return self.commit(pb.CommitUpdateRequest(lease=lease), deadline)

    def release(self, lease: pb.Lease, deadline: Deadline) -> pb.UpdateStatus:
        with self._machine.changed:
            attempt = self._state.leased(lease)
            progress = attempt.status.state
        if progress == pb.UPDATE_STATE_HELD:
            self._machine.on_engine("the release", lambda: self._release(attempt), deadline)
        elif progress != pb.UPDATE_STATE_COMMITTED:
            raise Error(Reason.WRONG_STATE, f"update {lease.update_id!r} has not been applied; commit or abort it")
        return self._report(attempt)

    def abort(self, request: pb.AbortUpdateRequest) -> pb.UpdateStatus:
        check_ids(request.lease.lease_id, request.missed.lora.name)
        with self._machine.changing() as state:
            state.spend(request.lease.lease_id)
            if request.HasField("missed"):
                known = self._manifests.get(request.missed.transfer.manifest_fingerprint)
                state.missed(request.missed, known.written if known else self._names(request.missed))
            try:
                attempt = state.leased(request.lease)
            except Error:  # it never arrived, and now never will
                update_id = request.lease.update_id
                return pb.UpdateStatus(header=state.header, update_id=update_id, state=pb.UPDATE_STATE_ABORTED)
        self._stop(attempt, Error(Reason.ABORTED, "its writer aborted the update"))
        return self._report(attempt)

    def renew(self, lease: pb.Lease) -> pb.UpdateStatus:
        with self._machine.changed:
            attempt = self._state.leased(lease)
            if attempt.expires != math.inf:
                self._state.renew(attempt)
        return self._report(attempt)

    def get(self, update_id: str) -> pb.UpdateStatus:
        with self._machine.changed:
            return self._report(self._state.find(update_id))

    def tick(self) -> None:
        """Ends a lapsed lease, and unloads the adapters that nothing uses any more."""
        with self._machine.changed:
            lapsed = self._state.lapsed()
        if lapsed:
            self._stop(
                lapsed, Error(Reason.ABORTED, "the lease lapsed, as its writer stopped renewing it; start again")
            )
        self.unload_retired()

    def unload_retired(self) -> None:
        with self._machine.changed:
            if not self._state.retired or "weights" in self._state.asleep or self._state.falling_asleep:
                return
            unused = self._state.retired - {ticket.adapter_id for ticket in self._machine.gate.running()}
            self._state.retired -= unused
            for adapter_id in unused:  # a job each, so that one failure does not strand the rest
                self._machine.later(functools.partial(self._ranks.run, work.Command(unload_lora=adapter_id)))

    def _prepare(self, update: pb.Update, lease_id: str, lease_seconds: float, deadline: Deadline) -> Attempt:
        self._machine.require_workers()
        update.update_id = update.update_id or uuid.uuid4().hex
        check_update(update, self._machine, self._roots is not None)
        with self._machine.changing() as state:
            attempt, new = state.begin(update, lease_id, lease_seconds)
        if new:
            try:
                self._stage(attempt, deadline)
                with self._machine.changing() as state:
                    state.prepared(attempt, self._manifest.written if self._manifest else frozenset())
            except Exception as exception:
                raise self._fail(attempt, attempt.stop or as_error(exception)) from exception
        return attempt

    def _stage(self, attempt: Attempt, deadline: Deadline) -> None:
        update, status = attempt.update, attempt.status
        request = work.StageRequest(key=attempt.key, update=update, roots=self._roots)
        manifest, base = None, update.transfer.base_update_id
        if base and (base != self._state.header.update_id or self._state.doubtful):
            raise manifests.no_base()
        if update.path and attempt.lora is None:
            self._ranks.stage(request, deadline)  # opens the files, so that names are checked before values are read
            manifest = self._plan(work.Plan(key=attempt.key, component=update.component), deadline)
        elif fingerprint := update.transfer.manifest_fingerprint:
            manifest = self._manifests.get(fingerprint)
            if manifest is None or manifest.component != update.component:
                raise manifests.unknown_fingerprint()
        if manifest:
            manifest.require_whole(update.partial)
        staged = self._ranks.stage(request, deadline)
        status.tensors, status.bytes, attempt.digest = staged.tensors, staged.bytes, staged.digest
        self._manifest = manifest
        if attempt.lora is not None:
            self._load_adapter(attempt, deadline)

    def _load_adapter(self, attempt: Attempt, deadline: Deadline) -> None:
        load = work.Command(load_lora=work.LoadLora(key=attempt.key, id=attempt.adapter_id))
        outcomes = self._machine.on_engine("loading the adapter", lambda: self._ranks.run(load), deadline)
        raise_failures(outcomes)
        if unbound := set.intersection(*(set(it.unbound.modules) for it in outcomes)):
            raise Error(
                Reason.BAD_ADAPTER,
                f"the engine has no {listing(sorted(unbound))}; say with `component` which part the adapter is for",
            )

    def _plan(self, plan: work.Plan, deadline: Deadline) -> Manifest:
        def job() -> list[work.Outcome]:
            self._state.require_awake()
            return self._ranks.run(work.Command(plan=plan))

        outcomes = self._machine.on_engine("planning the update", job, deadline)
        raise_failures(outcomes)
        shares = [(it.rank.stage, it.share) for it in outcomes]
        return Manifest(plan.tensors or shares[0][1].tensors, plan.component, shares, self._state.needed)

    def _commit(self, attempt: Attempt, hold: bool, deadline: Deadline) -> None:
        machine = self._machine
        try:
            with telemetry.span("drain"):
                machine.drain(machine.mode(attempt.update.in_flight), deadline, attempt.lora, lambda: attempt.stop)
        except Error as error:
            raise self._fail(attempt, error) from None

        def job() -> None:
            if attempt.lora is None:
                self._write(attempt, deadline)
            else:
                self._switch_adapter(attempt)
            if not hold or attempt.stop:
                self._release(attempt)

        machine.on_engine("the commit", job, deadline, unstarted=lambda error: self._fail(attempt, error))

    def _write(self, attempt: Attempt, deadline: Deadline) -> None:
        """On the lane, behind the closed gate."""
        machine, update, status, manifest = self._machine, attempt.update, attempt.status, self._manifest
        touched, kept = False, self._state.previous
        try:
            if attempt.stop:
                raise attempt.stop
            if update.previous and kept is None:
                raise Error(Reason.WRONG_STATE, "the kept weights were lost after the prepare; send an update")
            machine.pause_engine()
            self._state.previous = None
            touched = True  # unless every rank says otherwise
            write = work.Write(key=attempt.key, version=status.version, seconds=deadline.sooner().left())
            with telemetry.span("apply", version=status.version):
                outcomes = self._ranks.run(work.Command(write=write))
                touched = any(it.written.touched for it in outcomes)
                raise_failures(outcomes)
            if not update.previous:
                manifest = self._as_written(update, manifest, outcomes)
                manifest.require_whole(update.partial)
                manifest.check_digests(outcomes)
            if manifest and update.path:
                attempt.digest = manifest.digest(outcomes)
                if update.digest not in (0, attempt.digest):
                    raise manifests.changed_files(update.path)
            with telemetry.span("clear_caches"):
                machine.engine.clear_caches()
            machine.engine.label(status.version)
        except Exception as exception:
            error = as_error(exception, Reason.ENGINE_FAILED)
            if touched and self._undo(attempt):
                touched, error = False, Error(error.reason, f"{error.message}. The previous weights are back")
            doubtful = (manifest.written if manifest else self._names(update)) if touched else set()
            error = self._fail(attempt, error, doubtful)
            if touched:
                machine.gate.abort()  # kept requests must not go on with a mixed model
            machine.settle()
            raise error from exception
        with machine.changing() as state:
            if manifest is None:
                assert kept is not None
                return state.rolled_back(attempt, kept)
            status.tensors, status.bytes = len(manifest.tensors), manifest.bytes
            status.replayed_bytes = sum(it.written.replayed_bytes for it in outcomes)
            status.reloaded_bytes = sum(it.written.reloaded_bytes for it in outcomes)
            state.applied_weights(attempt, manifest.written, manifest.missing)

    def _undo(self, attempt: Attempt) -> bool:
        """On the lane. True if every rank has put back what the failed write replaced."""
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

    def _as_written(self, update: pb.Update, planned: Manifest | None, outcomes: Sequence[work.Outcome]) -> Manifest:
        """The planned manifest, unless the write itself has told the ranks more."""
        shares = [(it.rank.stage, it.written.share) for it in outcomes]
        if planned and not any(it.written.changed for it in outcomes):
            return planned
        with self._machine.changing() as state:
            if planned:
                self._manifests.clear()
            if needed := {name for _, share in shares for name in share.needed}:
                state.need(needed)
        tensors = shares[0][1].tensors or (planned.tensors if planned else [])
        return Manifest(tensors, update.component, shares, state.needed)

    def _switch_adapter(self, attempt: Attempt) -> None:
        """On the lane. The adapter is loaded already; only its name moves."""
        with self._machine.changing() as state:
            if attempt.stop:
                raise self._fail(attempt, attempt.stop)
            state.applied_adapter(attempt)
        try:
            self._machine.engine.adapters_changed(state.door().adapters)
        except Exception:
            self._release(attempt)
            raise

    def _release(self, attempt: Attempt) -> None:
        """On the lane."""
        with self._machine.changing() as state:
            if attempt is not state.active:
                return
            state.end(attempt)
        self._machine.settle()
        state.time_pause(attempt)
        self._measure(attempt)
        self.unload_retired()

    def _stop(self, attempt: Attempt, why: Error) -> None:
        """Ends an attempt, or has the call that is busy with it do so."""
        with self._machine.changing() as state:
            if attempt is not state.active:
                return
            attempt.stop = attempt.stop or why
            if attempt.status.state == pb.UPDATE_STATE_PREPARED:
                self._fail(attempt, why)
            elif attempt.status.state == pb.UPDATE_STATE_HELD:
                self._machine.later(lambda: self._release(attempt))
            else:
                self._ranks.drop(attempt.key)

    def _fail(self, attempt: Attempt, error: Error, doubtful: Set[str] = frozenset()) -> Error:
        if doubtful:
            consequence = f"The replica is not ready until {listing(sorted(doubtful), 2)} are written again"
            error = Error(error.reason, f"{error.message}. {consequence}")
        with self._machine.changing() as state:
            ending = attempt is state.active
            state.end(attempt, error, doubtful)
        self._ranks.drop(attempt.key)
        if ending:
            self._measure(attempt)
        return error

    def _measure(self, attempt: Attempt) -> None:
        status, replica = attempt.status, self._state.header.replica
        kind = "weights" if attempt.lora is None else "adapter"
        if attempt.closed_at is not None:
            telemetry.elapsed("pause", attempt.traceparent, status.pause_seconds, replica=replica)
            telemetry.record("pause", status.pause_seconds, replica, kind=kind)
        if status.HasField("failure"):
            telemetry.record("failures", 1, replica, kind=kind, reason=status.failure.reason)
        else:
            telemetry.record("bytes", status.bytes, replica, kind=kind)

    def _names(self, update: pb.Update) -> set[str]:
        prefix = manifests.prefix(update.component)
        return {name for name in self._state.needed if name.startswith(prefix)}

    def _report(self, attempt: Attempt) -> pb.UpdateStatus:
        with self._machine.changed:
            return self._state.report(attempt)
