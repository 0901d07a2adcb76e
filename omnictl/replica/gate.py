"""The admission gate, which every request passes first. The engines' own pauses let some requests through."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from typing import NamedTuple

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.v1.types_pb2 import Lora

_log = logging.getLogger("omnictl")

Abort = Callable[[], None]

#: Set while a gRPC call is a request, so that it does not wait at the gate after its caller has given up.
CALL_DEADLINE: contextvars.ContextVar[Deadline | None] = contextvars.ContextVar("omnictl_deadline", default=None)


class WeightsVersion(NamedTuple):
    """A version of the weights, and the update that made it."""

    version: int = 0
    update_id: str = ""


class GateState(NamedTuple):
    """What the gate does with a request, as the replica's state decides it."""

    refusal: Error | None = None
    closed: bool = False
    #: Requests for these adapters wait, though the gate is open.
    held_adapters: Set[str] = frozenset()
    weights: WeightsVersion = WeightsVersion()
    label: str = ""
    epoch: int = 0
    #: Each adapter's id, and the rest that is known of it, by name.
    adapters: Mapping[str, int] = {}
    loras: Mapping[str, Lora] = {}


class Ticket:
    """An admitted request. Close it when the request ends, however it ends."""

    def __init__(self, gate: Gate, state: GateState, adapter: str | None, abort: Abort | None) -> None:
        #: The weights' version and update id when the request was admitted. The id is empty until the first update.
        self.version, self.update_id = state.weights
        #: What the caller of one of the engine's own routes has called those weights. Empty after any other update.
        self.label = state.label
        #: Changes with every write, so it can salt a prefix cache.
        self.epoch = state.epoch
        self.adapter = adapter
        #: The adapter's id. It never stands for other values, and is valid until the ticket is closed.
        self.adapter_id = None if adapter is None else state.adapters[adapter]
        lora = None if adapter is None else state.loras[adapter]
        #: The adapter's version and update id. Both are None without an adapter.
        self.adapter_version = lora.version if lora else None
        self.adapter_update_id = lora.update_id if lora else None
        self._gate = gate
        self._abort = abort
        #: The weights at the time when the ticket was closed.
        self._last: WeightsVersion | None = None

    def also(self, adapter: str | None, abort: Abort | None = None) -> Ticket:
        """A second ticket for the same request, such as a batch that names several adapters. It never waits."""
        return self._gate._add(adapter, abort or self._abort)

    def weights(self) -> list[WeightsVersion]:
        """The weights that the request was admitted on, and the latest that it has run on if an update has kept it."""
        first = WeightsVersion(self.version, self.update_id)
        return list(dict.fromkeys([first, self._last or self._gate._state.weights]))

    def close(self) -> None:
        self._last = self._last or self._gate._state.weights
        self._gate._leave(self)

    def __enter__(self) -> Ticket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Waiter(NamedTuple):
    adapter: str | None
    abort: Abort | None


class Gate:
    """Admits, holds or refuses each request, and knows which ones are running."""

    def __init__(self, state: GateState) -> None:
        self._state = state
        self._changed = threading.Condition()
        self._running: set[Ticket] = set()
        self._waiting: dict[Future[Ticket], _Waiter] = {}

    def enter(self, adapter: str | None = None, abort: Abort | None = None) -> Ticket:
        """Waits while the gate is closed. Raises NOT_READY, ASLEEP or UNKNOWN_ADAPTER.

        `abort` must end this one request, from any thread and without blocking.
        """
        future, deadline = self.request(adapter, abort), CALL_DEADLINE.get()
        try:
            return future.result(deadline.left() if deadline else None)
        except FutureTimeout:
            self._give_up(future)
            raise Error(Reason.TIMEOUT, "the request timed out while the replica was paused or updating") from None
        except BaseException:
            self._give_up(future)
            raise

    async def enter_async(self, adapter: str | None = None, abort: Abort | None = None) -> Ticket:
        future = self.request(adapter, abort)
        try:
            return future.result() if future.done() else await asyncio.wrap_future(future)
        except BaseException:
            self._give_up(future)
            raise

    def refusal(self) -> Error | None:
        """Why requests are refused now, or None."""
        return self._state.refusal

    @property
    def adapters(self) -> Mapping[str, int]:
        """The names that requests can use now, with their ids."""
        return self._state.adapters

    def knows(self, adapter: str) -> bool:
        return adapter in self._state.adapters

    def request(self, adapter: str | None = None, abort: Abort | None = None) -> Future[Ticket]:
        """Like `enter`, but returns at once, with a future for the ticket."""
        future: Future[Ticket] = Future()
        with self._changed:
            if not self._answer(future, _Waiter(adapter, abort)):
                self._waiting[future] = _Waiter(adapter, abort)
        return future

    def set(self, state: GateState) -> None:
        """Takes a new state, and answers the waiting requests that need wait no longer."""
        with self._changed:
            self._state = state
            self._waiting = {
                future: waiter for future, waiter in self._waiting.items() if not self._answer(future, waiter)
            }
            self._changed.notify_all()

    def running(self, adapter: str | None = None) -> list[Ticket]:
        """The tickets that are open: all of them, or those for `adapter`."""
        with self._changed:
            return [ticket for ticket in self._running if adapter in (None, ticket.adapter)]

    def waiting(self) -> int:
        return len(self._waiting)

    def abort(self, adapter: str | None = None) -> None:
        for ticket in self.running(adapter):
            try:
                if ticket._abort is not None:
                    ticket._abort()
            except Exception:
                _log.exception("a request could not be aborted")

    def wait_empty(self, adapter: str | None, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.running(adapter), seconds)

    def _answer(self, future: Future[Ticket], waiter: _Waiter) -> bool:
        """Admits or refuses a request. Returns False if it must go on waiting."""
        state, adapter = self._state, waiter.adapter
        error = state.refusal and Error(state.refusal.reason, state.refusal.message)
        if error is None and (state.closed or adapter in state.held_adapters):
            return False
        if error is None and adapter is not None and adapter not in state.adapters:
            error = unknown_adapter(adapter, state.adapters)
        if not future.set_running_or_notify_cancel():
            return True
        if error is not None:
            future.set_exception(error)
        else:
            ticket = Ticket(self, state, adapter, waiter.abort)
            self._running.add(ticket)
            future.set_result(ticket)
        return True

    def _add(self, adapter: str | None, abort: Abort | None) -> Ticket:
        with self._changed:
            if adapter is not None and adapter not in self._state.adapters:
                raise unknown_adapter(adapter, self._state.adapters)
            ticket = Ticket(self, self._state, adapter, abort)
            self._running.add(ticket)
            return ticket

    def _give_up(self, future: Future[Ticket]) -> None:
        """Withdraws a waiting request, or closes its ticket if it has been admitted meanwhile."""
        with self._changed:
            if self._waiting.pop(future, None) is None and not future.cancelled() and future.exception() is None:
                future.result().close()

    def _leave(self, ticket: Ticket) -> None:
        with self._changed:
            self._running.discard(ticket)
            self._changed.notify_all()


def unknown_adapter(name: str, known: Mapping[str, object]) -> Error:
    others = f"it has {listing(sorted(known))}" if known else "it has none"
    return Error(Reason.UNKNOWN_ADAPTER, f"the engine has no adapter named {name!r}; {others}")
