"""The one file that imports vLLM. It has every private name that the shim uses, and every difference between releases.

The other files import vLLM's names from here. Only those of the two lists can be imported, so the start-up check,
which looks each of them up, covers them all. Importing this file does not import vLLM.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from omnictl.shim.releases import Supported, exported, missing

VLLM = Supported("vLLM", "vllm", oldest="0.32", newest="0.36")

_LAYERS = "vllm.model_executor.layers"
_LOADER = "vllm.model_executor.model_loader"
FRONT_END = (
    "vllm:PoolingParams",
    "vllm:SamplingParams",
    "vllm.entrypoints.generate.beam_search.online:BeamSearchOnlineMixin",
    "vllm.exceptions:GracefulHTTPError",
    "vllm.lora.request:LoRARequest",
    "vllm.outputs:STREAM_FINISHED",
    "vllm.utils.import_utils:resolve_obj_by_qualname",
    "vllm.v1.engine:EngineCoreOutput",
    "vllm.v1.engine:EngineCoreOutputs",
    "vllm.v1.engine:EngineCoreRequest",
    "vllm.v1.engine:EngineCoreRequestType.UTILITY",
    "vllm.v1.engine:FinishReason",
    "vllm.v1.engine.async_llm:AsyncLLM.add_request",
    "vllm.v1.engine.core:EngineCore.collective_rpc",
    "vllm.v1.engine.core:EngineCore.is_sleeping",
    "vllm.v1.engine.core:EngineCore.pause_scheduler",
    "vllm.v1.engine.core:EngineCore.release_kv_cache_memory",
    "vllm.v1.engine.core:EngineCore.reset_encoder_cache",
    "vllm.v1.engine.core:EngineCore.reset_prefix_cache",
    "vllm.v1.engine.core:EngineCore.resume_scheduler",
    "vllm.v1.engine.core:EngineCore.set_weight_version",
    "vllm.v1.engine.core:EngineCore.sleep",
    "vllm.v1.engine.core:EngineCore.wake_up",
    "vllm.v1.engine.core_client:AsyncMPClient.add_request_async",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async",
    "vllm.v1.engine.core_client:SyncMPClient._send_input",
    "vllm.v1.engine.core_client:SyncMPClient.call_utility",
    "vllm.v1.engine.output_processor:OutputProcessor.has_unfinished_requests",
    "vllm.v1.engine.output_processor:RequestOutputCollector",
    "vllm.v1.engine.output_processor:RequestOutputCollector.close",
    "vllm.v1.engine.output_processor:RequestOutputCollector.put",
)
WORKER = (
    "vllm.config:set_current_vllm_config",
    "vllm.distributed.parallel_state:",
    "vllm.distributed.parallel_state:GroupCoordinator.all_gather",
    "vllm.distributed.parallel_state:GroupCoordinator.all_reduce",
    "vllm.lora.layers:BaseLayerWithLoRA",
    "vllm.lora.layers:VocabParallelEmbeddingWithLoRA",
    "vllm.lora.lora_model:LoRAModel",
    "vllm.lora.lora_weights:LoRALayerWeights",
    "vllm.lora.model_manager:LoRAModelManager._create_merged_loras_inplace",
    "vllm.lora.model_manager:LoRAModelManager.activate_adapter",
    "vllm.lora.model_manager:LoRAModelManager.deactivate_adapter",
    "vllm.lora.peft_helper:PEFTHelper",
    "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter",
    "vllm.model_executor.models.utils:is_pp_missing_parameter",
    "vllm.platforms:current_platform",
    f"{_LAYERS}.attention:Attention",
    f"{_LAYERS}.attention:is_deferred_attention_layer",
    f"{_LAYERS}.fused_moe.oracle.unquantized:UnquantizedMoeBackend",
    f"{_LAYERS}.fused_moe.router.gate_linear:_GateLinearMethod",
    f"{_LAYERS}.fused_moe.runner.moe_runner:MoERunner",
    f"{_LAYERS}.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod",
    f"{_LAYERS}.linear:UnquantizedLinearMethod",
    f"{_LAYERS}.quantization.base_config:QuantizeMethodBase",
    f"{_LAYERS}.quantization.fp8:Fp8LinearMethod",
    f"{_LAYERS}.vocab_parallel_embedding:ParallelLMHead",
    f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod",
    f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding",
    f"{_LOADER}.reload:finalize_layerwise_processing",
    f"{_LOADER}.reload:initialize_layerwise_reload",
    f"{_LOADER}.reload.layerwise:_get_original_loader",
    f"{_LOADER}.reload.layerwise:_place_kernel_tensors",
    f"{_LOADER}.reload.layerwise:get_layerwise_info",
    f"{_LOADER}.reload.meta:SKIP_LOAD_TENSORS",
    f"{_LOADER}.reload.meta:SKIP_TENSORS",
    f"{_LOADER}.reload.meta:to_meta_tensor",
    f"{_LOADER}.reload.sanitize:restore_layer_refs",
    f"{_LOADER}.weight_utils:default_weight_loader",
)

_HOOK = "process_weights_after_loading"
#: Newer releases run every module's hook through this. Older ones run only attention's and the model's own.
_RUN_HOOKS = f"{_LOADER}.weight_utils:finalize_model_weights"
#: How older and newer releases tell a loader that it gets only a part of the checkpoint.
_OLD_PARTIAL_LOAD = f"{_LOADER}.mtp_validation:disable_mtp_completeness_check"
_NEW_PARTIAL_LOAD = f"{_LOADER}.reload.lifecycle:_weight_update_active"
#: In older releases GLM-5-Next copies weights to these, and a MoE may fuse two gates. Newer ones do both in hooks.
_FIRST_PASS_COPIES = frozenset({"_wp_fp32", "_merged_conv_weight"})
#: The hook of the block-fp8 kernels' base class, in older and newer releases. It changes values on ROCm only.
_BASE_BLOCK_FP8_HOOKS = frozenset({f"Fp8BlockScaledMMLinearKernel.{_HOOK}", f"Fp8BlockLinearKernel.{_HOOK}"})


def __getattr__(name: str) -> Any:
    return exported(name, (*FRONT_END, *WORKER))


@functools.cache
def _has(name: str) -> bool:
    return not missing([name])


@contextlib.contextmanager
def partial_load() -> Iterator[None]:
    """Until the block ends, a loader does not insist on the whole checkpoint."""
    if _has(_OLD_PARTIAL_LOAD):
        with pkgutil.resolve_name(_OLD_PARTIAL_LOAD)():
            yield
        return
    if not _has(_NEW_PARTIAL_LOAD):
        raise VLLM.lacking(_NEW_PARTIAL_LOAD)
    from vllm.model_executor.model_loader.reload import lifecycle

    before = lifecycle._weight_update_active
    lifecycle._weight_update_active = True
    try:
        yield
    finally:
        lifecycle._weight_update_active = before


def runs_every_hook() -> bool:
    """Whether `model_hook` includes attention's hooks, and vLLM's layerwise reload leaves them out."""
    return _has(_RUN_HOOKS)


def model_hook(model: Any) -> Callable[[], None] | None:
    """What vLLM runs once all layers are processed. None if that is only attention's hooks, whose inputs are known."""
    if not runs_every_hook():
        return getattr(model, _HOOK, None)
    if any(map(_has_own_hook, model.modules())):
        return functools.partial(pkgutil.resolve_name(_RUN_HOOKS), model)
    return None


