"""Passes the coordinator's requests and sessions through the gate. Every route and every `Client` call goes there."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from omnictl.shim import Replica
from omnictl.shim.errors import Error, Reason
from omnictl.shim.http import answering_with
from omnictl.shim.requests import AsyncRequest
from omnictl_sglang.omni import compat
from omnictl_sglang.omni.compat import SESSION_METADATA_KEY, OmniRequest
from omnictl_sglang.own_routes import WRITES, Controls, bypass
from omnictl_sglang.patches import shadow

POLL_SECONDS = 0.01
#: The `lora_path` of the HTTP request that is being handled. sglang-omni's schemas drop that field.
lora_path: contextvars.ContextVar[object] = contextvars.ContextVar("omnictl_lora_path", default=None)


class RequestTable(dict):
    """One of the coordinator's tables of unfinished work. An entry that leaves it gives up its ticket.

    The caller is no guide: one that has its answer may never close its stream.
    """

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.admitted: dict[str, AsyncRequest] = {}

    def pop(self, key: str, *default: Any) -> Any:
        if admitted := self.admitted.pop(key, None):
            admitted.close()
        return super().pop(key, *default)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def clear(self) -> None:
        for key in list(self):
            self.pop(key)


class Admission:
    """Replaces the coordinator's methods with ones that go through the replica, until `remove` is called."""

    def __init__(self, bases: set[str], warming_up: bool, controls: Controls) -> None:
        self._controls = controls
        self.replica: Replica | None = None
        #: During the warm-up, requests pass without a ticket.
        self.warming_up = warming_up
        #: The names of the base model.
        self.bases = bases
        self.remove: Callable[[], None] = lambda: None
        #: Every name that an adapter has had.
        self.ever_added: set[str] = set()

    def open(self, replica: Replica) -> None:
        self.replica = self._controls.own.replica = replica

    def install(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        for name in ("requests", "sessions", "graphs"):  # These stay after `remove`, for what is still running.
            setattr(coordinator, name, RequestTable(getattr(coordinator, name)))
        ours = {
            "submit_request": self._submit_request,
            "open_session": self._open_session,
            "admin": self._admin,
            # The stock one would also abort requests itself.
            "pause_generation": functools.partial(self._admin, "pause_generation"),
            "health": self._health,
        }
        self._stock = {name: getattr(coordinator, name) for name in ours}
        self.remove = shadow(coordinator, {**ours, "omnictl_admission": self})

    async def earlier_requests(self) -> None:
        """Waits for the requests that came during the warm-up, which the replica could not drain."""
        while self._coordinator.requests or self._coordinator.sessions:
            await asyncio.sleep(POLL_SECONDS)

    @property
    def adapters(self) -> Mapping[str, int]:
        return self.replica.gate.adapters if self.replica else {}

    def refusal(self) -> Error | None:
        if self.replica is None:
            return Error(Reason.NOT_READY, "omnictl is starting")
        return self.replica.gate.refusal()

    def adapter(self, path: object, model: object) -> str | None:
        """The adapter that a request's `lora_path` or `model` names, or None for the base model.

        sglang-omni ignores `model`, so a name that was never an adapter's means the base.
        """
        if path is not None and not isinstance(path, str):
            raise Error(Reason.INVALID_ARGUMENT, f"lora_path must be one adapter's name, not {path!r}")
        if path or not isinstance(model, str) or model in self.bases:
            return path or None
        if model in self.ever_added:
            return model
        base = max((name for name in self.bases if model.startswith(f"{name}:")), key=len, default="")
        return model[len(base) :].partition(":")[2] or None

    async def _submit_request(self, request_id: str, request: Any, **kwargs: Any) -> None:
        coordinator, submit = self._coordinator, self._stock["submit_request"]
        request = request if isinstance(request, OmniRequest) else OmniRequest(request)
        if SESSION_METADATA_KEY in request.metadata:  # Its session holds the ticket.
            return await submit(request_id, request, **kwargs)

        async def end() -> None:
            # Left to itself, an abort raises CancelledError in the caller.
            coordinator.reject_completion_future(request_id, Error(Reason.ABORTED, "omnictl aborted the request"))
            await coordinator.abort(request_id)

        request, admitted = await self._admit(request)
        with _handing_over(admitted) as hand_over:
            await submit(request_id, request, **kwargs)
            hand_over(coordinator.requests, request_id, end)

    async def _open_session(self, request: Any, **kwargs: Any) -> Any:
        coordinator = self._coordinator
        request, admitted = await self._admit(request)
        with _handing_over(admitted) as hand_over:
            session = await self._stock["open_session"](request, **kwargs)
            table = coordinator.graphs if session.id in coordinator.graphs else coordinator.sessions
            hand_over(table, session.id, lambda: coordinator.close_session(session))
        return session

    async def _admit(self, request: Any) -> tuple[Any, AsyncRequest | None]:
        """Returns a copy of the request that tells every stage its adapter and its epoch."""
        admitted, note = None, None
        if self.replica is not None:
            admitted = AsyncRequest()
            name = self.adapter(request.metadata.get("lora_path") or lora_path.get(), request.metadata.get("model"))
            admitted.ticket = answering_with(await self.replica.gate.enter_async(name, admitted.abort))
            note = f"{admitted.ticket.epoch} {admitted.ticket.adapter_id}"
        elif not self.warming_up:
            raise Error(Reason.NOT_READY, "omnictl is starting")
        return dataclasses.replace(request, metadata={**request.metadata, compat.NAME: note}), admitted

    async def _admin(self, action: str, payload: Any = None, **options: Any) -> Any:
        stock, asked = self._stock["admin"], dict(payload or {})
        if action == "weights_checker":  # one of its actions overwrites the weights
            raise bypass(action, "verify")
        if action not in (*WRITES, "pause_generation", "continue_generation"):
            return await stock(action, payload, **options)
        if self.replica is None:
            raise Error(Reason.NOT_READY, "omnictl is starting")
        if action in WRITES:
            # The commit clears the caches. The stage's own flush fails just after a request, and keeps it paused.
            call = functools.partial(stock, action, {**asked, "flush_cache": False, "keep_pause": False}, **options)
            return await self._controls.write(action, call, _failure, asked)
        if action == "pause_generation":
            await self._controls.pause(asked.get("mode") or "abort")
        else:
            await self._controls.resume()
        return {"op_id": "", "action": action, "success": True, "message": "ok", "results": []}

    def _health(self) -> dict[str, Any]:
        """The coordinator's health, which says "not running" while the replica is not ready."""
        refusal = self.refusal()
        return {**self._stock["health"](), **({"running": False, "reason": refusal.message} if refusal else {})}


def _failure(reply: Mapping[str, Any]) -> str:
    return "" if reply["success"] else str(reply.get("message") or "a stage failed")


@contextlib.contextmanager
def _handing_over(admitted: AsyncRequest | None) -> Iterator[Callable[..., None]]:
    """Closes the ticket, unless it is handed to a table that holds its request."""

    def hand_over(table: RequestTable, key: str, end: Callable[[], Awaitable[object]]) -> None:
        if admitted and key in table:
            table.admitted[key] = admitted
            admitted.submitted(end)

    try:
        yield hand_over
    finally:
        if admitted and not admitted.is_submitted:
            admitted.close()
