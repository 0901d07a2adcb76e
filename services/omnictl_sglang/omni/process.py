"""The beginning of each stage's process, where omnictl wraps what builds the stage."""

from __future__ import annotations

import pkgutil
import sys
from typing import Any

from omnictl_sglang import compat as sglang
from omnictl_sglang.hooks import remember_layers
from omnictl_sglang.omni import compat, encoders
from omnictl_sglang.omni.stage import track


def stage_main(*args: Any) -> None:
    stage_workers, model_worker = compat.stage_workers, compat.ModelWorker
    stock_construct, stock_init = stage_workers.construct_scheduler, model_worker.init_model_runner

    def construct(spec: Any, *args: Any, **kwargs: Any) -> Any:
        if tower := encoders.TOWERS.get(spec.factory):
            return encoders.construct(tower, spec, lambda: stock_construct(spec, *args, **kwargs))
        if spec.factory == compat.TALKER:
            track(pkgutil.resolve_name(compat.TALKER_PREFILL))
        scheduler = stock_construct(spec, *args, **kwargs)
        schedulers = sys.modules.get("sglang_omni.scheduling.omni_scheduler")  # Only a stage with a model imports it.
        if schedulers and isinstance(scheduler, schedulers.OmniScheduler):
            from omnictl_sglang.omni.rank import ModelRank

            ModelRank(scheduler, spec)
        return scheduler

    def init_model_runner(worker: Any) -> None:
        remember_layers()
        sglang.HookRegistry.apply_hooks()
        stock_init(worker)

    track(compat.StageOutputCache)
    stage_workers.construct_scheduler, model_worker.init_model_runner = construct, init_model_runner
    stage_workers.stage_process_main(*args)
