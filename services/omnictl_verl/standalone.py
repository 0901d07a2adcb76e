"""The checkpoint engine for rollouts on GPUs of their own. Importing this registers it.

The trainer's ranks send their shards straight into the engines' workers, or else the first sends what verl gathers.
verl's relay workers only say where their replica is.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

import omnictl
from omnictl.errors import Error, Reason
from omnictl_verl import BACKEND, ROLLOUT, SGLANG_ROLLOUT
from omnictl_verl.sending import Endpoint, run_to_the_end, staging_bytes
from omnictl_verl.shards import engine_behind, own_shards

#: Each replica, with the actor that holds it.
Servers = dict[Endpoint, Any]


@CheckpointEngineRegistry.register(BACKEND)
class DirectCheckpointEngine(CheckpointEngine):
    """The checkpoint engine in each trainer rank, which sends, and in each relay worker, which names its replica."""

    wire_format = BACKEND

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._budget = staging_bytes(bucket_size)
        self._leads = is_master
        self._own: Servers = {}
        self._servers: Servers = {}
        self._fleet: omnictl.Fleet | None = None

    def stand_for(self, endpoint: Endpoint, server: Any) -> None:
        """Tells a relay worker which replica it stands for."""
        self._own = {endpoint: server}

    def prepare(self) -> dict[str, Servers]:
        return {"servers": self._own}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        servers = {endpoint: server for entry in metadata for endpoint, server in entry["servers"].items()}
        if not servers:
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"the backend {BACKEND} found no standalone replica; set rollout.name={ROLLOUT} or {SGLANG_ROLLOUT}, "
                "and leave rollout.checkpoint_engine.backend=naive if the rollout shares the trainer's GPUs",
            )
        return {"servers": [servers] * actor_wg_world_size}, {"servers": [{}] * rollout_world_size}

    def init_process_group(self, servers: Servers) -> None:
        """verl calls this before every update. The connection lasts until the replicas change."""
        if servers.keys() != self._servers.keys():
            if self._fleet is not None:
                self._fleet.close()
            self._servers = servers
            self._fleet = None

    def finalize(self) -> None:
        pass

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        endpoint = next(iter(self._servers))
        shards = own_shards(engine_behind(weights)) if endpoint.takes_shards else None
        if shards is not None:  # verl's generator has not begun, so it gathers nothing
            self._connection(dist.group.WORLD).update_weights(shards, max_staging_bytes=self._budget)
        else:
            with torch.no_grad(), run_to_the_end(weights) as pairs:
                if self._leads:
                    endpoint.send(self._connection(None), pairs, self._budget)
        if self._leads and global_steps is not None:  # Only now, or a refused update would relabel the old weights.
            await asyncio.gather(*(server.set_global_steps.remote(global_steps) for server in self._servers.values()))

    def receive_weights(self, global_steps: int | None = None) -> Iterable[tuple[str, torch.Tensor]]:
        return ()

    def _connection(self, group: Any) -> omnictl.Fleet:
        if self._fleet is None:
            addresses = [endpoint.address for endpoint in self._servers]
            token = next(iter(self._servers)).token
            self._fleet = omnictl.connect(*addresses, token=token, process_group=group)
        return self._fleet
