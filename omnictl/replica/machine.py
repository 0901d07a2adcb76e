"""Binds the state to the gate and the engine: one lock for the state, and one thread for the engine."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.replica.attempt import Attempt
from omnictl.replica.gate import Gate
from omnictl.replica.ranks import Ranks, lost
from omnictl.replica.state import State
from omnictl.shim.engine import Engine
from omnictl.v1.types_pb2 import InFlight
from omnictl.v1.weight_service_pb2 import Update

T = TypeVar("T")
#: How often a drain looks whether it should give up.
_POLL_SECONDS = 0.05


class Machine:
    """Guards the state, keeps the gate in step with it, and makes every call to the engine from the control thread."""

    def __init__(self, state: State, engine: Engine, ranks: Ranks, control_thread: Executor) -> None:
        """`control_thread` runs one job at a time, and is the only caller of `engine`."""
        self.state, self.engine, self.ranks = state, engine, ranks
        self.gate = Gate(state.gate_state())
        self.changed = threading.Condition()
        self._control_thread = control_thread
        self._engine_paused = False
        #: The names of the workers that do not answer.
        self._lost: list[str] = []

    @contextlib.contextmanager
    def changing(self) -> Iterator[State]:
        """Locks the state for a change, and then passes the change on to the gate and to whoever waits."""
        with self.changed:
            try:
                yield self.state
            finally:
                self.gate.set(self.state.gate_state())
                self.changed.notify_all()

    def watch_workers(self) -> None:
        with self.changed:  # or a status could show a dead worker in a ready replica
            names = self.ranks.probe()
            if names != self._lost:
                with self.changing() as state:
                    self._lost = names
                    state.faults.pop("lost", None)
                    if names:
                        state.faults["lost"] = lost(names).message

    def require_workers(self) -> None:
        if "start" in self.state.faults:
            raise Error(Reason.NOT_READY, f"{self.state.faults['start']}; call wait_ready() first")
        if self._lost:
            raise lost(self._lost)

    def mode(self, in_flight: int) -> str:
        """The name of an `InFlight` value. Raises if the engine does not support it."""
        if in_flight not in InFlight.values():
            raise Error(Reason.INVALID_ARGUMENT, f"in_flight has no value {in_flight}; use drain, abort or keep")
        mode = InFlight.Name(in_flight).removeprefix("IN_FLIGHT_").lower() if in_flight else "drain"
        if mode not in self.engine.in_flight:
            modes = " or ".join(self.engine.in_flight)
            raise Error(Reason.UNIMPLEMENTED, f"in_flight={mode} has no meaning on this engine; use {modes}")
        return mode

    def drain(
        self,
        mode: str,
        deadline: Deadline,
        adapter: str | None = None,
        stop: Callable[[], Error | None] = lambda: None,
        grace: float = 0.0,
    ) -> None:
        """Deals with the admitted requests, once the gate is closed. They get `grace` before abort or keep applies."""
        patience = Deadline(grace)
        draining = mode == "drain" or grace > 0
        if mode == "abort" and not draining:
            self.gate.abort(adapter)
        while (draining or mode == "abort") and not self.gate.wait_empty(adapter, deadline.left(_POLL_SECONDS)):
            if error := stop():
                raise error
            self.require_workers()
            kept_by_pause = self._engine_paused and self.state.paused
            if mode == "drain" and kept_by_pause:
                raise Error(
                    Reason.WRONG_STATE,
                    "a pause has kept requests that cannot end; resume, or use in_flight=keep or abort",
                )
            if draining and mode != "drain" and (kept_by_pause or not patience.left()):
                draining = False
                if mode == "abort":
                    self.gate.abort(adapter)
            # These requests were kept by an earlier pause, and can only end if the engine runs.
            elif draining and self._engine_paused:
                self.on_engine("the resume", functools.partial(self.resume_if_due, draining=True), deadline)
            way_out = "in_flight=abort ends them" if mode == "drain" else f"after a grace of {grace:g} s"
            deadline.check(f"{len(self.gate.running(adapter))} requests to end ({way_out})")

    def on_engine(
        self,
        what: str,
        job: Callable[[], T],
        deadline: Deadline,
        give_up: Callable[[Error], object] | None = None,
        writes: Callable[[], bool] = lambda: False,
    ) -> T:
        """Runs `job` on the control thread, where nothing can interrupt it, and waits for its result.

        Past the deadline, a job that `writes` keeps the replica not ready until it returns. For any other, `give_up` is
        called, under the lock.
        """
        future = self.later(job)
        future.add_done_callback(functools.partial(self._returned, f"call {id(future)}"))
        with self.changed:
            self.changed.wait_for(lambda: future.done() or self._lost, deadline.left())
            if not future.done():
                with self.changing() as state:
                    if not future.cancel() and writes():
                        state.faults[f"call {id(future)}"] = f"{what} has not returned"
                        text = (
                            f"{what} is still running, and the replica is not ready until it returns; watch its status"
                        )
                        raise lost(self._lost) if self._lost else Error(Reason.OUTCOME_UNKNOWN, text)
                    busy = Error(Reason.TIMEOUT, f"{what} timed out, as the engine is busy; allow a longer timeout")
                    error = lost(self._lost) if self._lost else busy
                    if give_up:
                        give_up(error)
                    raise error
        try:
            return future.result()
        except Exception as exception:
            raise as_error(exception, Reason.ENGINE_FAILED) from exception

    def wait_for_lease(self, deadline: Deadline, update: Update | None = None, lease_id: str | None = None) -> None:
        """Waits for a lease whose writer may be dead, but not for one whose writer renews it.

        Call it under the lock.
        """
        state = self.state
        while (holder := state.holder(update)) and holder.lease_id != lease_id and deadline.left():
            renewals = holder.renewals

            def decided(holder: Attempt = holder, renewals: int = renewals) -> bool:
                return holder not in state.active or holder.renewals > renewals or state.is_spent(lease_id or "")

            self.changed.wait_for(decided, deadline.left())
            if holder in state.active:
                return

    @contextlib.contextmanager
    def aligning(self) -> Iterator[State]:
        """Like `changing`, for a new record of the fleet.

        A new record may remove adapters, strand kept requests or end a fault.
        """
        with self.changing() as state:
            adapters, stale = state.gate_state().adapters, bool(state.stale)
            yield state
            if state.gate_state().adapters is not adapters:
                self.later(lambda: self.engine.adapters_changed(state.gate_state().adapters))
            if bool(state.stale) != stale:
                self.later(self.resume_if_due)

    def later(self, job: Callable[[], T]) -> Future[T]:
        """Queues `job` for the control thread, and does not wait."""
        return self._control_thread.submit(job)

    def pause_engine(self) -> None:
        """Pauses the engine before a write or a sleep. Runs on the control thread."""
        self.ranks.withdraw_weights()
        if not self._engine_paused:
            self._engine_paused = True  # if it fails half-way, a resume is still due
            self.engine.pause(bool(self.gate.running()))

    def resume_if_due(self, *, draining: bool = False) -> None:
        """Lets the engine step again if nothing stands against it. Runs on the control thread.

        With `draining`, a closed gate is no obstacle.
        """
        with self.changed:
            state = self.state
            paused = self._engine_paused
            unusable = bool(state.doubtful or state.stale)
            stranded = paused and unusable and not state.paused
            due = paused and (state.may_step() or (draining and not (state.paused or state.asleep or unusable)))
        if stranded:  # kept requests would wait for weights that may never come
            self.gate.abort()
        if not due:
            return
        try:
            self.engine.resume()
        except Exception as exception:
            with self.changing() as state:
                state.faults["resume"] = f"the engine did not resume ({exception}); call resume"
            raise
        self._engine_paused = False
        if "resume" in self.state.faults:
            with self.changing() as state:
                del state.faults["resume"]

    def _returned(self, key: str, _future: Future[Any]) -> None:
        with self.changing() as state:
            state.faults.pop(key, None)
