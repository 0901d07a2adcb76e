"""The one file that imports SGLang. It has the private names that the shim uses, and every difference between releases.

The other files import SGLang's names from here. Only those of the lists can be imported, so the start-up check, which
looks each of them up, covers them all. Importing this file does not import SGLang.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from omnictl.shim.releases import Supported, exported

SGLANG = Supported("SGLang", "sglang", oldest="0.5.22", newest="1.0")

SCHEDULER = "sglang.srt.managers.scheduler"
TOKENIZER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
BUILD = "sglang.srt.model_loader.loader:_initialize_model"
LOAD = "sglang.srt.model_executor.model_runner:ModelRunner.load_model"
WRAP_LAYERS = "sglang.srt.lora.lora_manager:LoRAManager.init_lora_modules"
SERVE = "sglang.srt.entrypoints.http_server:_setup_and_run_http_server"
PARSE = "sglang.srt.server_args:prepare_server_args"
DIFFUSION = "sglang.cli.serve:_run_diffusion"
_MESSAGES = "sglang.srt.managers.io_struct"

_CONTROLS = (
    *(f"update_weights_from_{source}" for source in ("disk", "tensor", "distributed", "ipc")),
    *("begin_weight_update", "end_weight_update", "check_weights", "pause_generation", "continue_generation"),
    *("release_memory_occupation", "resume_memory_occupation"),
)
#: SGLang's own calls that the replica cannot follow, with omnictl's command for each. All but the first came with 1.0.
BYPASSES = {
    "check_weights": "verify",  # one of its actions overwrites the weights
    "plugin_weight_update": "push",
    "checkpoint_prepare": "sleep",
    "checkpoint_restore": "wake",
}

IN_FRONT_END = [
    *(f"{TOKENIZER}.{name}" for name in _CONTROLS),
    *(f"{TOKENIZER}.{name}" for name in ("generate_request", "abort_request", "_init_req_state")),
    *(f"{TOKENIZER}.{name}" for name in ("config_value", "record_config_updates")),
    *(f"{_MESSAGES}:{name}" for name in ("GenerateReqInput", "RpcReqInput", "sock_send")),
    "sglang.srt.constants:HEALTH_CHECK_RID_PREFIX",
    "sglang.srt.lora.lora_registry:LoRARef",
    *(f"sglang.srt.lora.lora_registry:LoRARegistry.{name}" for name in ("acquire", "release", "get_all_adapters")),
    "sglang.srt.lora.lora_registry:LoRARegistry.get_unregistered_loras",
]
IN_SERVER = [
    SERVE,
    PARSE,
    DIFFUSION,
    *IN_FRONT_END,
    "sglang.cli.main:main",
    "sglang.srt.entrypoints.http_server:app",
    "sglang.srt.environ:envs.SGLANG_RUST_SERVER",
    "sglang.srt.utils:kill_process_tree",
]
IN_MODEL = [
    BUILD,
    LOAD,
    WRAP_LAYERS,
    "sglang.srt.environ:envs",
    "sglang.srt.layers.linear:QKVParallelLinear",
    "sglang.srt.layers.quantization.unquant:",
    "sglang.srt.layers.quantization.unquant:_use_aiter",
    "sglang.srt.lora.layers:BaseLayerWithLoRA",
    "sglang.srt.lora.layers:FusedMoEWithLoRA",
    "sglang.srt.lora.lora_manager:LoRAManager._unload_lora_adapter",
    "sglang.srt.lora.lora_manager:LoRAManager.load_lora_adapter_from_tensors",
    "sglang.srt.lora.mem_pool:LoRAMemoryPool.load_lora_weight_to_buffer",
    "sglang.srt.managers.mm_schedule:",
    "sglang.srt.managers.mm_schedule:embedding_cache",
    "sglang.srt.model_executor.model_runner_components.weight_updater:_unsupported_derived_weight_cache_error",
    "sglang.srt.model_loader.loader:DefaultModelLoader",
    "sglang.srt.model_loader.loader:DefaultModelLoader.load_weights_only",
    "sglang.srt.model_loader.loader:device_loading_context",
    "sglang.srt.model_loader.utils:set_default_torch_dtype",
    "sglang.srt.plugins.hook_registry:HookRegistry",
    "sglang.srt.plugins.hook_registry:HookType",
    "sglang.srt.runtime_context:get_lora",
    *(f"sglang.srt.utils:{name}" for name in ("cpu_has_amx_support", "dynamic_import", "is_cpu", "is_npu")),
]
IN_SCHEDULER = [
    *IN_MODEL,
    *(f"{SCHEDULER}:Scheduler.{name}" for name in ("pause_generation", "continue_generation", "abort_request")),
    *(f"{SCHEDULER}:Scheduler.{name}" for name in ("collect_inflight_reqs", "is_fully_idle", "flush_cache")),
    f"{SCHEDULER}:Scheduler._add_request_to_queue",
    f"{SCHEDULER}:Scheduler._record_scheduler_state_for_paused_engine",
    f"{SCHEDULER}:Scheduler.maybe_sleep_on_idle",
    f"{SCHEDULER}:Scheduler.record_weight_version_change",
    f"{_MESSAGES}:AbortReq",
    *(f"{_MESSAGES}:{name}GenerationReqInput" for name in ("Pause", "Continue")),
    *(f"{_MESSAGES}:{name}MemoryOccupationReqInput" for name in ("Release", "Resume")),
    "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager._select_runners",
    "sglang.srt.runtime_context:get_exec",
    "sglang.srt.runtime_context:get_parallel",
]

_REST_MILLISECONDS = 5
_ROUTER = re.compile(r"\.layers\.\d+\.(?:mlp|block_sparse_moe)\.\w+$")


def __getattr__(name: str) -> Any:
    return exported(name, (*IN_SERVER, *IN_SCHEDULER))


class Place(NamedTuple):
    """Which data-parallel copy a scheduler belongs to, its rank over all copies, and whether it is its copy's first."""

    copy: int
    rank: int
    leads: bool


