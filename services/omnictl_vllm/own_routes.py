"""Runs vLLM's own control calls through the replica, be they made on the front end or by `collective_rpc`."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

from omnictl.shim.errors import Error, Reason
from omnictl.shim.own_routes import OwnRoutes, Step

_WRITES = {
    "start_weight_update": Step.BEGINS,
    "start_draft_weight_update": Step.BEGINS,
    "update_weights": Step.PART,
    "finish_weight_update": Step.ENDS,
    "reload_weights": Step.WHOLE,
}
#: The calls that would change the workers behind the replica's back, with the call to use in place of each.
_REFUSED = {
    **dict.fromkeys(("sleep", "handle_sleep_task", "discard", "checkpoint_prepare"), "sleep"),
    **dict.fromkeys(("wake_up", "handle_wake_task", "checkpoint_restore"), "wake_up"),
    "pause_generation": "pause_generation",
    "reset_weights": "update_weights",
}
#: Our names for vLLM's pause modes, where they differ.
_IN_FLIGHT = {"wait": "drain"}
#: Set inside one of the front end's writes, which makes a `collective_rpc` of its own.
_writing = contextvars.ContextVar("omnictl_writing", default=False)


class Controls:
    """Replacements for vLLM's pause and sleep methods, with the same names and arguments. Each one blocks."""

    def __init__(self, own: OwnRoutes) -> None:
        self._own = own
        self._paused_as_sleep = False

    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        self._own.pause(_IN_FLIGHT.get(mode, mode))

    def resume_generation(self) -> None:
        self._own.resume()

    def is_paused(self) -> bool:
        return self._own.replica.status().paused

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = True) -> None:
        if level == 0:
            self.pause_generation(mode=mode)
            self._paused_as_sleep = True
        else:
            self._own.sleep(level, None, _IN_FLIGHT.get(mode, mode))

    def release_kv_cache_memory(self) -> None:
        self._own.sleep(1, ["kv_cache"], "drain")

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        memory = [tag for tag in tags or () if tag != "scheduling"]
        if self._own.replica.status().asleep and (memory or not tags):
            self._own.wake(memory)
        if self._paused_as_sleep and (not tags or "scheduling" in tags):
            self._paused_as_sleep = False
            self._own.resume()
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        return self._paused_as_sleep or bool(self._own.replica.status().asleep)


class OmniControls(Controls):
    """The same for vLLM-Omni, whose methods also take stages. A replica pauses and sleeps only as a whole."""

    def __init__(self, own: OwnRoutes, stages: int) -> None:
        super().__init__(own)
        self._stages = set(range(stages))

    def pause_generation(self, *, mode: str = "abort", stage_ids: Any = None, **others: Any) -> None:
        self._require_all(stage_ids)
        super().pause_generation(mode="wait" if others.get("wait_for_inflight_requests") else mode)

    def resume_generation(self, stage_ids: Any = None) -> None:
        super().resume_generation()

    def sleep(self, stage_ids: Any = None, level: int = 2, mode: str = "abort") -> list[Any]:  # type: ignore[override]
        self._require_all(stage_ids)
        super().sleep(level, mode)
        return []

    def wake_up(self, stage_ids: Any = None, tags: Sequence[str] | None = None) -> list[Any]:  # type: ignore[override]
        super().wake_up(tags)
        return []

    def is_sleeping(self, stage_ids: Any = None) -> bool:
        return super().is_sleeping()

    def _require_all(self, stage_ids: Any) -> None:
        if stage_ids is not None and set(stage_ids) != self._stages:
            raise Error(Reason.UNIMPLEMENTED, f"under omnictl this is for all stages, so name {sorted(self._stages)}")


def route_async(front: Any, controls: Controls, own: OwnRoutes, active: Callable[[], bool], refused: Any) -> None:
    """Replaces the control methods of an `AsyncLLM` or an `AsyncOmni` with ones that go through the replica.

    The stock methods run whenever `active()` is false. `refused` is the class of error to raise.
    """

    def route(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        async def routed(*args: Any, **kwargs: Any) -> Any:
            if not active() or _writing.get():
                return await stock(*args, **kwargs)
            try:
                if hasattr(controls, name):
                    return await asyncio.to_thread(getattr(controls, name), *args, **kwargs)
                step, label = _step_of(name, args, kwargs)
                if step is None:
                    return await stock(*args, **kwargs)
                return await own.write_async(step, functools.partial(inside, *args, **kwargs), label)
            except Error as error:
                raise refused(error.reason, error.message) from error

        async def inside(*args: Any, **kwargs: Any) -> Any:
            _writing.set(True)  # for this task alone
            return await stock(*args, **kwargs)

        return routed

    for name in _routed_names(front, controls):
        setattr(front, name, route(name, getattr(front, name)))


def route_sync(llm: Any, controls: Controls, own: OwnRoutes, active: Callable[[], bool]) -> None:
    """Like `route_async`, for an `LLM` and its `LLMEngine`."""

    def route(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def routed(*args: Any, **kwargs: Any) -> Any:
            if not active() or _writing.get():
                return stock(*args, **kwargs)
            if hasattr(controls, name):
                return getattr(controls, name)(*args, **kwargs)
            step, label = _step_of(name, args, kwargs)
            if step is None:
                return stock(*args, **kwargs)
            token = _writing.set(True)
            try:
                return own.write(step, functools.partial(stock, *args, **kwargs), label)
            finally:
                _writing.reset(token)

        return routed

    for front in (llm, llm.llm_engine):
        for name in _routed_names(front, controls):
            setattr(front, name, route(name, getattr(front, name)))


def _routed_names(front: Any, controls: Controls) -> list[str]:
    ours = [name for name in dir(controls) if not name.startswith("_")]
    return [name for name in {*ours, *_WRITES, *_REFUSED, "collective_rpc"} if hasattr(front, name)]


def _step_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Step | None, object]:
    """What a call does to the weights, with the caller's label for them. Raises if it must not run."""

    def first_argument(keyword: str) -> Any:
        return args[0] if args else kwargs.get(keyword)

    method = first_argument("method") if name == "collective_rpc" else name
    if not isinstance(method, str):
        return None, None
    if method in _REFUSED:
        raise Error(
            Reason.USE_REPLICA,
            f"omnictl controls this engine, so its workers' {method} is switched off; "
            f"call {_REFUSED[method]} on the engine itself",
        )
    label = first_argument("weight_version") if name == "finish_weight_update" else None
    return _WRITES.get(method), label
