"""verl-omni's vLLM-Omni server, with an omnictl replica in it."""

from __future__ import annotations

import argparse
from typing import Any

import ray
from verl.utils.import_utils import import_external_libs
from verl.workers.rollout.utils import run_uvicorn
from verl_omni.pipelines.model_base import VllmOmniPipelineBase
from verl_omni.workers.rollout.vllm_rollout.vllm_omni_async_server import vLLMOmniHttpServer, vLLMOmniReplica
from vllm.entrypoints.openai.api_server import build_app
from vllm_omni.entrypoints.async_omni import AsyncOmni
from vllm_omni.entrypoints.openai.api_server import omni_init_app_state

from omnictl_verl.checks import starts_blank
from omnictl_verl.omni.server import OmniServerMixin, is_autoregressive
from omnictl_verl.replica import ReplicaMixin

#: Which of the arguments that verl makes from its settings any stage takes, and which an autoregressive one takes.
_FOR_ANY_STAGE = (
    *("model", "trust_remote_code", "dtype", "enforce_eager", "enable_sleep_mode", "max_num_seqs"),
    *("distributed_executor_backend", "tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"),
)
_FOR_AUTOREGRESSIVE = (
    *("deploy_config", "hf_overrides", "seed", "logprobs_mode", "gpu_memory_utilization", "limit_mm_per_prompt"),
    *("max_model_len", "max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching"),
)
#: The keys of `engine_kwargs.vllm_omni` that verl-omni reads itself.
_NOT_FOR_THE_ENGINE = ("output_mode", "pipeline_name", "pipeline_mode", "custom_pipeline")


class Replica(ReplicaMixin, vLLMOmniReplica):
    standalone_adapters = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The trainer sends only one component. Its own copy of this setting still decides if the base is sent.
        if starts_blank(self.config):
            self.config.load_format = "auto"
        self.server_class = ray.remote(Server)

    def _get_server_name_prefix(self) -> str:
        return f"{self.config.name}_"


class Server(OmniServerMixin, vLLMOmniHttpServer):
    async def run_server(self, args: argparse.Namespace) -> None:
        """Replaces verl-omni's method, which passes on arguments of vLLM's that vLLM-Omni now refuses."""
        arguments = {name: getattr(args, name) for name in _FOR_ANY_STAGE}
        for name, value in (self.config.engine_kwargs.get("vllm_omni") or {}).items():
            if value is not None and name not in _NOT_FOR_THE_ENGINE:
                arguments[name.replace("-", "_")] = value
        complete = self._for_autoregressive if is_autoregressive(self.config) else self._for_diffusion
        self.engine = AsyncOmni(**complete(arguments, args))
        app = build_app(args, ("generate",))
        await omni_init_app_state(self.engine, app.state, args)
        self._server_port, self._server_task = await run_uvicorn(app, args, self._server_address)

    def _for_autoregressive(self, arguments: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
        arguments |= {name: value for name in _FOR_AUTOREGRESSIVE if (value := getattr(args, name)) is not None}
        if args.enable_lora:
            lora = {"enable_lora": True, "max_loras": args.max_loras, "max_lora_rank": args.max_lora_rank}
            arguments["additional_config"] = {**arguments.get("additional_config", {}), "omnictl": lora}
        return arguments

    def _for_diffusion(self, own: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
        rollout, model = self.config, self.model_config
        arguments = {"worker_extension_cls": args.worker_extension_cls, "step_execution": rollout.step_execution}
        if rollout.rollout_attn_backend is not None:
            arguments["diffusion_attention_config"] = rollout.to_vllm_omni_attention_config()
        arguments |= own
        import_external_libs(rollout.external_lib)
        if pipeline := VllmOmniPipelineBase.get_class(model.architecture, model.algorithm):
            path = VllmOmniPipelineBase.get_pipeline_path(model.architecture, model.algorithm)
            arguments["custom_pipeline_args"] = {"pipeline_class": path}
            if not (rollout.step_execution or getattr(pipeline, "supports_request_batch", False)):
                arguments["max_num_seqs"] = 1
        return arguments
