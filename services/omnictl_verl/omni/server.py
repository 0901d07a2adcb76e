"""A mixin for verl-omni's server, which sends every call that changes the engine's state to the replica."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutMode
from vllm_omni.lora.request import LoRARequest

from omnictl.errors import Error, Reason
from omnictl_verl.omni.sending import Pipeline
from omnictl_verl.replica import ServerMixin
from omnictl_vllm.admission import BY_NAME


def is_autoregressive(config: Any) -> bool:
    return (config.engine_kwargs.get("vllm_omni") or {}).get("output_mode") == "ar"


class OmniServerMixin(ServerMixin):
    adapter = "policy"
    engine: Any
    lora_as_adapter: bool
    model_config: Any
    rollout_mode: RolloutMode
    workers: list[Any]

    async def attach(self, token: str) -> None:
        await self._attach(self.engine, token)
        trained = self.model_config.model_stage if is_autoregressive(self.config) else "transformer"
        (replica,) = (await asyncio.to_thread(self._fleet.status)).replicas
        self._component = trained if any(trained in worker.components for worker in replica.message.workers) else ""

    async def endpoint(self) -> Pipeline:
        return await self.endpoint_for(None)

    async def endpoint_for(self, peft_config: dict[str, Any] | None) -> Pipeline:
        """Returns where to send an adapter with this config, or with None where to send the weights."""
        if peft_config and not self.lora_as_adapter:
            raise Error(
                Reason.INVALID_ARGUMENT,
                "the trainer sends an adapter, but verl-omni's requests would not use it; "
                "set actor_rollout_ref.model.lora_rank, and leave model.lora.merge off",
            )
        return Pipeline(self._endpoint.address, self._endpoint.token, self._component, self.adapter, peft_config)

    async def collective_rpc(
        self, method: Any, timeout: float | None = None, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> None:
        if method == "set_pending_lora_peft_config":
            # This call is how verl-omni announces a standalone update. The trainer learns of it from the endpoint.
            endpoint = await self.endpoint_for(kwargs["peft_config"])
            actor = ray.get_runtime_context().current_actor
            await self.workers[0].execute_checkpoint_engine.remote("stand_for", endpoint, actor)
        else:
            await self.engine.collective_rpc(method=method, timeout=timeout, args=args, kwargs=kwargs)

    async def sleep(self) -> None:
        # Level 2 would discard what no trainer sends, such as the text encoder, the VAE or the talker.
        if self.config.free_cache_engine and self.rollout_mode != RolloutMode.STANDALONE:
            await asyncio.to_thread(self._fleet.sleep, 1)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        if tags is not None and is_autoregressive(self.config):
            await asyncio.to_thread(self._fleet.wake, tags)
        elif tags is None or "weights" in tags:
            await asyncio.to_thread(self._fleet.wake)

    async def release_kv_cache(self) -> None:
        """Does nothing. verl's method would discard all weights, and a diffusion stage has no KV cache."""

    async def resume_kv_cache(self) -> None:
        pass

    async def abort_all_requests(self, reset_prefix_cache: bool = True, reject_request: bool = False) -> dict[str, Any]:
        """Lets running requests finish, as verl-omni does, since half an image cannot be resumed. New requests wait."""
        await asyncio.to_thread(self._fleet.pause, in_flight="drain")
        return {"aborted_count": 0, "request_ids": []}

    async def resume_engine_generation(self) -> None:
        await asyncio.to_thread(self._fleet.resume)

    async def resume_generation(self) -> None:
        await self.resume_engine_generation()

    async def _resolve_lora_request(self) -> LoRARequest | None:
        """Asks for the adapter by name, so that a request that waits at the gate gets the one that is live when it
        passes.
        """
        return LoRARequest(self.adapter, 1, BY_NAME) if self._replica.gate.knows(self.adapter) else None
