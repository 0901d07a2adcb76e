"""Everything private in SGLang that the shim replaces or calls. Nothing here imports omnictl until it is used."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

VERSIONS = "0.5.22 and 0.5.23"
#: Our messages are stock RPC requests for this method. A scheduler without the plugin refuses them, and lives.
METHOD = "omnictl"

SCHEDULER = "sglang.srt.managers.scheduler"
TOKENIZER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
BUILD = "sglang.srt.model_loader.loader:_initialize_model"
SERVE = "sglang.srt.entrypoints.http_server:_setup_and_run_http_server"
PARSE = "sglang.srt.server_args:prepare_server_args"
DIFFUSION = "sglang.cli.serve:_run_diffusion"

#: SGLang's own ways to change what the replica answers for, with omnictl's command for each.
BYPASSES = {
    "update_weights_from_disk": "push",
    "update_weights_from_tensor": "push",
    "update_weights_from_distributed": "push",
    "update_weights_from_ipc": "push",
    "begin_weight_update": "push",
    "end_weight_update": "push",
    "update_weight_version": "push",
    "check_weights": "verify",  # one of its actions overwrites the weights
    "release_memory_occupation": "sleep",
    "resume_memory_occupation": "wake",
    "pause_generation": "pause",
    "continue_generation": "resume",
}
# A name of our own in these lists stands for all that its module imports from SGLang.
IN_FRONT_END = [
    *(f"{TOKENIZER}.{name}" for name in (*BYPASSES, "generate_request", "config_value", "record_config_updates")),
    "omnictl_sglang.engine:SglangEngine",
]
IN_SERVER = [SERVE, PARSE, DIFFUSION, *IN_FRONT_END, "omnictl_sglang.server:install"]
IN_MODEL = [
    BUILD,
    "sglang.srt.layers.quantization.unquant:_use_aiter",
    "sglang.srt.lora.lora_manager:LoRAManager._unload_lora_adapter",
    "sglang.srt.lora.mem_pool:LoRAMemoryPool.load_lora_weight_to_buffer",
    "sglang.srt.model_executor.model_runner_components.weight_updater:_unsupported_derived_weight_cache_error",
]
IN_SCHEDULER = [
    *IN_MODEL,
    f"{SCHEDULER}:Scheduler._add_request_to_queue",
    f"{SCHEDULER}:Scheduler._record_scheduler_state_for_paused_engine",
    f"{SCHEDULER}:Scheduler.record_weight_version_change",
    "sglang.srt.managers.mm_schedule:embedding_cache",
    "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager._select_runners",
    "omnictl_sglang.rank:answer",
]


def require(names: list[str]) -> None:
    from omnictl.shim.hooks import Supported

    Supported("SGLang", "sglang", VERSIONS).require(names)


def register() -> None:
    """The `sglang.srt.plugins` entry. `attach` comes after the schedulers have started, so it is always there.

    Until a replica sends its first message it starts no thread, opens no port and changes no behaviour.
    """
    if SCHEDULER not in sys.modules:  # A hook imports its target, which a detokenizer has no use for.
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{SCHEDULER}.Scheduler.handle_rpc_request", _handle, HookType.AROUND)
    remember_layers()


def _handle(stock: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    if request.method != METHOD:
        return stock(scheduler, request)
    from sglang.srt.managers.io_struct import RpcReqOutput

    from omnictl.errors import Reason, as_error

    try:
        require([] if hasattr(scheduler, "omnictl_rank") else IN_SCHEDULER)
        from omnictl_sglang.rank import answer

        return RpcReqOutput(rid=request.rid, success=True, message=answer(scheduler, **request.parameters))
    except Exception as exception:  # One that escaped would end the engine.
        error = as_error(exception, Reason.ENGINE_FAILED)
        return RpcReqOutput(rid=request.rid, success=False, message=f"{error.reason} {error}")


@functools.cache
def remember_layers() -> None:
    """Call this before a model is built, or its quantised layers cannot be updated."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def remember(model: Any, *args: Any, **kwargs: Any) -> None:
        try:
            from omnictl_sglang import layers

            layers.remember(model)
        except Exception:  # The engine must start whatever happens here. An update then says what is missing.
            pass

    HookRegistry.register(BUILD.replace(":", "."), remember, HookType.AFTER)


def around(name: str, wrapper: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """From now on, `wrapper(function, arguments)` runs in place of `function(**arguments)`."""
    module, attribute = name.split(":")
    stock = pkgutil.resolve_name(name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, inspect.signature(stock).bind(*args, **kwargs).arguments)

    setattr(sys.modules[module], attribute, wrapped)


def shadow(owner: Any, replacements: dict[str, Any]) -> Callable[[], None]:
    """Sets attributes on one object, and returns what undoes that."""
    before = {name: vars(owner)[name] for name in replacements if name in vars(owner)}
    vars(owner).update(replacements)

    def undo() -> None:
        for name in replacements.keys() - before.keys():
            vars(owner).pop(name, None)
        vars(owner).update(before)

    return undo


def before_queueing(scheduler: Any, visit: Callable[[Any], None]) -> None:
    """Every kind of request enters the waiting queue here, before it first looks into the radix tree."""
    stock = scheduler._add_request_to_queue

    def add(request: Any, *args: Any, **kwargs: Any) -> Any:
        visit(request)
        return stock(request, *args, **kwargs)

    scheduler._add_request_to_queue = add


def while_paused(scheduler: Any, action: Callable[[], None]) -> None:
    """A paused scheduler calls `action` in place of each step."""
    stock = scheduler._record_scheduler_state_for_paused_engine

    def record() -> None:
        stock()
        action()

    scheduler._record_scheduler_state_for_paused_engine = record


def runners(scheduler: Any) -> list[Any]:
    """The target's runner, then the drafts'."""
    return [runner for _, runner in scheduler.weight_updater._select_runners("all")]


def update_obstacle(runner: Any) -> str:
    """Why SGLang's own update would refuse this model, or would take a way that omnictl does not have."""
    from sglang.srt.model_executor.model_runner_components import weight_updater

    if getattr(runner.model, "flash_rl_initial_load_complete", False):
        return "it was loaded with --load-format flash_rl; use --quantization fp8 alone"
    try:
        runner.weight_updater._assert_weight_cache_inactive("an update")
    except RuntimeError as error:
        return str(error)
    return weight_updater._unsupported_derived_weight_cache_error(runner.model) or ""


def unload_adapter(manager: Any, reference: Any) -> None:
    """The public method also empties the allocator's cache twice, for a log line."""
    manager._unload_lora_adapter(reference)
