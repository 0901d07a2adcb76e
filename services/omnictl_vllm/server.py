"""Runs the replica inside `vllm serve`, as a middleware that `omnictl launch` names on the command line."""

from __future__ import annotations

import asyncio
import logging
import re
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

import omnictl_vllm
from omnictl.shim import Replica, Settings, http
from omnictl.shim.errors import Error, Reason
from omnictl_vllm.admission import BY_NAME, ID_BASE
from omnictl_vllm.beam_search import mark_searches
from omnictl_vllm.compat import LoRARequest

_log = logging.getLogger("omnictl")

_HEALTH = ("/health", "/health_generate", "/ping")
_NEED_NO_MODEL = re.compile(
    r"/(?:(?:de)?tokenize|pause|resume|sleep|wake_up|collective_rpc|abort_requests|reset_\w+|\w*weight\w*"
    r"|release_kv_cache_memory|v1/omni/(?:sleep|wakeup))"
)


class Middleware:
    """Starts and closes the replica with the server, and answers 503 while the replica is not ready."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._replica: Replica | None = None
        #: Each of our names in vLLM's list of adapters, with the entry of vLLM's own that it hides.
        self._listed: dict[str, LoRARequest | None] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        not_ready = ""
        if self._replica is not None:
            not_ready = self._replica.not_ready if _needs_the_model(scope) else ""
            self._list_adapters(scope["app"].state, self._replica)
        await http.serve(self._app, scope, receive, send, not_ready)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            replica = self._replica = await _attach(scope["app"].state.engine_client)
        except Exception as error:
            # uvicorn takes an exception here to mean "no lifespan support", and would serve without us.
            _log.error("omnictl cannot start: %s", error, exc_info=not isinstance(error, Error))
            await receive()
            return await send({"type": "lifespan.startup.failed", "message": f"omnictl cannot start: {error}"})

        async def closing_first() -> Any:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await asyncio.to_thread(replica.close)
            return message

        try:
            await self._app(scope, closing_first, send)
        finally:
            await asyncio.to_thread(replica.close)

    def _list_adapters(self, state: Any, replica: Replica) -> None:
        """Brings vLLM's list of adapters up to date.

        vLLM looks a request's `model` up there, and shows it at /v1/models.
        """
        names = replica.gate.adapters
        listed = getattr(getattr(state, "openai_serving_models", None), "lora_requests", None)
        if not isinstance(listed, dict):
            return
        for name in [name for name in self._listed if name not in names]:
            listed.pop(name, None)
            if (hidden := self._listed.pop(name)) is not None:
                listed[name] = hidden
        for name in names:
            entry = listed.get(name)
            if entry is None or entry.lora_path != BY_NAME:
                self._listed[name] = entry
                listed[name] = LoRARequest(name, ID_BASE, BY_NAME)


async def _attach(engine: object) -> Replica:
    replica = omnictl_vllm.attach(engine, Settings.from_env() or Settings())
    if replica is None:
        raise Error(Reason.UNIMPLEMENTED, f"omnictl has no shim for this server's engine, a {type(engine).__name__}")
    mark_searches()
    try:
        # A server whose workers failed to start would answer 503 for ever.
        await asyncio.wrap_future(replica.started)
    except Exception:
        await asyncio.to_thread(replica.close)
        raise
    return replica


def _needs_the_model(scope: Scope) -> bool:
    path = http.path_of(scope)
    return path in _HEALTH or (scope.get("method") == "POST" and not _NEED_NO_MODEL.fullmatch(path))
