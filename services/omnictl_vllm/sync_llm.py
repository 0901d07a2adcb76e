"""Controls the synchronous `LLM`, which only moves while its caller steps it, and passes its requests through the gate.

To the gate, all that the engine has at one time is one batch. A request that waited for a drain while earlier ones were
unfinished would wait for ever, since nobody would be left to step those.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from omnictl.shim import Replica, Settings, Ticket
from omnictl_vllm import compat
from omnictl_vllm.admission import ID_BASE, is_resolved
from omnictl_vllm.compat import EngineCoreOutput, EngineCoreOutputs, FinishReason
from omnictl_vllm.engine import VllmEngine
from omnictl_vllm.own_routes import Controls, route_sync


class SyncEngine(VllmEngine):
    def __init__(self, llm: Any) -> None:
        front = llm.llm_engine
        super().__init__(front, 1)
        self._llm = llm
        self._core = front.engine_core
        self._add_request = front.add_request
        #: Guards the engine core's client, whose socket has no lock. An in-process core has no thread of its own.
        self._turn = threading.Condition()
        #: One entry for each call that has or awaits its turn. The stepping thread lets those go first, which a plain
        #: lock would not ensure.
        self._callers: list[object] = []
        #: The batch's tickets by adapter, and the adapters whose requests the gate has aborted. None is the base model.
        self._tickets: dict[str | None, Ticket] = {}
        self._aborted: set[str | None] = set()
        #: A beam search is one batch, though the engine is idle between two of its tokens.
        self._searching = False

    def serve(self, settings: Settings) -> Replica:
        front = self._front
        front.engine_core = _SharedCore(self, self._core)
        try:
            replica = self.admission.open(self, settings)
        except BaseException:
            front.engine_core = self._core
            raise
        front.add_request = self.add_request
        front.step = self._then_leave(front.step)
        front.abort_request = self._then_leave(front.abort_request)
        self._llm.beam_search = self._search()(self._llm.beam_search)
        route_sync(self._llm, Controls(self.admission.own), self.admission.own, self.admission.is_open)
        return replica

    def call(self, method: str, *args: object) -> list[Any]:
        with self.turn():
            if hasattr(self._core, "engine_core"):
                return [getattr(self._core.engine_core, method)(*args)]
            return [self._core.call_utility(method, *args)]

    def post(self, method: str, *args: object) -> None:
        if hasattr(self._core, "engine_core"):
            self.call(method, *args)
        else:
            with self.turn():
                compat.post_utility(self._core, method, args)

    def pause(self, keep: bool) -> None:
        # One turn for the call and the flag, or a step could begin to wait for a paused engine, with the lock.
        with self.turn():
            super().pause(keep)

    def resume(self) -> None:
        with self.turn():
            super().resume()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Gives the caller the engine core's client to itself, between two steps."""
        self._callers.append(None)
        with self._turn:
            try:
                yield
            finally:
                self._callers.pop()
                self._turn.notify_all()

    def next_outputs(self) -> Any:
        """One step's outputs, or the last outputs of aborted requests, which `generate` waits for like any others."""
        with self._turn:
            while True:
                self._turn.wait_for(lambda: not self._callers and (self._aborted or not self._paused), timeout=0.1)
                if self._aborted and (ids := self._take_aborted()):
                    self._core.abort_requests(ids)
                    return EngineCoreOutputs(
                        outputs=[
                            EngineCoreOutput(request_id, [], finish_reason=FinishReason.ABORT) for request_id in ids
                        ]
                    )
                if not self._callers and not self._paused:
                    return self._core.get_output()

    def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        arrival_time: float | None = None,
        lora_request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        replica = self.admission.replica
        adapter = self._adapter_named(prompt, lora_request, replica)
        try:
            if replica is not None:
                lora_request = self._resolve(prompt, lora_request, self._enter(replica, adapter))
            return self._add_request(request_id, prompt, params, arrival_time, lora_request, *args, **kwargs)
        finally:
            self._leave_if_idle()

    def _enter(self, replica: Replica, adapter: str | None) -> Ticket:
        """The batch's ticket for `adapter`. Only a batch's first request waits at the gate."""
        if adapter not in self._tickets:
            admitted = next(iter(self._tickets.values()), None)
            enter = replica.gate.enter if admitted is None else admitted.also
            self._tickets[adapter] = enter(adapter, functools.partial(self._aborted.add, adapter))
        return self._tickets[adapter]

    def _take_aborted(self) -> list[str]:
        """The ids of the requests that the gate has aborted since the last call."""
        ids = []
        while self._aborted:
            adapter = self._aborted.pop()
            if (ticket := self._tickets.get(adapter)) is not None:
                states = self._front.output_processor.request_states
                ids += [request_id for request_id, state in states.items() if _adapter_id(state) == ticket.adapter_id]
        return ids

    def _then_leave(self, method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            finally:
                self._leave_if_idle()

        return wrapper

    @contextlib.contextmanager
    def _search(self) -> Iterator[None]:
        self._searching = True
        try:
            yield
        finally:
            self._searching = False
            self._leave_if_idle()

    def _leave_if_idle(self) -> None:
        """Closes the batch's tickets once the engine has no request left."""
        if not (self._searching or self._front.output_processor.has_unfinished_requests()):
            while self._tickets:
                self._tickets.popitem()[1].close()
            self._aborted.clear()


def _adapter_id(state: Any) -> int | None:
    request = state.lora_request
    return request.lora_int_id - ID_BASE if is_resolved(request) else None


class _SharedCore:
    """Stands in for the engine core's client, so that the `LLM`'s own calls take turns with the replica's."""

    def __init__(self, engine: SyncEngine, core: Any) -> None:
        self._engine, self._core = engine, core

    def get_output(self) -> Any:
        return self._engine.next_outputs()

    def add_request(self, request: Any) -> None:
        self._engine.admission.salt(request)
        with self._engine.turn():
            self._core.add_request(request)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._core, name)
        if not callable(attribute):
            return attribute

        def in_turn(*args: Any, **kwargs: Any) -> Any:
            with self._engine.turn():
                return attribute(*args, **kwargs)

        return in_turn
