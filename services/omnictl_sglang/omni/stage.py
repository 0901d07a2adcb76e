"""What a stage's process does with the front end's messages."""

from __future__ import annotations

import abc
import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from omnictl.shim import Model, Worker
from omnictl.shim.replies import reply_of

#: How long a stage whose scheduler has crashed may take to report that and exit by itself.
EXIT_SECONDS = 5

_built: weakref.WeakSet[Any] = weakref.WeakSet()


class Rank(abc.ABC):
    """One rank of one stage. The front end calls the public methods, on the scheduler's thread, between steps."""

    def __init__(self, scheduler: Any, spec: Any) -> None:
        self._scheduler, self._spec = scheduler, spec
        scheduler.start = _exiting_after_a_crash(scheduler.start)

    def answer(self, payload: Mapping[str, Any]) -> dict[str, Any]:
        action = functools.partial(getattr(self, payload["action"]), **payload["arguments"])
        return {"data": {"reply": reply_of(self._spec.tp_rank, action)}, "success": True}

    def describe(self) -> dict[str, Any]:
        return {"model_worker": False}

    def join(self, places: Mapping[str, tuple[int, str]]) -> None:
        """`places` has each stage's number, and its component if its model has no name of its own."""
        stage, component = places[self._spec.stage_name]
        models = self._models(component)
        self._device = next(next(iter(models.values())).module.parameters()).device
        self._worker = Worker(models, stage=stage, rank=self._spec.tp_rank, methods_of=self._scheduler)

    def run(self, command: bytes) -> bytes:
        self._synchronise()
        result = self._worker.execute(command)
        self._synchronise()
        return result

    def pause(self) -> None:  # noqa: B027
        pass

    def retract(self) -> None:  # noqa: B027
        pass

    def resume(self) -> None:  # noqa: B027
        pass

    def label(self, label: str) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def _models(self, component: str) -> Mapping[str, Model]: ...

    def _synchronise(self) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).current_stream(self._device).synchronize()


def _exiting_after_a_crash(loop: Callable[[], None]) -> Callable[[], None]:
    """Wraps a scheduler's loop, so that the process ends if the loop fails.

    A stage waits for the answer to a message of ours before it exits, and a crashed scheduler never gives one. The
    pipeline and the replica notice a crash only by that exit.
    """

    def run() -> None:
        try:
            loop()
        except BaseException:
            timer = threading.Timer(EXIT_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()
            raise

    return run


def clear_output_caches() -> None:
    """Drops the encoders' outputs, and the thinker's tokens that the talker keeps. No flush reaches those."""
    from omnictl_sglang.omni.compat import StageOutputCache

    for cache in built(StageOutputCache):
        cache.clear()
    for builder in _built:
        if hasattr(builder, "tts_special_cache"):
            builder.tts_special_cache = None
            builder.thinker_embed_cache.clear()


def built(kind: type) -> list[Any]:
    """This process's instances of a class that was given to `track`."""
    return [instance for instance in _built if isinstance(instance, kind)]


def track(kind: Any) -> None:
    """Remembers every instance of `kind` for `built`. Stage factories keep what they build only in closures."""
    stock = kind.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        _built.add(self)

    kind.__init__ = init