def _has_own_hook(module: Any) -> bool:
    from vllm.model_executor.layers.attention import is_deferred_attention_layer
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

    hook = inspect.getattr_static(module, _HOOK, None)  # a LoRA wrapper would answer for the layer inside it
    if hook is None or isinstance(module, QuantizeMethodBase) or is_deferred_attention_layer(module):
        return False
    if getattr(hook, "__name__", "") == "_finalize_cpu_embedding":  # `has_cpu_packed_copy` tells what it has done
        return False
    # Every MoE has this one, which does nothing unless it fuses two gates.
    return hook is not getattr(MoERunner, _HOOK, None) or getattr(module, "_fse_fuse_gate", True)


def attention_hook(attention: Any, dtype: Any) -> Callable[[], None]:
    """An attention layer's post-load hook, which takes the dtype in some releases and nothing in others."""
    hook = getattr(attention, _HOOK)
    return functools.partial(hook, dtype) if inspect.signature(hook).parameters else hook


def reload_obstacle(model: Any) -> str:
    """Why one of the model's modules cannot be loaded again. Empty if all can."""
    for module in model.modules():
        copies = not _FIRST_PASS_COPIES.isdisjoint(vars(module)) or vars(module).get("_fse_fuse_gate")
        if copies and not runs_every_hook():
            return f"{type(module).__name__} copies weights at its first forward pass; use vLLM {VLLM.newest}"
        if hasattr(type(module), "validate_weight_reload"):
            try:
                module.validate_weight_reload()
            except (RuntimeError, ValueError) as error:
                return str(error)
    return ""


