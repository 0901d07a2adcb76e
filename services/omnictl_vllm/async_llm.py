"""The gate before an `AsyncLLM`, which is also what `vllm serve` runs."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from vllm.outputs import STREAM_FINISHED
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.output_processor import RequestOutputCollector

from omnictl.errors import Error, Reason
from omnictl.shim import Replica, Settings, Ticket
from omnictl_vllm import admission
from omnictl_vllm.engine import BYPASSES, VllmEngine


class AsyncEngine(VllmEngine):
    def __init__(self, llm: Any) -> None:
        super().__init__(llm, len(llm.engine_core.core_engines))
        if llm.engine_core.client_count > 1:
            raise Error(Reason.INVALID_ARGUMENT, "every request must pass one gate; start vLLM with one API server")
        self._llm, self._add_request = llm, llm.add_request
        try:
            self._loop, self._on_loop = asyncio.get_running_loop(), True
        except RuntimeError:
            if llm.output_handler is None:
                message = "this AsyncLLM has no event loop yet; attach from a coroutine on the loop that will use it"
                raise Error(Reason.WRONG_STATE, message) from None
            self._loop, self._on_loop = llm.output_handler.get_loop(), False

    def serve(self, settings: Settings) -> Replica:
        replica = self.replica = Replica(self, settings, wait=not self._on_loop)
        llm, core = self._llm, self._llm.engine_core
        # `generate` and `encode` both come through here, once for all the samples of a request.
        llm.add_request = self.add_request
        core.add_request_async = _after(lambda request: self.salt.apply(request), core.add_request_async)
        llm.collective_rpc = _after(lambda method, *_, **__: self.guard(method), llm.collective_rpc)
        for name in BYPASSES & set(dir(llm)):
            setattr(llm, name, _after(lambda *_, _name=name, **__: self.guard(_name), getattr(llm, name)))
        return replica

    def call(self, method: str, *args: object) -> list[Any]:
        call = asyncio.run_coroutine_threadsafe(self._llm.engine_core.call_utility_all_async(method, *args), self._loop)
        # vLLM never answers the calls that an engine core takes to its grave.
        while not concurrent.futures.wait([call], timeout=1).done:
            if self._llm.errored or self._loop.is_closed():
                raise Error(Reason.WORKER_LOST, "vLLM's engine has stopped; see its log")
        return call.result()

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
        if (replica := self.replica) is None:
            return await add(lora_request, *args, **kwargs)
        if not replica.started.done():
            # `attach` could not wait on this loop, and the engine was serving until then.
            await asyncio.wait([asyncio.wrap_future(replica.started)])
        prebuilt = isinstance(prompt, EngineCoreRequest)
        adapter = self.names.ours(prompt.lora_request if prebuilt else lora_request, replica)
        request = _Request(self._llm, self._loop)
        try:
            ticket = await replica.gate.enter_async(adapter, request.abort)
        except Error as error:
            raise admission.Refused(error.reason, error.message) from None
        try:
            if adapter is not None and ticket.adapter_id is not None:
                lora_request = admission.lora_request(adapter, ticket.adapter_id)
                if prebuilt:
                    prompt.lora_request = lora_request
            return request.follow(await add(lora_request, *args, **kwargs), ticket)
        except BaseException:
            ticket.close()
            raise


class _Outputs(RequestOutputCollector):
    """Closes the ticket when the engine is done, so that a caller who reads slowly or never holds up no update."""

    ticket: Ticket
    ended = False

    def put(self, output: Any) -> None:
        super().put(output)
        self.look_at(output)

    def look_at(self, output: Any) -> None:
        if isinstance(output, Exception) or getattr(output, "finished", False):
            self.ended = True
            self.ticket.close()

    def close(self) -> None:
        super().close()
        self.ticket.close()


class _Request:
    """Lets the gate abort a request, from the moment of its admission, which is before vLLM has given it an id."""

    _aborting: set[asyncio.Task[None]] = set()  # noqa: RUF012  (the loop holds its tasks only weakly)

    def __init__(self, llm: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._llm, self._loop = llm, loop
        self._outputs: asyncio.Future[_Outputs] = loop.create_future()

    def follow(self, outputs: Any, ticket: Ticket) -> _Outputs:
        outputs.__class__, outputs.ticket = _Outputs, ticket
        outputs.look_at(outputs.output)
        self._outputs.set_result(outputs)
        return outputs

    def abort(self) -> None:
        self._loop.call_soon_threadsafe(self._outputs.add_done_callback, self._begin_abort)

    def _begin_abort(self, known: asyncio.Future[_Outputs]) -> None:
        task = self._loop.create_task(self._abort(known.result()))
        self._aborting.add(task)
        task.add_done_callback(self._aborting.discard)

    async def _abort(self, outputs: _Outputs) -> None:
        await self._llm.abort(outputs.request_id, internal=True)
        outputs.close()
        if not outputs.ended:
            # A request with streamed input that has sent nothing yet is unknown to the engine.
            outputs.put(STREAM_FINISHED)


def _after(first: Callable[..., None], then: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(then)
    async def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return await then(*args, **kwargs)

    return both
