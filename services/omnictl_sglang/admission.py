"""Passes the tokenizer manager's requests through the gate.

Every route and `Engine` call reaches `generate_request`.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

import fastapi

from omnictl.shim import Replica, Ticket
from omnictl.shim.errors import Error, Reason
from omnictl.shim.http import answering_with, http_status
from omnictl_sglang import compat, limits, patches
from omnictl_sglang.adapters import ID_PREFIX, lora_id
from omnictl_sglang.compat import HEALTH_CHECK_RID_PREFIX, LoRARef
from omnictl_sglang.own_routes import Controls, bypass, tokenizer_methods

#: The call that SGLang is working for, while it tokenizes and sends its requests.
_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("omnictl_call", default=None)


class Refusal(Error, fastapi.HTTPException):
    """An `Error` that FastAPI answers with its HTTP status."""

    def __init__(self, reason: Reason, message: str) -> None:
        Exception.__init__(self, reason, message)
        self.reason, self.message = reason, message
        self.status_code, self.detail, self.headers = int(http_status(reason)), message, None


class NativeRefusal(Refusal, ValueError):
    """A refusal for `/generate`, which reports only a ValueError inside its stream.

    The OpenAI routes would answer a ValueError with 400.
    """


class Call:
    """One call of `generate_request`: a request, a batch, or `n` samples of each.

    It ends when the scheduler has finished all of them. The caller's generator is no guide: a caller that
    disconnects leaves a request running, and one that has its answer never closes the generator.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tickets: dict[str | None, Ticket] = {}
        self.rids: set[str] = set()
        self.ended = threading.Event()
        self._tokenizer = tokenizer
        self._all_sent = False

    def all_sent(self) -> None:
        """Notes that SGLang will send no more requests for this call."""
        self._all_sent = True
        self.finished(None)

    def finished(self, rid: str | None) -> None:
        """Notes that a request has ended, and closes the tickets if it was the last."""
        self.rids.discard(rid)
        if self._all_sent and not self.rids:
            self.ended.set()
            for ticket in self.tickets.values():
                ticket.close()

    def abort(self) -> None:
        """Aborts the call's requests, and does so again until SGLang has sent them all."""
        for rid in list(self.rids):
            if self._tokenizer.rid_to_state[rid].dispatched:  # The scheduler would ignore the abort of any other.
                self._tokenizer.abort_request(rid)
        if not self._all_sent and not self.ended.is_set():
            asyncio.get_running_loop().call_later(0.005, self.abort)


class RequestTable(dict):
    """The tokenizer manager's table of unfinished requests, which tells each call when one of its own leaves."""

    def __init__(self, states: dict[str, Any], call: Call) -> None:
        super().__init__(states)
        self._calls: dict[str, Call] = {}
        self._own(states, call)

    def update(self, states: dict[str, Any]) -> None:  # type: ignore[override]
        super().update(states)
        if call := _current.get():
            self._own(states, call)

    def pop(self, rid: str, *default: Any) -> Any:
        state = super().pop(rid, *default)
        if call := self._calls.pop(rid, None):
            call.finished(rid)
        return state

    def __delitem__(self, rid: str) -> None:
        self.pop(rid)

    def _own(self, rids: Iterable[str], call: Call) -> None:
        call.rids.update(rids)
        self._calls.update(dict.fromkeys(rids, call))


class AdapterRegistry:
    """SGLang's adapter registry, with ours added. Ours are resolved and kept alive by the call's tickets."""

    def __init__(self, registry: Any, admission: Admission) -> None:
        self._registry = registry
        self._admission = admission

    def __getattr__(self, name: str) -> Any:
        return getattr(self._registry, name)

    def get_all_adapters(self) -> dict[str, Any]:
        ours = {name: LoRARef(lora_id(number), name, name, False) for name, number in self._admission.adapters.items()}
        return {**self._registry.get_all_adapters(), **ours}

    async def get_unregistered_loras(self, names: set[str]) -> list[str]:
        """Leaves our adapters out, since SGLang would load them again from their paths, or from the hub."""
        return await self._registry.get_unregistered_loras(names - _admitted().keys())

    async def acquire(self, names: str | list[str | None]) -> Any:
        ours = _admitted()
        if isinstance(names, str):
            return ours.get(names) or await self._registry.acquire(names)
        theirs = await self._registry.acquire([None if name in ours else name for name in names])
        return [ours.get(name, other) for name, other in zip(names, theirs, strict=True)]

    async def release(self, ids: str | list[str | None]) -> None:
        ids = ids if isinstance(ids, list) else [ids]
        await self._registry.release([theirs for theirs in ids if theirs and not theirs.startswith(ID_PREFIX)])


def _admitted() -> dict[str | None, str]:
    """SGLang's id for each of our adapters that the current call holds a ticket for, by name."""
    call = _current.get()
    tickets = call.tickets.items() if call else ()
    return {name: lora_id(ticket.adapter_id) for name, ticket in tickets if ticket.adapter_id is not None}


