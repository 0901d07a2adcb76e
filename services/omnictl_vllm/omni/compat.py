"""The one file that imports vLLM-Omni. It has every private name that the shim uses, and every patch."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from omnictl.shim.errors import Error, Reason, listing
from omnictl.shim.releases import Supported, exported

OMNI = Supported("vLLM-Omni", "vllm_omni", oldest="0.32", newest="0.32")
#: vLLM's flags that Omni rejects for its autoregressive stages, with the type of each one's value.
LORA_FLAGS = {"--enable-lora": bool, "--max-lora-rank": int, "--max-loras": int}
#: The one method that every worker gains.
METHOD = "omnictl_dispatch"

FRONT_END = (
    "vllm_omni.engine.omni_engine_base:OmniEngineBase.collective_rpc",
    "vllm_omni.engine.stage_engine_core_client:StageEngineCoreClientBase.add_request_async",
    "vllm_omni.engine.stage_pool:StagePool.collective_rpc",
    "vllm_omni.engine.stage_pool:StagePool.live_replica_ids",
    "vllm_omni.entrypoints.async_omni:AsyncOmni.resolve_sampling_params_list",
    "vllm_omni.errors:OmniClientError",
    "vllm_omni.inputs.data:OmniDiffusionSamplingParams",
)
WORKER = (
    "vllm_omni.diffusion.cache.exact_projection_cache:ExactProjectionCache",
    "vllm_omni.diffusion.distributed.parallel_state:get_world_group",
    "vllm_omni.diffusion.forward_context:set_forward_context",
    "vllm_omni.diffusion.offloader.config:OffloadStrategy",
    "vllm_omni.diffusion.offloader.config:resolve_offload_strategy",
    "vllm_omni.diffusion.cache.exact_projection_cache:ExactProjectionCache.clear",
    "vllm_omni.diffusion.lora.manager:DiffusionLoRAManager._load_adapter",
    "vllm_omni.diffusion.lora.manager:DiffusionLoRAManager.set_request_adapter",
    "vllm_omni.diffusion.model_loader.diffusers_loader:prepare_model_for_weight_reload",
    "vllm_omni.diffusion.offloader.layerwise_backend:LayerwiseOffloadHook.offload_layer",
    "vllm_omni.diffusion.worker.diffusion_model_runner:DiffusionModelRunner.clear_prompt_embed_cache",
    "vllm_omni.diffusion.worker.diffusion_worker:DiffusionWorker",
    "vllm_omni.engine.arg_utils:OmniEngineArgs.create_engine_config",
    "vllm_omni.worker.mixins:OmniWorkerMixin",
)


def __getattr__(name: str) -> Any:
    return exported(name, (*FRONT_END, *WORKER))


def install(dispatch: Callable[..., object]) -> None:
    """Gives every kind of worker our method. Unlike `worker_extension_cls`, this leaves the user's own in place."""
    OMNI.require(WORKER)
    from vllm_omni.diffusion.model_loader import diffusers_loader
    from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker
    from vllm_omni.engine.arg_utils import OmniEngineArgs
    from vllm_omni.worker.mixins import OmniWorkerMixin

    if hasattr(DiffusionWorker, METHOD):
        return
    for kind in (DiffusionWorker, OmniWorkerMixin):
        setattr(kind, METHOD, dispatch)
    OmniEngineArgs.create_engine_config = _with_lora(OmniEngineArgs.create_engine_config)
    diffusers_loader.prepare_model_for_weight_reload = _recording(diffusers_loader.prepare_model_for_weight_reload)


