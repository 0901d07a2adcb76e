"""Starts the replica inside SGLang's HTTP server."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from fastapi.responses import JSONResponse

from omnictl.shim import Replica, Settings, http
from omnictl.shim.errors import Error, Reason, as_error
from omnictl_sglang import limits, patches
from omnictl_sglang.compat import DIFFUSION, PARSE, SERVE, app, envs, kill_process_tree
from omnictl_sglang.engine import SglangEngine

HEALTH = ("/health", "/health_generate", "/ready", "/ping")
#: The gate refuses on every route, but a stream has sent its status by then.
GENERATION = (
    *("/generate", "/encode", "/classify", "/invocations", "/vertex_generate", "/api/chat", "/api/generate"),
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/classify"),
    *("/v1/score", "/v1/rerank", "/v1/decisions", "/v1/systemone", "/v1/audio/transcriptions", "/v2/embed"),
)


def install(settings: Settings) -> None:
    patches.around(PARSE, _parse)
    patches.around(DIFFUSION, _refuse_diffusion)
    patches.around(SERVE, functools.partial(_serve, settings))


def _parse(parse: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Refuses unsupported flags before the model loads, be they spelt out, shortened or in a --config file."""
    server_args = parse(**arguments)
    limits.check(lambda name: getattr(server_args, name, None))
    if envs.SGLANG_RUST_SERVER.get():
        raise limits.unsupported("SGLANG_RUST_SERVER", limits.GATE)
    return server_args


def _refuse_diffusion(*_: object) -> None:
    """`sglang serve` picks its diffusion server by the model, and that would run with no omnictl in it."""
    raise Error(Reason.UNIMPLEMENTED, "omnictl does not run in SGLang's diffusion server; use vLLM-Omni for this model")


def _serve(settings: Settings, serve: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Runs the HTTP server with a replica in it. SGLang calls this once the schedulers are up."""
    engine = SglangEngine(arguments["tokenizer_manager"], arguments["port_args"])
    app.add_middleware(Readiness, engine=engine, wait_for_weights=settings.wait_for_weights)

    def start() -> None:
        """Starts the replica after the warm-up, because SGLang ends itself if an early sleep refuses that request."""
        try:
            engine.admission.open(Replica(engine, settings))
        except Exception as error:  # This is the warm-up's thread, whose end nothing would notice.
            print(f"omnictl: {as_error(error)}", file=sys.stderr, flush=True)
            if watchdog := arguments["subprocess_watchdog"]:
                watchdog.stop()
            kill_process_tree(os.getpid(), include_parent=False)
            os._exit(1)

    try:
        serve(**{**arguments, "launch_callback": start})
    finally:
        if engine.admission.replica is not None:
            engine.admission.replica.close()
        engine.channel.close()


class Readiness:
    """ASGI middleware that answers 503 while the replica is not ready."""

    def __init__(self, app: Any, engine: SglangEngine, wait_for_weights: bool) -> None:
        self._app, self._engine, self._wait_for_weights = app, engine, wait_for_weights

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        path, app, not_ready = http.path_of(scope), self._app, ""
        if path in HEALTH or path in GENERATION:
            if (replica := self._engine.admission.replica) is not None:
                not_ready = replica.not_ready
            elif path in HEALTH or self._wait_for_weights:
                not_ready = "omnictl is starting"
        if path in HEALTH and self._engine.paused:  # SGLang's check would time out, and mark it unhealthy.
            app = JSONResponse(None)
        await http.serve(app, scope, receive, send, not_ready)
