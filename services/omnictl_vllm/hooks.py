"""What the shim needs from vLLM beyond its public API. Every use of a private name is in this file."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from omnictl.shim.hooks import Supported

VLLM = Supported("vLLM", "vllm", "0.32.x")

_RELOAD = "vllm.model_executor.model_loader.reload"
FRONT_END = (
    "vllm.exceptions:GracefulHTTPError",
    "vllm.outputs:STREAM_FINISHED",
    "vllm.v1.engine.async_llm:AsyncLLM.add_request",
    "vllm.v1.engine.core:EngineCore.pause_scheduler",
    "vllm.v1.engine.core:EngineCore.release_kv_cache_memory",
    "vllm.v1.engine.core:EngineCore.set_weight_version",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async",
    "vllm.v1.engine.core_client:SyncMPClient._send_input",
    "vllm.v1.engine.core_client:SyncMPClient.call_utility",
    "vllm.v1.engine.output_processor:RequestOutputCollector.put",
)
WORKER = (
    "vllm.lora.layers.logits_processor:LogitsProcessorWithLoRA.reset_sharded_to_full_mapping",
    "vllm.lora.model_manager:LoRAModelManager.deactivate_adapter",
    "vllm.lora.model_manager:LoRAModelManager._create_merged_loras_inplace",
    "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter",
    "vllm.model_executor.layers.attention:is_deferred_attention_layer",
    "vllm.model_executor.layers.fused_moe.oracle.unquantized:UnquantizedMoeBackend",
    "vllm.model_executor.layers.fused_moe.router.gate_linear:_GateLinearMethod",
    "vllm.model_executor.model_loader.mtp_validation:disable_mtp_completeness_check",
    f"{_RELOAD}.layerwise:_get_original_loader",
    f"{_RELOAD}.layerwise:_place_kernel_tensors",
    f"{_RELOAD}.layerwise:get_layerwise_info",
    f"{_RELOAD}.meta:SKIP_TENSORS",
    f"{_RELOAD}.sanitize:restore_layer_refs",
)


def post_utility(client: Any, method: str, args: tuple[object, ...]) -> None:
    """The synchronous client's `call_utility`, without its wait for the answer."""
    from vllm.v1.engine import EngineCoreRequestType

    call_id = secrets.randbits(63) + 1
    client.utility_results[call_id] = Future()
    client._send_input(EngineCoreRequestType.UTILITY, (0, call_id, method, args))


def adapter_manager(worker_manager: Any) -> Any:
    """The object that owns the LoRA layers and their slots."""
    manager = getattr(worker_manager, "_adapter_manager", None)
    if not hasattr(manager, "_last_mapping"):
        raise VLLM.lacking("WorkerLoRAManager._adapter_manager._last_mapping")
    return manager


def intercept_adapter_loads(worker_manager: Any, load: Callable[[Any], Any]) -> None:
    """Asks `load` first whenever vLLM wants an adapter, which is again after each eviction. None means "not mine"."""
    from_disk = worker_manager._load_adapter
    worker_manager._load_adapter = lambda request: load(request) or from_disk(request)


@contextlib.contextmanager
def bookkeeping_only(manager: Any) -> Iterator[None]:
    """Meanwhile the manager registers an adapter and gives it a slot, and touches no tensor."""
    modules, manager.modules = manager.modules, {}
    manager._create_merged_loras_inplace = lambda _: None
    try:
        yield
    finally:
        manager.modules = modules
        del manager._create_merged_loras_inplace


def merge_fused_modules(manager: Any, adapter: Any) -> None:
    """What the manager does to an adapter as it registers it."""
    type(manager)._create_merged_loras_inplace(manager, adapter)


def allow_processing(layer: Any) -> None:
    """Online quantisation marks a layer, so that it is not processed twice."""
    vars(layer).pop("_already_called_process_weights_after_loading", None)


def forget_adapter_mapping(manager: Any) -> None:
    """Makes the next step upload its token-to-adapter tables, even if they equal the last step's."""
    manager._last_mapping = None


def is_plain_router(method: object, layer: Any) -> bool:
    """Whether this is a MoE router whose processing keeps no second copy of its weight."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import _GateLinearMethod

    return type(method) is _GateLinearMethod and not layer.allow_rocm_bf16x3_router_gemm


def has_cpu_packed_copy(layer: Any) -> bool:
    """On a CPU, a layer whose weight was packed for oneDNN or AMX multiplies through a closure that holds the copy."""
    closure = getattr(getattr(layer, "cpu_linear", None), "__closure__", None)
    return bool(closure) or hasattr(layer, "_cpu_unpacked_conv_weight")


def load_directly(tensor: Any) -> None:
    """Strips the wrapper that buffers a layer's tensors during a reload. At any other time it drops them in silence."""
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