def logit_table_restorers(manager: Any) -> list[Callable[[], None]]:
    """The functions that rebuild the logit tables of adapted heads.

    In older releases, a level-2 sleep discards the table by which a head's adapter puts its logits in order.
    """
    name = "reset_sharded_to_full_mapping"
    return [getattr(layer, name) for layer in manager.modules.values() if hasattr(type(layer), name)]


def post_utility(client: Any, method: str, args: tuple[object, ...]) -> None:
    """The synchronous client's `call_utility`, without its wait for the answer."""
    from vllm.v1.engine import EngineCoreRequestType

    call_id = secrets.randbits(63) + 1
    client.utility_results[call_id] = Future()
    client._send_input(EngineCoreRequestType.UTILITY, (0, call_id, method, args))


def after_loading(extension: type, action: Callable[[Any], None]) -> None:
    """Has each worker of this process that has `extension` call `action` once it has loaded its model."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def load_model(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = wrapper.worker.load_model(*args, **kwargs)
        if isinstance(wrapper.worker, extension):
            action(wrapper.worker)
        return result

    if not hasattr(WorkerWrapperBase, "load_model"):  # it passes what it lacks on to its worker
        WorkerWrapperBase.load_model = load_model


def adapter_manager(worker_manager: Any) -> Any:
    """The object that owns the LoRA layers and their slots."""
    manager = getattr(worker_manager, "_adapter_manager", None)
    if not hasattr(manager, "_last_mapping"):
        raise VLLM.lacking("WorkerLoRAManager._adapter_manager._last_mapping")
    return manager


def connect_routers(manager: Any, *, before_capture: bool) -> set[Any]:
    """Has adapted experts call their router's LoRA layer, as vLLM omits to. Returns the layers that stay uncalled.

    A graph that is captured already goes on calling the bare router. So do experts that fuse it, as on ROCm.
    """
    adapted = {getattr(layer, "base_layer", None): layer for layer in manager.modules.values()}
    uncalled = set()
    for runner in (layer.base_layer for name, layer in manager.modules.items() if name.endswith(".experts")):
        router = getattr(runner.gate, "base_layer", runner.gate)
        if router is None or router not in adapted:
            continue
        if before_capture:
            runner.gate = adapted[router]
        if runner._fse_fuse_gate or runner.gate is router:
            uncalled.add(adapted[router])
    return uncalled


def intercept_adapter_loads(worker_manager: Any, load: Callable[[Any], Any]) -> None:
    """Asks `load` first whenever vLLM wants an adapter, which is again after each eviction. None means "not mine"."""
    from_disk = worker_manager._load_adapter
    worker_manager._load_adapter = lambda request: load(request) or from_disk(request)


@contextlib.contextmanager
def bookkeeping_only(manager: Any) -> Iterator[None]:
    """Until the block ends, the manager registers an adapter and gives it a slot, but touches no tensor."""
    modules, manager.modules = manager.modules, {}
    manager._create_merged_loras_inplace = lambda _: None
    try:
        yield
    finally:
        manager.modules = modules
        del manager._create_merged_loras_inplace


def merge_fused_modules(manager: Any, adapter: Any) -> None:
    """Joins the pairs of a fused layer's parts, as the manager does when it registers an adapter."""
    type(manager)._create_merged_loras_inplace(manager, adapter)


