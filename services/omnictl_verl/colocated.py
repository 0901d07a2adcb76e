"""The rollout object in each of verl's workers. Each rank sends the weights to the engine's worker on its own GPU.

Of the ranks that share a replica's GPUs, the first also sends adapters, and puts the engine to sleep. A rank speaks
only to the server's actor and to the replica, so a trainer imports no engine.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout

import omnictl
from omnictl_verl import BACKEND, SGLANG_ROLLOUT
from omnictl_verl.checks import check_rollout
from omnictl_verl.sending import run_to_the_end, staging_bytes


class Rollout(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        check_rollout(self.config)
        ranks = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        colocated_with, self.rollout_rank = divmod(int(os.environ["RANK"]), ranks)
        self.replica_rank = colocated_with if replica_rank == -1 else replica_rank
        #: The ranks on this replica's GPUs. If there is no such group, the first rank sends to all of its workers.
        self._group = device_mesh["infer_tp"].get_group() if device_mesh is not None and ranks > 1 else None
        self.server_handle: Any = None
        self._fleet: omnictl.Fleet | None = None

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
            if wire_format == BACKEND:
                return  # A standalone replica's weights come straight from the trainer.
            leads = self._ensure_server_handle()
            if not leads and (self._group is None or (peft_config and base_sync_done)):
                return
            budget = staging_bytes(self.config.checkpoint_engine.update_weights_bucket_megabytes << 20)
            await self._send(pairs, budget, peft_config, base_sync_done)
        if leads and global_steps is not None:
            await self.server_handle.set_global_steps.remote(global_steps)

    async def resume(self, tags: list[str]) -> None:
        if self.config.free_cache_engine and self._ensure_server_handle():
            await self.server_handle.wake_up.remote(tags=tags)

    async def release(self) -> None:
        if self.config.free_cache_engine and self._ensure_server_handle():
            await self.server_handle.sleep.remote()

    async def _send(
        self, pairs: Iterable[tuple[str, torch.Tensor]], budget: int, peft_config: dict[str, Any] | None, has_base: bool
    ) -> None:
        fleet = await self._connection()
        if peft_config and has_base:
            fleet.add_lora(await self.server_handle.adapter_name.remote(), dict(pairs), config=peft_config)
        else:
            fleet.update_weights(pairs, max_staging_bytes=budget)

    def _ensure_server_handle(self) -> bool:
        """Looks up the server's actor, and returns whether this is the replica's first rank.

        The lookup cannot be made earlier, since the servers start after the workers.
        """
        if self.server_handle is None and (self.rollout_rank == 0 or self._group is not None):
            prefix = "sglang" if self.config.name == SGLANG_ROLLOUT else self.config.name
            self.server_handle = ray.get_actor(f"{prefix}_server_{self.replica_rank}_0")
        return self.rollout_rank == 0

    async def _connection(self) -> omnictl.Fleet:
        if self._fleet is None:
            endpoint = await self.server_handle.endpoint.remote()
            self._fleet = omnictl.connect(endpoint.address, token=endpoint.token, process_group=self._group)
            self._fleet._updater.colocated = True
        return self._fleet
