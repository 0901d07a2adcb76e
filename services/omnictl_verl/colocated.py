"""The rollout object in each of verl's workers. Of the ranks that share a replica's GPUs, the first sends."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from verl.workers.rollout.vllm_rollout import ServerAdapter
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_NAME

import omnictl
from omnictl_verl import BACKEND
from omnictl_verl.sending import run_to_the_end, staging_bytes


class Rollout(ServerAdapter):
    _fleet: omnictl.Fleet | None = None

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        global_steps: int | None = None,
        wire_format: str = "named_tensors",
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = False,
    ) -> None:
        # This blocks the worker's loop, as verl's own sender does: the generator needs this thread's device.
        with torch.no_grad(), run_to_the_end(weights) as pairs:
            if not self._ensure_server_handle():
                return
            if wire_format == BACKEND:
                pass  # The trainer is sending them itself.
            elif peft_config and base_sync_done:
                (await self._connection()).add_lora(VLLM_LORA_NAME, dict(pairs), config=peft_config)
            else:
                budget = staging_bytes(self.config.checkpoint_engine.update_weights_bucket_megabytes << 20)
                (await self._connection()).update_weights(pairs, max_staging_bytes=budget)
        if global_steps is not None:
            await self.server_handle.set_global_steps.remote(global_steps)

    async def _connection(self) -> omnictl.Fleet:
        if self._fleet is None:
            endpoint = await self.server_handle.endpoint.remote()
            self._fleet = omnictl.connect(endpoint.address, token=endpoint.token)
        return self._fleet
