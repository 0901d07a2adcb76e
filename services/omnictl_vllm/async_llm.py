"""Controls an `AsyncLLM`, which is also what `vllm serve` runs, and passes its requests through the gate."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from concurrent.futures import Future
from typing import Any

from omnictl.shim import Replica, Settings, Ticket
from omnictl.shim.errors import Error, Reason
from omnictl.shim.requests import AsyncRequest
from omnictl_vllm.admission import Refused, after
from omnictl_vllm.compat import STREAM_FINISHED, VLLM, PoolingParams, RequestOutputCollector, SamplingParams
from omnictl_vllm.engine import VllmEngine
from omnictl_vllm.own_routes import Controls, route_async
from omnictl_vllm.waiting import on_loop


class AsyncEngine(VllmEngine):
    def __init__(self, llm: Any) -> None:
        super().__init__(llm, len(llm.engine_core.core_engines))
        if llm.engine_core.client_count > 1:
            raise Error(Reason.INVALID_ARGUMENT, "every request must pass one gate; start vLLM with one API server")
        self._llm = llm
        self._add_request = llm.add_request
        #: The last call that `post` sent. A request must not overtake it.
        self._posted: Future[Any] | None = None
        try:
            self._loop = asyncio.get_running_loop()
            self._on_loop = True
        except RuntimeError:
            if llm.output_handler is None:
                message = "this AsyncLLM has no event loop yet; attach from a coroutine on the loop that will use it"
                raise Error(Reason.WRONG_STATE, message) from None
            self._loop = llm.output_handler.get_loop()
            self._on_loop = False

    def serve(self, settings: Settings) -> Replica:
        _require_one_way_in(self._llm)
        replica = self.admission.open(self, settings, wait=not self._on_loop)
        llm, core = self._llm, self._llm.engine_core
        # `generate` and `encode` both come through here, once for all the samples of a request.
        llm.add_request = self.add_request
        core.add_request_async = after(self.admission.salt, core.add_request_async)
        route_async(llm, Controls(self.admission.own), self.admission.own, self.admission.is_open, Refused)
        return replica

    def call(self, method: str, *args: object) -> list[Any]:
        call = functools.partial(self._llm.engine_core.call_utility_all_async, method, *args)
        return on_loop(self._loop, call, lambda: self._llm.errored)

    def post(self, method: str, *args: object) -> None:
        # The loop starts coroutines in order, so a later `call` cannot overtake it.
        call = self._llm.engine_core.call_utility_all_async(method, *args)
        self._posted = asyncio.run_coroutine_threadsafe(call, self._loop)

    async def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        arrival_time: float | None = None,
        lora_request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        add = functools.partial(self._add_request, request_id, prompt, params, arrival_time)
        replica = self.admission.replica
        adapter = self._adapter_named(prompt, lora_request, replica)
        if replica is None:
            return await add(lora_request, *args, **kwargs)
        if not replica.started.done():
            # `attach` could not wait on this loop, and the engine was serving until then.
            await asyncio.wait([asyncio.wrap_future(replica.started)])
        request = AsyncRequest()
        ticket = request.ticket = await self.admission.enter(replica, adapter, request.abort)
        try:
            if self._posted and not self._posted.done():
                await asyncio.wait([asyncio.wrap_future(self._posted)])
            outputs = await add(self._resolve(prompt, lora_request, ticket), *args, **kwargs)
        except BaseException:
            request.close()
            raise
        outputs.__class__ = _Outputs
        outputs.ticket = ticket
        outputs.close_if_last(outputs.output)
        request.submitted(functools.partial(self._abort, outputs))
        return outputs

    async def _abort(self, outputs: _Outputs) -> None:
        await self._llm.abort(outputs.request_id, internal=True)
        outputs.close()
        if not outputs.ended:
            # A request with streamed input that has sent nothing yet is unknown to the engine.
            outputs.put(STREAM_FINISHED)


def _require_one_way_in(llm: Any) -> None:
    """Checks that `generate` and `encode` both call `add_request`, where the gate will stand.

    It begins a request each way, and stops it there. The engine sees nothing of it.
    """
    for way, params in (("generate", SamplingParams()), ("encode", PoolingParams())):
        try:
            with contextlib.suppress(Exception):
                outputs = getattr(type(llm), way)(_Probe(llm), {"prompt_token_ids": [0]}, params, "omnictl")
                anext(outputs).send(None)
        except _Reached:
            continue
        raise VLLM.lacking(f"a path from AsyncLLM.{way} to add_request, where omnictl's gate stands")


class _Reached(BaseException):
    """Says that a request has reached `add_request`. It is no `Exception`, which vLLM would log and replace."""


class _Probe:
    """Stands in for an `AsyncLLM`. Its methods run on this object, which has no way to the engine cores."""

    engine_core = None

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._llm, name)
        return found.__func__.__get__(self) if getattr(found, "__self__", None) is self._llm else found

    def add_request(self, *_: object, **__: object) -> None:
        raise _Reached


class _Outputs(RequestOutputCollector):
    """Closes the ticket when the engine is done, so that a caller who reads slowly or never holds up no update."""

    ticket: Ticket
    ended = False

    def put(self, output: Any) -> None:
        super().put(output)
        self.close_if_last(output)

    def close_if_last(self, output: Any) -> None:
        if isinstance(output, Exception) or getattr(output, "finished", False):
            self.ended = True
            self.ticket.close()

    def close(self) -> None:
        super().close()
        self.ticket.close()
