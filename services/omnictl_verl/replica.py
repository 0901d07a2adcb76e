"""Mixins for verl's classes of any engine: the driver's handle on a replica, and the actor that holds the engine."""

from __future__ import annotations

import asyncio
import os
import secrets
from typing import Any

from verl.workers.rollout.replica import RolloutReplica

import omnictl
from omnictl.credentials import TOKEN_VARIABLE
from omnictl.ray import node_address
from omnictl_verl import BACKEND
from omnictl_verl.checks import check_rollout, check_standalone, starts_blank
from omnictl_verl.sending import Endpoint

#: All the replicas that this process starts share a token, so that one connection reaches them all.
_TOKEN = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(16)


class ReplicaMixin(RolloutReplica):
    """The driver's handle on one engine. Its first server has an `attach(token)`."""

    #: Whether the trainer sends adapters to a standalone rollout.
    standalone_adapters = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_rollout(self.config)

    async def init_standalone(self) -> None:
        check_standalone(self.config, self.model_config, self.standalone_adapters)
        await super().init_standalone()
        if self.config.checkpoint_engine.backend == BACKEND:
            endpoint = await self.servers[0].endpoint.remote()
            await self.workers[0].execute_checkpoint_engine.remote("stand_for", endpoint, self.servers[0])

    async def launch_servers(self) -> None:
        await super().launch_servers()
        await self.servers[0].attach.remote(_TOKEN)


class ServerMixin:
    """The Ray actor that holds the engine."""

    #: The name by which verl's requests ask for the policy's adapter.
    adapter: str
    config: Any
    replica_rank: int

    async def _attach(self, engine: Any, token: str) -> None:
        blank = starts_blank(self.config)
        self._replica = omnictl.attach(engine, listen=node_address(), token=token, wait_for_weights=blank)
        await asyncio.wrap_future(self._replica.started)
        self._endpoint = Endpoint(self._replica.address, token)
        self._fleet = omnictl.connect(self._replica.address, token=token)
        print(f"omnictl: replica {self.replica_rank} listens on {self._replica.address}")

    async def endpoint(self) -> Endpoint:
        return self._endpoint

    async def adapter_name(self) -> str:
        return self.adapter