class Admission:
    """Replaces the tokenizer manager's methods with ones that go through the replica, until `remove` is called."""

    def __init__(self, tokenizer: Any, controls: Controls) -> None:
        #: Until the replica exists, requests pass without a ticket.
        self.replica: Replica | None = None
        self.adapters: dict[str, int] = {}
        self._tokenizer = tokenizer
        self._generate = tokenizer.generate_request
        earlier = Call(tokenizer)
        self._earlier = [earlier]
        # These two stay after `remove`, because requests that are still running need them.
        tokenizer.rid_to_state = RequestTable(tokenizer.rid_to_state, earlier)
        tokenizer.lora_registry = AdapterRegistry(tokenizer.lora_registry, self)
        earlier.all_sent()
        _require_followed_requests(tokenizer)
        refusals = {name: _refusing(bypass(name, command)) for name, command in compat.BYPASSES.items()}
        refusals["attach_hicache_storage"] = refusals["update_cache_linker"] = _refusing(
            Error(Reason.USE_REPLICA, f"omnictl controls this engine, so it takes no storage backend: {limits.CACHE}")
        )
        self._own = controls.own
        level = 1 if compat.setting(tokenizer, "enable_weights_cpu_backup") else 2
        routed = {name: self._routed(method) for name, method in tokenizer_methods(tokenizer, controls, level).items()}
        self.remove = patches.shadow(tokenizer, {"generate_request": self._generate_request, **refusals, **routed})

    def open(self, replica: Replica) -> None:
        self.replica = self._own.replica = replica

    def _routed(self, method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        """Wraps a control call, so that its errors get an HTTP status."""

        async def call(*args: Any, **kwargs: Any) -> Any:
            if self.replica is None:
                raise Refusal(Reason.NOT_READY, "omnictl is starting")
            try:
                return await method(*args, **kwargs)
            except Error as error:
                raise Refusal(error.reason, error.message) from error

        return call

    def wait_for_earlier_requests(self) -> None:
        """Waits for the requests that came before the replica existed, which it cannot drain."""
        while self._earlier:
            self._earlier.pop().ended.wait()

    async def _generate_request(self, obj: Any, request: fastapi.Request | None = None) -> AsyncIterator[Any]:
        call = Call(self._tokenizer)
        obj.lora_id = None  # A client could send one, and an id that the scheduler lacks ends the engine.
        scope = getattr(request, "scope", None)  # The server behind --grpc-port passes a stand-in that has none.
        refusal = NativeRefusal if scope and "/v1/" not in scope["path"] else Refusal
        async with contextlib.aclosing(self._generate(obj, request)) as outputs:
            token = _current.set(call)
            try:
                await self._admit(call, obj, refusal)
                first = await anext(outputs)  # SGLang sends every request of the call before its first output.
            finally:
                _current.reset(token)
                call.all_sent()
            yield first
            async for output in outputs:
                yield output

    async def _admit(self, call: Call, request: Any, refusal: type[Refusal]) -> None:
        if str(request.rid).startswith(HEALTH_CHECK_RID_PREFIX) and request.input_ids == [0]:
            return  # A busy scheduler never answers a health check, so its ticket would hold up a drain.
        if self.replica is None:
            self._earlier = [*(earlier for earlier in self._earlier if not earlier.ended.is_set()), call]
            return
        gate = self.replica.gate
        named = request.lora_path if isinstance(request.lora_path, list) else [request.lora_path]
        theirs = self._tokenizer.lora_ref_cache
        # The gate resolves every name but those of adapters that SGLang loaded itself. None is the base model.
        ours = [name or None for name in named if name not in theirs or gate.knows(name)]
        first, *others = dict.fromkeys(ours or [None])
        loop = asyncio.get_running_loop()

        def abort() -> None:
            loop.call_soon_threadsafe(call.abort)

        try:
            call.tickets[first] = ticket = answering_with(await gate.enter_async(first, abort))
            for name in others:
                call.tickets[name] = answering_with(ticket.also(name))
        except Error as error:
            request.is_single, request.rid = False, []  # After a stream SGLang reads these, to abort what is left.
            raise refusal(error.reason, error.message) from None


def _require_followed_requests(tokenizer: Any) -> None:
    """Proves that a call, and so its tickets, last for as long as SGLang counts its request as unfinished."""
    call = Call(tokenizer)
    token = _current.set(call)
    try:
        rid = compat.register_request(tokenizer)
    finally:
        _current.reset(token)
    call.all_sent()
    ended_early = call.ended.is_set()
    tokenizer.rid_to_state.pop(rid, None)
    if ended_early:
        raise compat.SGLANG.lacking("a table of unfinished requests that omnictl's gate can follow")


def _refusing(error: Error) -> Callable[..., Any]:
    async def refuse(*args: Any, **kwargs: Any) -> None:
        raise Refusal(error.reason, error.message)

    return refuse
