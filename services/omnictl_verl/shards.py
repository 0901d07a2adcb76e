"""Finds what a verl trainer's rank holds, so that it can send that in place of the tensors that verl would gather.

verl's own `get_per_tensor_param_shard` will not do: it rounds every tensor to bf16, also those that an engine keeps in
fp32, and for Megatron it does not say where a shard lies.
"""

from __future__ import annotations

import inspect
from typing import Any

from verl.workers.engine import BaseEngine


def calling_engine() -> Any:
    """The training engine of the worker that has called, if any. verl hands it only to its own delta backend."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "update_weights":
            engine = getattr(getattr(frame.f_locals.get("self"), "actor", None), "engine", None)
            if isinstance(engine, BaseEngine):
                return engine
        frame = frame.f_back
    return None


def own_shards(engine: Any) -> Any:
    """This rank's source, or None on every rank if verl has to convert the weights while it gathers them."""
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
