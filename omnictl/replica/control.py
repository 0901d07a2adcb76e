"""A replica's calls other than updates: status, pause, sleep, adapter removal and collective RPC."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Sequence

from omnictl import values
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing, to_failure
from omnictl.internal.v1.worker_pb2 import Command
from omnictl.replica.gate import CALL_DEADLINE
from omnictl.replica.machine import Machine
from omnictl.replica.ranks import describe
from omnictl.replica.state import State
from omnictl.v1 import engine_service_pb2 as pb
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest
from omnictl.v1.types_pb2 import Header, RankId
from omnictl.v1.weight_service_pb2 import LoraTarget, Update

_TAGS = ("weights", "kv_cache")
_DOUBTFUL_SHOWN = 100


class Control:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._engine = machine, machine.engine

    def status(self, with_record: bool = False) -> pb.ReplicaStatus:
        machine, engine = self._machine, self._engine
        able = {
            pb.CAPABILITY_LORA: not engine.no_lora,
            pb.CAPABILITY_SLEEP: engine.sleep_tags,
            pb.CAPABILITY_IN_FLIGHT_ABORT: "abort" in engine.in_flight,
            pb.CAPABILITY_IN_FLIGHT_KEEP: "keep" in engine.in_flight,
        }
        with machine.changed:
            state = machine.state
            refusal = state.not_ready()
            source = state.source()
            unusable = state.doubtful | state.stale
            status = pb.ReplicaStatus(
                header=state.header,
                engine=engine.name,
                engine_version=engine.version,
                model=engine.model,
                capabilities=[capability for capability, has in able.items() if has],
                state=_replica_state(state, refusal),
                ready=refusal is None,
                not_ready=refusal.message if refusal else "",
                paused=state.paused,
                asleep=sorted(state.asleep),
                sleep_tags=engine.sleep_tags,
                doubtful=heapq.nsmallest(_DOUBTFUL_SHOWN, unusable),
                doubtful_count=len(unusable),
                loras=[state.loras[name] for name in sorted(state.loras)],
                workers=machine.ranks.statuses(),
                active_update_id=_active_update_id(state),
                running_requests=len(machine.gate.running()),
                waiting_requests=machine.gate.waiting(),
                path=source.path,
                started="start" not in state.faults,
                can_roll_back=state.previous is not None,
                digest=source.digest,
                behind=bool(state.stale),
                awaited_loras=state.awaited,
                label=state.label,
                warnings=state.stuck.values(),
                record=state.record.SerializeToString() if with_record else None,
            )
        if status.workers:
            status.workers[0].methods.extend(engine.requests)
        return status

    def pause(self, in_flight: int, deadline: Deadline) -> None:
        machine = self._machine
        machine.require_workers()
        mode = machine.mode(in_flight)
        with machine.changing() as state:
            was_paused = state.paused
            state.paused = True

        def undo(_error: Error) -> None:
            with machine.changing():
                state.paused = state.paused and was_paused
            machine.later(machine.resume_if_due)

        try:
            resumed = Error(Reason.ABORTED, "it was resumed while requests were still ending")
            machine.drain(mode, deadline, stop=lambda: None if state.paused else resumed)
        except Error as error:
            undo(error)
            raise
        machine.on_engine("the pause", lambda: machine.pause_engine() if state.paused else None, deadline, undo)

    def resume(self, deadline: Deadline) -> None:
        with self._machine.changing() as state:
            state.paused = False
        self._machine.later(self._machine.resume_if_due)  # due even if this call gives up before its turn
        self._machine.on_engine("the resume", self._machine.resume_if_due, deadline)

    def sleep(self, request: pb.SleepRequest, deadline: Deadline) -> None:
        machine = self._machine
        level = request.level or 1
        asked = self._tags(request.tags)
        mode = machine.mode(request.in_flight)
        if level > 2 or mode == "keep":
            raise Error(Reason.INVALID_ARGUMENT, "sleep takes level 1 or 2, and in_flight drain or abort")
        with machine.changing() as state:
            machine.wait_for_lease(deadline)
            state.require_no_writer()
            if state.falling_asleep:
                raise Error(Reason.BUSY, "another call is putting it to sleep; wait for that")
            state.falling_asleep = True

        def finish(_error: Error | None = None) -> None:
            with machine.changing():
                state.falling_asleep = False
            machine.later(machine.resume_if_due)

        def job() -> None:
            tags = [tag for tag in asked if tag not in state.asleep]
            try:
                if tags:
                    machine.pause_engine()
                    self._free(level, tags)
            finally:
                finish()

        try:
            machine.drain(mode, deadline)
        except Error:
            finish()
            raise
        machine.on_engine("the sleep", job, deadline, finish, writes=lambda: True)

    def wake(self, tags: Sequence[str], deadline: Deadline) -> None:
        machine, asked = self._machine, self._tags(tags)

        def job() -> None:
            if due := [tag for tag in asked if tag in machine.state.asleep]:
                self._engine.wake(due)
                with machine.changing() as state:
                    state.asleep -= set(due)
                machine.resume_if_due()

        machine.on_engine("the wake", job, deadline, writes=lambda: True)

    def remove_adapter(self, request: RemoveLoraRequest, deadline: Deadline) -> None:
        machine, update = self._machine, Update(lora=LoraTarget(name=request.name))
        with machine.changing() as state:
            if any(attempt.lora == request.name for attempt in state.active):
                machine.wait_for_lease(deadline, update)
            if any(attempt.lora == request.name for attempt in state.active):
                state.require_no_writer(update)
            state.remove_adapter(request.name, request.replicas or 1, request.update_ids)
        # The engine must hear of it even if this call gives up.
        machine.later(lambda: self._engine.adapters_changed(state.gate_state().adapters))

    def call(self, request: pb.CollectiveRpcRequest, deadline: Deadline) -> list[pb.RankResult]:
        machine = self._machine
        machine.require_workers()
        chosen = self._chosen(request)
        for value in (*request.args, *request.kwargs.values()):
            values.decode(value)
        if request.method in self._engine.requests:
            result = pb.RankResult(header=self._header(chosen[0].rank))
            outer = CALL_DEADLINE.set(deadline)
            try:
                result.value.CopyFrom(values.invoke(self._engine.requests[request.method], request))
            except Error as error:
                result.failure.CopyFrom(to_failure(error))
            finally:
                CALL_DEADLINE.reset(outer)
            return [result]
        if not any(request.method in worker.methods for worker in chosen):
            listed = listing(
                sorted({*self._engine.requests, *(name for worker in chosen for name in worker.methods)}), 20
            )
            raise Error(
                Reason.UNKNOWN_METHOD,
                f"{request.method!r} is not a listed worker method (it has {listed or 'none'}); list it with --method",
            )
        job = functools.partial(machine.ranks.run, Command(call=request))
        outcomes = machine.on_engine(request.method, job, deadline, writes=lambda: True)  # a method may do anything
        return [
            pb.RankResult(header=self._header(outcome.rank), failure=outcome.failure)
            if outcome.HasField("failure")
            else pb.RankResult(header=self._header(outcome.rank), value=outcome.value)
            for outcome in outcomes
            if outcome.HasField("failure") or outcome.HasField("value")
        ]

    def _free(self, level: int, tags: list[str]) -> None:
        """Puts the engine to sleep, and records what is asleep and what was discarded."""
        state = self._machine.state
        discards = level == 2 and "weights" in tags
        refused = False
        with self._machine.changed:
            written = {name.partition(".")[0] for held in state.held for name in held.names}
        kept = self._engine.keep_through_sleep(written) if discards else ()
        try:
            self._engine.sleep(level, tags)
        except Error as error:
            refused = error.reason in (Reason.UNIMPLEMENTED, Reason.INVALID_ARGUMENT)
            raise
        finally:
            if not refused:  # a sleep that failed half-way may have freed memory too
                with self._machine.changing():
                    state.asleep |= set(tags)
                    if discards:
                        state.discard_weights(kept)

    def _tags(self, asked: Sequence[str]) -> Sequence[str]:
        """The sleep tags that a call means. None at all means every tag that the engine has."""
        self._machine.require_workers()
        known = self._engine.sleep_tags
        if not known:
            raise Error(Reason.UNIMPLEMENTED, self._engine.no_sleep)
        for tag in asked:
            if tag not in known:
                reason = Reason.UNIMPLEMENTED if tag in _TAGS else Reason.INVALID_ARGUMENT
                raise Error(reason, f"the engine has no memory tagged {tag!r}; it has {listing(known)}")
        return [tag for tag in known if tag in asked or not asked]

    def _chosen(self, request: pb.CollectiveRpcRequest) -> list[pb.WorkerStatus]:
        """The workers that a collective RPC addresses."""
        workers = self._machine.ranks.statuses()
        chosen = [worker for worker in workers if values.addresses(request, worker.rank)]
        stages, ranks = {worker.rank.stage for worker in chosen}, {worker.rank.rank for worker in chosen}
        if not (chosen and stages >= set(request.stages) and ranks >= set(request.ranks)):
            there = listing(describe(worker.rank) for worker in workers)
            raise Error(Reason.INVALID_ARGUMENT, f"it lacks a stage or rank that was asked for; it has {there}")
        return chosen

    def _header(self, rank: RankId) -> Header:
        header = Header(rank=rank)
        header.MergeFrom(self._machine.state.header)
        return header


def _replica_state(state: State, refusal: Error | None) -> pb.ReplicaState:
    if state.asleep:
        return pb.REPLICA_STATE_ASLEEP
    if refusal:
        return pb.REPLICA_STATE_NOT_READY
    if state.paused:
        return pb.REPLICA_STATE_PAUSED
    return pb.REPLICA_STATE_UPDATING if state.closed() else pb.REPLICA_STATE_SERVING


def _active_update_id(state: State) -> str:
    """The id of an open update. If one has made this replica's record, it is that one, which a keeper must know."""
    ids = [attempt.update.update_id for attempt in state.active]
    return state.record.stamp.update_id if state.record.stamp.update_id in ids else next(iter(ids), "")
