"""What a stage's process does with the front end's messages. Until the first one, it changes no behaviour."""

from __future__ import annotations

import abc
import pkgutil
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from omnictl.shim import Model, Worker
from omnictl_sglang.omni import hooks

_built: weakref.WeakSet[Any] = weakref.WeakSet()


class Rank(abc.ABC):
    """One rank of one stage. The front end calls the public methods, on the scheduler's thread, between steps."""

    def __init__(self, scheduler: Any, spec: Any) -> None:
        self._scheduler, self._spec = scheduler, spec

    def answer(self, payload: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {"data": {"value": getattr(self, payload["action"])(**payload["arguments"])}, "success": True}
        except Exception as error:
            return {"error": f"rank {self._spec.tp_rank}: {type(error).__name__}: {error}", "success": False}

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

    def resume(self) -> None:  # noqa: B027
        pass

    def label(self, version: int) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def _models(self, component: str) -> Mapping[str, Model]: ...

    def _synchronise(self) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).current_stream(self._device).synchronize()


def clear_output_caches() -> None:
    """No flush reaches the encoders' outputs, or the three tokens that the talker projects once."""
    from sglang_omni.scheduling.stage_cache import StageOutputCache

    for cache in built(StageOutputCache):
        cache.clear()
    for builder in _built:
        if hasattr(builder, "tts_special_cache"):
            builder.tts_special_cache = None


def built(kind: type) -> list[Any]:
    """This process's instances of a class that was given to `track`."""
    return [one for one in _built if isinstance(one, kind)]


def track(kind: Any) -> None:
    """Stage factories keep what they build in closures."""
    stock = kind.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        _built.add(self)

    kind.__init__ = init


def install() -> None:
    from sglang_omni.model_runner.model_worker import ModelWorker
    from sglang_omni.pipeline import stage_workers
    from sglang_omni.scheduling.stage_cache import StageOutputCache

    from omnictl_sglang.omni import encoders

    stock_construct, stock_init = stage_workers.construct_scheduler, ModelWorker.init_model_runner

    def construct(spec: Any, *args: Any, **kwargs: Any) -> Any:
        if tower := encoders.TOWERS.get(spec.factory):
            return encoders.construct(tower, spec, lambda: stock_construct(spec, *args, **kwargs))
        if spec.factory == hooks.TALKER:
            track(pkgutil.resolve_name(hooks.TALKER_PREFILL))
        scheduler = stock_construct(spec, *args, **kwargs)
        schedulers = sys.modules.get("sglang_omni.scheduling.omni_scheduler")  # Only a stage with a model imports it.
        if schedulers and isinstance(scheduler, schedulers.OmniScheduler):
            from omnictl_sglang.omni.rank import ModelRank

            ModelRank(scheduler, spec)
        return scheduler

    def init_model_runner(worker: Any) -> None:
        from sglang.srt.plugins.hook_registry import HookRegistry

        from omnictl_sglang.hooks import remember_layers

        remember_layers()
        HookRegistry.apply_hooks()
        stock_init(worker)

    track(StageOutputCache)
    stage_workers.construct_scheduler, ModelWorker.init_model_runner = construct, init_model_runner