def _with_lora(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `create_engine_config`, to apply the LoRA settings in `additional_config["omnictl"]`.

    Omni's autoregressive stages can serve adapters, but its argument check lets no LoRA setting reach them.
    """

    @functools.wraps(create)
    def create_engine_config(args: Any, *rest: Any, **options: Any) -> Any:
        from vllm.model_executor.model_loader import get_model_cls
        from vllm.model_executor.models import supports_lora

        lora = (args.additional_config or {}).get("omnictl", {})
        known = [flag[2:].replace("-", "_") for flag in LORA_FLAGS]
        if unknown := set(lora) - set(known):
            message = f'additional_config["omnictl"] takes {listing(known)}, not {listing(sorted(unknown))}'
            raise Error(Reason.INVALID_ARGUMENT, message)
        vars(args).update(lora)
        config = create(args, *rest, **options)
        if lora and config.lora_config and not supports_lora(get_model_cls(config.model_config)):
            config.lora_config = None  # The setting reaches every stage, and vLLM would fail to start this one.
        return config

    return create_engine_config


def _recording(prepare: Callable[..., None]) -> Callable[..., None]:
    """Wraps the loader's preparation, to record the shapes of quantised layers.

    vLLM can reload a layer that it has repacked only if it noted the layer's shapes before the first load.
    """

    @functools.wraps(prepare)
    def prepare_model_for_weight_reload(model: Any, od_config: Any, device: Any) -> None:
        from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

        prepare(model, od_config, device)
        with device:
            for module in model.modules():
                if hasattr(module, "quant_method"):
                    record_metadata_for_reloading(module)

    return prepare_model_for_weight_reload


def lora_layers(manager: Any) -> Mapping[str, Any]:
    """The wrappers that a diffusion LoRA manager has put into its pipeline, by name. It never takes one out."""
    if not hasattr(manager, "_lora_modules"):
        raise OMNI.lacking("DiffusionLoRAManager._lora_modules")
    return manager._lora_modules


def parts_of_fused_layer(manager: Any, leaf: str, default: list[str]) -> list[str]:
    """The names by which the manager looks for the parts of layers called `leaf`. Many models tell it none."""
    if not hasattr(manager, "_packed_modules_mapping"):
        raise OMNI.lacking("DiffusionLoRAManager._packed_modules_mapping")
    return manager._packed_modules_mapping.setdefault(leaf, default)


def has_fixed_adapter(pipeline: Any) -> bool:
    """Whether the pipeline ignores the adapter that a request names."""
    return getattr(pipeline, "diffusion_lora_fixed_adapter", False) is True


def intercept_adapters(manager: Any, load: Callable[[Any], Any], choose: Callable[[Any], Any]) -> None:
    """Asks `load` first whenever the manager wants an adapter, and lets `choose` replace a request's."""
    from_disk, select = manager._load_adapter, manager.set_request_adapter
    manager._load_adapter = lambda request: load(request) or from_disk(request)
    manager.set_request_adapter = lambda request, scale=1.0: select(choose(request), scale)


def layerwise_offloaders(pipeline: Any) -> list[Any]:
    """The hooks that each hold one block's weights in host memory, and bring them to the device when they are due."""
    from vllm_omni.diffusion.offloader.layerwise_backend import LayerwiseOffloadHook

    registries = filter(None, (vars(module).get("_hook_registry") for module in pipeline.modules()))
    return list(filter(None, (registry.get_hook(LayerwiseOffloadHook._HOOK_NAME) for registry in registries)))


@contextlib.contextmanager
def on_host(offloaders: Sequence[Any]) -> Iterator[None]:
    """Points each offloaded tensor at its copy in host memory, until the block ends.

    None is on the device afterwards.
    """
    from vllm_omni.platforms import current_omni_platform

    current_omni_platform.synchronize()  # a prefetch may still be reading
    emptied = []
    for offloader in offloaders:
        offloader.offload_layer()
    try:
        for offloader in offloaders:
            tensors = {**offloader.next_block_buffers, **offloader.next_block_parameters}
            for dtype, places in offloader.dtype_metadata.items():
                host = offloader.dtype_cpu_flattened_weights[dtype]
                for place in places:
                    tensor = tensors[place["name"]]
                    emptied.append((tensor, tensor.data))
                    tensor.data = host.as_strided(place["shape"], place["stride"], place["offset"])
        yield
    finally:
        for tensor, empty in reversed(emptied):
            tensor.data = empty


def orchestrator_loop(omni: Any) -> asyncio.AbstractEventLoop:
    """The one loop from which the stages may be called."""
    omni.engine.collective_rpc(METHOD, stage_ids=[])  # The queue learns its loop when the orchestrator first reads it.
    loop = getattr(omni.engine.request_queue, "_loop", None)
    if loop is None:
        raise OMNI.lacking("OmniEngineBase.request_queue._loop")
    return loop


def before_each_stage_request(omni: Any, change: Callable[[Any, Any], None]) -> None:
    """Calls `change(request, vllm_config)` just before a request goes to an autoregressive stage."""

    def changing(add: Callable[..., Any], config: Any) -> Callable[..., Any]:
        async def add_request_async(request: Any, **options: Any) -> None:
            change(request, config)
            await add(request, **options)

        return add_request_async

    for pool in omni.engine.stage_pools:
        if pool.stage_type != "diffusion":
            for client in filter(None, pool.clients):
                client.add_request_async = changing(client.add_request_async, pool.stage_vllm_config)


def default_lora_path(path: str) -> None:
    """Lets the `lora` field of an HTTP request omit its path. Without one, some routes drop the adapter in silence."""
    utils = sys.modules.get("vllm_omni.entrypoints.openai.utils")
    if utils is None:  # There is no HTTP server.
        return
    OMNI.require(["vllm_omni.entrypoints.openai.utils:parse_lora_request"])
    parse = utils.parse_lora_request

    def parse_lora_request(body: Any) -> Any:
        # The last of the keys that the parser tries, so that any path of the caller's wins.
        return parse({"lora_local_path": path, **body} if isinstance(body, dict) else body)

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm_omni.entrypoints.") and vars(module).get("parse_lora_request") is parse:
            vars(module)["parse_lora_request"] = parse_lora_request