@contextlib.contextmanager
def plain_expert_names(wrappers: Iterable[Any]) -> Iterator[None]:
    """Has experts in a LoRA wrapper take the checkpoint's own names, until the block ends.

    In older releases, experts in a LoRA wrapper skip every tensor that lacks `base_layer` in its name.
    """
    held = (wrapper.base_layer._modules.get("routed_experts") for wrapper in wrappers)
    before = {experts: prefix for experts in held if (prefix := getattr(experts, "lora_base_layer_prefix", ""))}
    for experts in before:
        experts.lora_base_layer_prefix = ""
    try:
        yield
    finally:
        for experts, prefix in before.items():
            experts.lora_base_layer_prefix = prefix


@contextlib.contextmanager
def own_quant_method(layer: Any) -> Iterator[None]:
    """Shows a layer's own quantisation method, until the block ends.

    Experts that take adapters have their method wrapped, and in older releases the wrapper processes nothing.
    """
    own = getattr(layer.quant_method, "old_quant_method", None)
    if own is None:
        yield
        return
    vars(layer)["quant_method"] = own  # the wrapper is a child module, which this hides
    try:
        yield
    finally:
        del vars(layer)["quant_method"]


def allow_processing(layer: Any) -> None:
    """Removes the mark by which online quantisation keeps a layer from being processed twice."""
    vars(layer).pop("_already_called_process_weights_after_loading", None)


@contextlib.contextmanager
def cached_fp8_limit() -> Iterator[None]:
    """Caches fp8's largest value on the device, until the block ends.

    Online fp8 uploads the same constant for each layer, and each upload waits until the GPU is idle.
    """
    fp8: Any = sys.modules.get(f"{_LAYERS}.quantization.online.fp8")
    upload = getattr(fp8, "_fp8_max", None)
    if upload is None:
        yield
        return
    fp8._fp8_max = functools.cache(upload)
    try:
        yield
    finally:
        fp8._fp8_max = upload


def forget_adapter_mapping(manager: Any) -> None:
    """Makes the next step upload its token-to-adapter tables, even if they equal the last step's."""
    manager._last_mapping = None


def is_plain_router(method: object, layer: Any) -> bool:
    """Whether this is a MoE router whose processing keeps no second copy of its weight."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import _GateLinearMethod

    return type(method) is _GateLinearMethod and not layer.allow_rocm_bf16x3_router_gemm


def is_plain_block_fp8(method: Any) -> bool:
    """Whether a linear layer's kernel reads its block-fp8 weight and scales as they were loaded.

    CUTLASS's and Triton's kernels do. DeepGEMM's and Marlin's have hooks of their own, which repack.
    """
    from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
    from vllm.platforms import current_platform

    if type(method) is not Fp8LinearMethod or not method.block_quant or current_platform.is_rocm():
        return False
    return getattr(method.fp8_linear, _HOOK).__qualname__ in _BASE_BLOCK_FP8_HOOKS


def has_cpu_packed_copy(layer: Any) -> bool:
    """Whether a layer on a CPU multiplies by a copy of its weight, which was packed for oneDNN or AMX."""
    closure = getattr(getattr(layer, "cpu_linear", None), "__closure__", None)
    return bool(closure) or hasattr(layer, "_cpu_unpacked_conv_weight")


def load_directly(tensor: Any) -> None:
    """Strips the loader that buffers a layer's tensors during a reload. Outside one, it drops them in silence."""
    from vllm.model_executor.model_loader.reload.layerwise import _get_original_loader

    if hasattr(tensor, "weight_loader"):
        tensor.weight_loader = _get_original_loader(tensor)


def abandon_reload(layer: Any) -> None:
    """Puts back the live parameters of a layer whose reload began and did not end. Harmless for any other."""
    from vllm.model_executor.model_loader.reload.layerwise import _place_kernel_tensors, get_layerwise_info

    info = get_layerwise_info(layer)
    if info.kernel_tensors is not None:
        _place_kernel_tensors(layer, info)
    info.reset()
    for parameter in layer.parameters(recurse=False):
        load_directly(parameter)