def place() -> Place:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    copy = parallel.dp_rank if parallel.dp_size > 1 else 0  # with dp-attention, dp_rank counts groups of one copy
    return Place(copy, copy * parallel.tp_size + parallel.tp_rank, parallel.tp_rank == 0)


def adapt_routers(manager: Any) -> None:
    """Gives a MoE's routers LoRA layers where its experts have them. PEFT's `all-linear` adapts them; SGLang cannot."""
    from sglang.srt.layers.linear import ReplicatedLinear
    from sglang.srt.lora import utils

    model = manager.base_model
    routers = {name: module for name, module in model.named_modules() if name.endswith((".gate", ".router"))}
    plain = all(type(router) is ReplicatedLinear and _ROUTER.search(name) for name, router in routers.items())
    if not (routers and plain and {"gate_up_proj", "down_proj"} <= manager.target_modules):
        return
    name, router = next(iter(routers.items()))
    target = name.rpartition(".")[2]
    stock = getattr(model, "get_hidden_dim", None)

    def get_hidden_dim(module: str, layer: int) -> tuple[int, int]:
        if module == target:
            return router.input_size, router.output_size
        return stock(module, layer) if stock else utils.get_default_hidden_dim(module, manager.base_hf_config, layer)

    model.get_hidden_dim = get_hidden_dim
    manager.target_modules.add(target)
    utils.REPLICATED_LINEAR_LORA_NAMES.append(target)


def setting(tokenizer: Any, name: str) -> Any:
    """The value of one of SGLang's settings, or None if this release does not have it."""
    return tokenizer.config_value(name) if hasattr(tokenizer.server_args, name) else None


