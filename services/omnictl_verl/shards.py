"""Finds what a verl trainer's rank holds, so that it can send that in place of the tensors that verl would gather.

verl's own `get_per_tensor_param_shard` will not do: it rounds every tensor to bf16, also those that an engine keeps in
fp32, and for Megatron it does not say where a shard lies.
"""

from __future__ import annotations

import inspect
from typing import Any

#: The module and the name of the method that calls a checkpoint engine's `send_weights`.
_WORKER_METHOD = ("verl.workers.engine_workers", "update_weights")


def engine_behind(weights: object) -> Any:
    """Returns the training engine whose tensors `weights` yields, or None unless that is certain.

    verl passes the engine only to the backend that is named "delta_sharded", so this looks in the frame of verl's
    worker. The engine counts only if that frame holds this very generator, and verl's own code has made it: a subclass
    of the worker or the engine may send other weights than the module's. With None, the caller sends the generator.
    """
    frame = inspect.currentframe()
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _WORKER_METHOD:
        frame = frame.f_back
    if frame is None or frame.f_locals.get("per_tensor_param") is not weights:
        return None
    engine = getattr(getattr(frame.f_locals.get("self"), "actor", None), "engine", None)
    exported_by = getattr(getattr(engine, "get_per_tensor_param", None), "__module__", "")
    return engine if str(exported_by).startswith("verl.workers.engine.") else None


def own_shards(engine: Any) -> Any:
    """Returns this rank's source, or None on every rank if verl has to convert the weights while it gathers them."""
    if engine is None or getattr(engine, "_qat_enabled", False):
        return None
    strategy = engine.engine_config.strategy
    if strategy == "fsdp2" and not hasattr(engine.module, "peft_config"):
        return engine.module
    if strategy == "megatron" and not engine.vanilla_bridge and engine.peft_cls is None:
        from omnictl.trainers import megatron

        tasks = engine._mbridge_export_tasks()  # None if the bridge exports fp8
        return None if tasks is None else megatron.shards(engine.bridge, engine.module, tasks)
    return None
