"""verl's SGLang server, with an omnictl replica in it. Requests and profiling stay verl's."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import Sequence
from typing import Any

import ray
import sglang
import uvicorn
from sglang.srt.entrypoints import http_server
from verl.utils.net_utils import get_free_port
from verl.utils.sglang.sglang_fp8_utils import build_sglang_fp8_quant_config
from verl.utils.tracking import RLInsightLogger
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.sglang_rollout import utils
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer, SGLangReplica

from omnictl.rpc.address import join
from omnictl_verl.checks import refuse
from omnictl_verl.replica import ReplicaMixin, ServerMixin

_ALL = ("weights", "kv_cache")
_CACHE = ("kv_cache",)
_HTTP_START_SECONDS = 300


class Replica(ReplicaMixin, SGLangReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        refuse(
            config,
            {
                "rollout.data_parallel_size above 1": config.data_parallel_size > 1,
                "rollout.enable_rollout_routing_replay": config.enable_rollout_routing_replay,
                "model.mtp.enable_rollout": config.mtp and config.mtp.enable and config.mtp.enable_rollout,
            },
        )
        self.server_class = ray.remote(Server)


class Server(ServerMixin, SGLangHttpServer):
    adapter = utils.SGLANG_LORA_NAME

    async def launch_server(self, master_address: str | None = None, master_port: int | None = None) -> None:
        """Replaces verl's method, which takes `ServerArgs` for a dataclass and so fails on today's SGLang."""
        self._server_port, socket = get_free_port(self._server_address, with_alive_sock=True)
        arguments = self._arguments() | {"host": self._server_address, "port": self._server_port}
        if master_address and master_port:
            arguments["dist_init_addr"] = join(master_address, master_port)
        os.environ["SGLANG_BLOCK_NONZERO_RANK_CHILDREN"] = "0"  # or the call never returns on the other nodes
        self._engine = sglang.Engine(**arguments)
        self.tokenizer_manager = self._engine.tokenizer_manager
        self._resumed = asyncio.Event()
        self._resumed.set()
        if self.node_rank == 0:
            await self._serve_http(socket)

    async def attach(self, token: str) -> None:
        await self._attach(self._engine, token)

    async def generate(self, *args: Any, **kwargs: Any) -> Any:
        # verl prepares videos only for a rollout named "sglang", and SGLang cannot read the raw frames.
        refuse(self.config, {"video input": kwargs.get("video_data") is not None})
        # verl expects a request to wait out a pause. The gate would refuse it, once the KV cache is released.
        while not self._resumed.is_set():
            await self._resumed.wait()
        return await super().generate(*args, **kwargs)

    async def abort_all_requests(self) -> None:
        self._resumed.clear()
        await asyncio.to_thread(self._fleet.pause, in_flight="abort")

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._fleet.resume)
        self._resumed.set()

    async def sleep(self) -> None:
        await self._sleep(_CACHE if self.lora_as_adapter or self.rollout_mode == RolloutMode.STANDALONE else _ALL)

    async def release_kv_cache(self) -> None:
        await self._sleep(_CACHE)

    async def wake_up(self, tags: Sequence[str] = _ALL) -> None:
        if self.node_rank == 0 and self.config.free_cache_engine:
            await asyncio.to_thread(self._fleet.wake, tags)

    async def resume_kv_cache(self) -> None:
        await self.wake_up(_CACHE)

    async def _sleep(self, tags: Sequence[str]) -> None:
        if self.node_rank == 0 and self.config.free_cache_engine:
            # Beside a trainer, only an update wakes the engine, so the old weights need no copy on the host.
            level = 2 if self.rollout_mode == RolloutMode.HYBRID and "weights" in tags else 1
            await asyncio.to_thread(self._fleet.sleep, level, tags=tags, in_flight="abort")

    def _arguments(self) -> dict[str, Any]:
        rollout, model = self.config, self.model_config
        arguments = {
            "model_path": model.local_path,
            "trust_remote_code": model.trust_remote_code,
            "dtype": rollout.dtype,
            "load_format": rollout.load_format,
            "skip_tokenizer_init": rollout.skip_tokenizer_init,
            "nnodes": self.nnodes,
            "node_rank": self.node_rank,
            "base_gpu_id": self.base_gpu_id,
            "tp_size": rollout.tensor_model_parallel_size,
            "ep_size": rollout.expert_parallel_size,
            "mem_fraction_static": rollout.gpu_memory_utilization,
            "max_running_requests": rollout.max_num_seqs,
            "disable_cuda_graph": rollout.enforce_eager,
            "enable_memory_saver": rollout.free_cache_engine,
            "skip_server_warmup": True,  # The weights may be random, and the gate would refuse the request.
        }
        if self.lora_as_adapter:
            arguments["enable_lora"] = True
            arguments["max_lora_rank"] = utils.lora_rank_of(model)
            arguments["lora_target_modules"] = utils.sglang_lora_target_modules(model.target_modules)
        if rollout.quantization == "fp8":
            overrides = {"quantization_config": build_sglang_fp8_quant_config(model.hf_config)}
            arguments |= {"quantization": "fp8", "json_model_override_args": json.dumps(overrides)}
        if rollout.prometheus.enable or RLInsightLogger.enabled():
            arguments["enable_metrics"] = True
            arguments["served_model_name"] = os.path.basename(rollout.prometheus.served_model_name or "") or None
        return arguments | dict(rollout.engine_kwargs.get("sglang") or {})

    async def _serve_http(self, socket: Any) -> None:
        """Serves SGLang's routes over the engine's tokenizer manager. verl hands this address to metrics and agents."""
        engine, app = self._engine, http_server.app
        about = engine._scheduler_init_result.scheduler_infos[0]
        http_server.set_global_state(http_server._GlobalState(engine.tokenizer_manager, engine.template_manager, about))
        app.is_single_tokenizer_mode = True
        app.server_args = engine.server_args
        app.warmup_thread_kwargs = {"server_args": engine.server_args}
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        self._server_task = asyncio.create_task(server.serve([socket]))
        deadline = time.monotonic() + _HTTP_START_SECONDS
        while not (server.started or self._server_task.done()) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        if not server.started:
            if not self._server_task.cancel():
                await self._server_task
            raise RuntimeError("SGLang's HTTP server did not start; its error is in this actor's log")