def register_request(tokenizer: Any) -> str:
    """Enters a request in the table of unfinished ones, as `generate_request` does, and sends nothing."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    request = GenerateReqInput(input_ids=[0])
    request.normalize_batch_and_arguments()
    tokenizer._init_req_state(request)
    return request.rid


def before_queueing(scheduler: Any, visit: Callable[[Any], None]) -> None:
    """Calls `visit` on each request as it enters the waiting queue, before it first looks into the radix tree."""
    stock = scheduler._add_request_to_queue

    def add(request: Any, *args: Any, **kwargs: Any) -> Any:
        visit(request)
        return stock(request, *args, **kwargs)

    scheduler._add_request_to_queue = add


def while_paused(scheduler: Any, action: Callable[[], None]) -> None:
    """Has a paused scheduler call `action` in place of each step."""
    stock = scheduler._record_scheduler_state_for_paused_engine

    def record() -> None:
        stock()
        action()

    scheduler._record_scheduler_state_for_paused_engine = record


def before_unmapping(scheduler: Any, action: Callable[[], None]) -> None:
    """Calls `action` just before the memory saver gives up each of its regions."""
    saver = scheduler.weight_updater.memory_saver_adapter
    stock = saver.pause

    def pause(tag: str) -> None:
        action()
        stock(tag)

    saver.pause = pause


def rest_when_idle(scheduler: Any) -> None:
    """Keeps an idle scheduler from spinning.

    By default it spins, and each of the worker's threads then waits many milliseconds for the GIL.

    The first rank now waits briefly on its input, which a request or a command ends at once. The others wait for it.
    """
    socket = scheduler.ipc_channels.recv_from_tokenizer
    if scheduler.idle_sleeper is None and socket is not None:
        scheduler.maybe_sleep_on_idle = functools.partial(socket.poll, _REST_MILLISECONDS)


def runners(scheduler: Any) -> list[Any]:
    """The target model's runner, and then those of the draft models."""
    return [runner for _, runner in scheduler.weight_updater._select_runners("all")]


def update_obstacle(runner: Any) -> str:
    """Why SGLang's own update would refuse this model, or would take a way that omnictl does not have."""
    from sglang.srt.model_executor.model_runner_components import weight_updater

    if getattr(runner.model, "flash_rl_initial_load_complete", False):
        return "it was loaded with --load-format flash_rl; use --quantization fp8 alone"
    if hasattr(runner.weight_updater, "load_rejection"):  # from 1.0
        return runner.weight_updater.load_rejection("an update") or ""
    try:
        runner.weight_updater._assert_weight_cache_inactive("an update")
    except RuntimeError as error:
        return str(error)
    return weight_updater._unsupported_derived_weight_cache_error(runner.model) or ""


def copies_dense_weights() -> bool:
    """Whether an unquantised linear layer may keep a second form of its weight, as from 1.0 on AMD's gfx95."""
    from sglang.srt.environ import envs
    from sglang.srt.layers.quantization import unquant

    settings = (getattr(envs, f"SGLANG_ROCM_MUSE_DENSE_{form}", None) for form in ("TILED", "FP8"))
    return getattr(unquant, "_is_gfx95", False) and any(setting is not None and setting.get() for setting in settings)


def loading_scope(runner: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes the context that must be open while a model loads or processes weights.

    From 1.0 a runner has settings of its own, and a loader keeps one half of a fused weight for its next call.
    """
    settings = getattr(runner.weight_updater, "weight_scope", contextlib.nullcontext)
    keepers = [module for module in runner.model.modules() if hasattr(type(module), "discard_pending_weight_halves")]

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        try:
            with settings():
                yield
        finally:
            for module in keepers:
                module.discard_pending_weight_halves()

    return scope


def release_memory(updater: Any, regions: Sequence[str]) -> None:
    from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput

    _raise_refusal(updater.release_memory_occupation(ReleaseMemoryOccupationReqInput(tags=regions)))


def resume_memory(updater: Any, regions: Sequence[str]) -> None:
    from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput

    _raise_refusal(updater.resume_memory_occupation(ResumeMemoryOccupationReqInput(tags=regions)))


def _raise_refusal(reply: Any) -> None:
    """Raises the failure that `reply` reports. Releases before 1.0 raise it themselves."""
    if not getattr(reply, "success", True):
        raise RuntimeError(reply.message)


def unload_adapter(manager: Any, reference: Any) -> None:
    """Unloads through the private method. The public one empties the allocator's cache twice, for a log line."""
    manager._unload_lora_adapter(reference)
