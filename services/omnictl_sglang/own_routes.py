"""Runs SGLang's and sglang-omni's own control calls through the replica. It imports neither engine."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from omnictl.shim.errors import Error, Reason
from omnictl.shim.own_routes import OwnRoutes, Step

WRITES = {
    "begin_weight_update": Step.BEGINS,
    "update_weights_from_tensor": Step.PART,
    "update_weights_from_distributed": Step.PART,
    "end_weight_update": Step.ENDS,
    "update_weights_from_disk": Step.WHOLE,
    "update_weights_from_ipc": Step.WHOLE,
}


def bypass(name: str, command: str) -> Error:
    """The refusal of a call that the replica could not follow."""
    return Error(Reason.USE_REPLICA, f"omnictl controls this engine; use `omnictl {command}` in place of {name}")


class _Failed(Exception):
    """Turns a failure into an exception for `OwnRoutes`. Both engines return their failures as values."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result


class Controls:
    """The pause, resume and write calls that both engines have."""

    def __init__(self, own: OwnRoutes, retract: Callable[[], None]) -> None:
        """`retract` makes paused schedulers give up their requests' KV cache."""
        self.own = own
        self._retract = retract

    async def pause(self, mode: str) -> None:
        await asyncio.to_thread(self.own.pause, "abort" if mode == "abort" else "keep")
        if mode == "retract":
            await asyncio.to_thread(self._retract)

    async def resume(self) -> None:
        await asyncio.to_thread(self.own.resume)

    async def write(
        self, name: str, call: Callable[[], Awaitable[Any]], failure: Callable[[Any], str], request: dict[str, Any]
    ) -> Any:
        """Runs the engine's write `call`. `failure` gives the error message in its result, or an empty string."""

        async def checked() -> Any:
            result = await call()
            if message := failure(result):
                raise _Failed(message, result)
            return result

        label, abort = request.get("weight_version"), bool(request.get("abort_all_requests"))
        try:
            return await self.own.write_async(WRITES[name], checked, label, abort=abort)
        except _Failed as failed:
            return failed.result


def tokenizer_methods(tokenizer: Any, controls: Controls, level: int) -> dict[str, Callable[..., Awaitable[Any]]]:
    """The replacements for the methods of SGLang's tokenizer manager. `level` is that of its own sleep."""

    async def pause_generation(request: Any) -> None:
        await controls.pause(request.mode)

    async def continue_generation(_request: Any) -> None:
        await controls.resume()

    async def release_memory_occupation(request: Any, _http: Any = None) -> None:
        if tags := _tags(request.tags):
            await asyncio.to_thread(controls.own.sleep, level, tags, "drain")

    async def resume_memory_occupation(request: Any, _http: Any = None) -> None:
        if tags := _tags(request.tags):
            await asyncio.to_thread(controls.own.wake, tags)

    def writing(name: str, stock: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def write(request: Any, *args: Any, **kwargs: Any) -> Any:
            asked = {key: getattr(request, key, None) for key in ("weight_version", "abort_all_requests")}
            if hasattr(request, "flush_cache"):
                request.flush_cache = False  # The commit clears the caches, and a flush that fails ends SGLang.

            async def call() -> Any:
                async with _as_paused(tokenizer):
                    return await stock(request, *args, **kwargs)

            return await controls.write(name, call, lambda result: "" if result[0] else result[1] or name, asked)

        return write

    methods = (pause_generation, continue_generation, release_memory_occupation, resume_memory_occupation)
    return {method.__name__: method for method in methods} | {
        name: writing(name, getattr(tokenizer, name)) for name in WRITES
    }


def _tags(theirs: Sequence[str] | None) -> list[str]:
    """Our sleep tags for SGLang's. CUDA graphs sleep with the KV cache."""
    return [tag for tag in theirs or ("weights", "kv_cache") if tag != "cuda_graph"]


@contextlib.asynccontextmanager
async def _as_paused(tokenizer: Any) -> AsyncIterator[None]:
    """Makes SGLang take itself for paused. Otherwise its write waits for the requests that a pause has kept."""
    tokenizer.is_pause = True
    try:
        yield
    finally:
        async with tokenizer.is_pause_cond:
            tokenizer.is_pause = False
            tokenizer.is_pause_cond.notify_all()
