"""verl's vLLM server, with an omnictl replica in it."""

from __future__ import annotations

import asyncio
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, VLLM_LORA_NAME
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

import omnictl
from omnictl_verl import ROLLOUT
from omnictl_verl.replica import ReplicaMixin, ServerMixin
from omnictl_vllm.extension import beside


class Replica(ReplicaMixin, vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(Server)

    def _get_server_name_prefix(self) -> str:
        return f"{ROLLOUT}_"


class Server(ServerMixin, vLLMHttpServer):
    adapter = VLLM_LORA_NAME
    engine: Any

    async def attach(self, token: str) -> None:
        await self._attach(self.engine, token)
        self.engine = ThroughReplica(self.engine, self._replica, self._fleet)

    async def release_kv_cache(self) -> None:
        """Frees only the cache.

        verl's method discards the weights too, so a refused update would leave nothing to serve.
        """
        if self.node_rank == 0 and self.config.free_cache_engine and self.rollout_mode != RolloutMode.COLOCATED:
            await asyncio.to_thread(self._fleet.sleep, tags=["kv_cache"], in_flight="abort")

    def _get_worker_extension_cls(self) -> str:
        return beside(super()._get_worker_extension_cls())


class ThroughReplica:
    """The `AsyncLLM` as verl's server sees it. verl still decides when to pause and how deeply to sleep."""

    def __init__(self, llm: Any, replica: Any, fleet: omnictl.Fleet) -> None:
        self._llm = llm
        self._replica = replica
        self._fleet = fleet

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    async def sleep(self, level: int) -> None:
        await asyncio.to_thread(self._fleet.sleep, level, in_flight="abort")

    async def wake_up(self, tags: list[str]) -> None:
        await asyncio.to_thread(self._fleet.wake, tags)

    async def pause_generation(self, wait_for_inflight_requests: bool, clear_cache: bool) -> None:
        """Ignores `clear_cache`: the caches are valid until the weights change, and an update clears them itself."""
        await asyncio.to_thread(self._fleet.pause, in_flight="drain" if wait_for_inflight_requests else "abort")

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._fleet.resume)

    async def list_loras(self) -> set[int]:
        """verl names its adapter in a request only if it finds the id here. The gate then goes by the name."""
        return {VLLM_LORA_INT_ID} if self._replica.gate.knows(VLLM_LORA_NAME) else set()
