"""The checkpoint engine for rollouts on GPUs of their own. Importing this registers it.

The trainer's first rank sends straight into vLLM's workers. verl's relay workers only say where their replica is.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

import omnictl
from omnictl.errors import Error, Reason
from omnictl_verl import BACKEND, ROLLOUT
from omnictl_verl.sending import Endpoint, run_to_the_end, staging_bytes


@CheckpointEngineRegistry.register(BACKEND)
class Direct(CheckpointEngine):
    wire_format = BACKEND

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._budget, self._sends = staging_bytes(bucket_size), is_master
        self._own: Endpoint | None = None
        self._endpoints: list[Endpoint] = []
        self._fleet: omnictl.Fleet | None = None

    def stand_for(self, endpoint: Endpoint) -> None:
        self._own = endpoint

    def prepare(self) -> dict[str, Endpoint | None]:
        return {"endpoint": self._own}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        endpoints = [it["endpoint"] for it in metadata if it["endpoint"]]
        if not endpoints:
            raise Error(Reason.INVALID_ARGUMENT, f"the backend {BACKEND} needs standalone replicas of {ROLLOUT}")
        return {"endpoints": [endpoints] * actor_wg_world_size}, {"endpoints": [[]] * rollout_world_size}

    def init_process_group(self, endpoints: list[Endpoint]) -> None:
        """verl calls this before every update. The connection lasts until the replicas change."""
        if self._sends and endpoints != self._endpoints:
            if self._fleet is not None:
                self._fleet.close()
            self._fleet = omnictl.connect(*(it.address for it in endpoints), token=endpoints[0].token)
            self._endpoints = endpoints

    def finalize(self) -> None:
        pass

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        with torch.no_grad(), run_to_the_end(weights) as pairs:
            if self._fleet is not None:
                self._fleet.update_weights(pairs, max_staging_bytes=self._budget)

    def receive_weights(self, global_steps: int | None = None) -> Iterable[tuple[str, torch.Tensor]]:
        return ()
