"""verl's vLLM server, with an omnictl replica in it."""

from __future__ import annotations

import asyncio
import os
import secrets
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, VLLM_LORA_NAME
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

import omnictl
from omnictl.errors import Error, Reason
from omnictl.ray import node_address
from omnictl.settings import TOKEN_VARIABLE
from omnictl_verl import BACKEND, ROLLOUT
from omnictl_verl.sending import Endpoint
from omnictl_vllm.extension import beside

#: One for all the replicas that this process starts, so that one connection reaches them all.
_TOKEN = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(16)


class Replica(vLLMReplica):
    """The driver's handle on one engine."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check(self.config)
        self.server_class = ray.remote(Server)

    async def init_standalone(self) -> None:
        lora = self.model_config.get("lora", {})
        synced = self.config.checkpoint_engine.backend == BACKEND
        if synced and (self.model_config.get("lora_rank", 0) or lora.get("rank", 0)) and not lora.get("merge"):
            message = "verl gives a standalone rollout only the base of a LoRA model; set model.lora.merge=true"
            raise Error(Reason.UNIMPLEMENTED, message)
        await super().init_standalone()
        if synced:
            endpoint = await self.servers[0].endpoint.remote()
            await self.workers[0].execute_checkpoint_engine.remote("stand_for", endpoint)

    async def launch_servers(self) -> None:
        await super().launch_servers()
        await self.servers[0].attach.remote(_TOKEN)

    def _get_server_name_prefix(self) -> str:
        return f"{ROLLOUT}_"


class Server(vLLMHttpServer):
    """The Ray actor that holds the engine."""

    engine: Any

    async def attach(self, token: str) -> None:
        blank = "dummy" in self.config.load_format
        replica = omnictl.attach(self.engine, listen=node_address(), token=token, wait_for_weights=blank)
        await asyncio.wrap_future(replica.started)
        self._endpoint = Endpoint(replica.address, token)
        self.engine = _ThroughReplica(self.engine, replica, omnictl.connect(replica.address, token=token))
        print(f"omnictl: replica {self.replica_rank} listens on {replica.address}")

    async def endpoint(self) -> Endpoint:
        return self._endpoint

    def _get_worker_extension_cls(self) -> str:
        return beside(super()._get_worker_extension_cls())


class _ThroughReplica:
    """The `AsyncLLM` as verl's server sees it. verl still decides when to pause and how deeply to sleep."""

    def __init__(self, llm: Any, replica: Any, fleet: omnictl.Fleet) -> None:
        self._llm, self._replica, self._fleet = llm, replica, fleet

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    async def sleep(self, level: int) -> None:
        await asyncio.to_thread(self._fleet.sleep, level, in_flight="abort")

    async def wake_up(self, tags: list[str]) -> None:
        await asyncio.to_thread(self._fleet.wake, tags)

    async def pause_generation(self, wait_for_inflight_requests: bool, clear_cache: bool) -> None:
        """The caches hold until the weights change, and an update retires them itself."""
        await asyncio.to_thread(self._fleet.pause, in_flight="drain" if wait_for_inflight_requests else "abort")

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._fleet.resume)

    async def list_loras(self) -> set[int]:
        """verl names its adapter in a request only if it finds the id here. The gate then goes by the name."""
        return {VLLM_LORA_INT_ID} if self._replica.gate.knows(VLLM_LORA_NAME) else set()


def _check(config: Any) -> None:
    backend = config.checkpoint_engine.backend
    if backend not in ("naive", BACKEND):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"rollout.name={ROLLOUT} cannot take weights from the checkpoint engine {backend!r}; set "
            f"checkpoint_engine.backend={BACKEND} and checkpoint_engine.custom_backend_module=omnictl_verl.standalone",
        )
    obstacles = {
        "rollout.quantization or QAT, which verl applies in its own loader": config.quantization
        or (config.qat or {}).get("enable"),
        "pipeline parallelism, which verl's vLLM server lacks": config.pipeline_model_parallel_size > 1,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise Error(Reason.UNIMPLEMENTED, f"rollout.name={ROLLOUT} does not work with {obstacle}")
