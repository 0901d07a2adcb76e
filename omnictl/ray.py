"""Fleets by name, for replicas that live in Ray actors.

A replica registers by owning an idle actor whose name holds the fleet's name and the replica's address. Ray keeps
names apart by namespace, which is a job's own unless it chooses one, and ends an actor when its owner dies. So there
is no registry to place, restart or clean up.
"""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

from omnictl.errors import Error, Reason, as_error
from omnictl.rpc.address import join

_SCHEME = "ray://"


def fleet_name(address: object) -> str | None:
    """The NAME of ray://NAME. None for any other kind of address."""
    if not (isinstance(address, str) and address.startswith(_SCHEME)):
        return None
    name = address.removeprefix(_SCHEME)
    if not re.fullmatch(r"[\w.-]+", name):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"{address!r} does not name a fleet; write ray://NAME with letters, digits, '_', '.' and '-', "
            "and give the cluster's own address to ray.init()",
        )
    _ray()
    return name


def node_address() -> str:
    """A free port at the address by which the cluster knows this node."""
    return join(_ray().util.get_node_ip_address(), 0)


def addresses(fleet: str) -> list[str]:
    try:
        names = _ray().util.list_named_actors()
    except Exception as exception:
        raise as_error(exception, Reason.UNREACHABLE) from exception
    return sorted(name.removeprefix(_prefix(fleet)) for name in names if name.startswith(_prefix(fleet)))


class Registration:
    """Keeps a replica's address in a fleet, until it is closed or its process ends."""

    def __init__(self, fleet: str, address: str) -> None:
        ray = _ray()
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # On another node, the actor could die while the replica lives.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"name": _prefix(fleet) + address, "scheduling_strategy": here}
        self._actor = ray.remote(num_cpus=0, max_restarts=-1)(_OmnictlName).options(**options).remote()

    def close(self) -> None:
        with contextlib.suppress(Error):  # Ray has shut down, and has ended the actor
            _ray().kill(self._actor)


class _OmnictlName:
    pass


def _prefix(fleet: str) -> str:
    return f"omnictl/{fleet}/"


def _ray() -> Any:
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():  # any other call would start a cluster of its own
        raise Error(
            Reason.WRONG_STATE,
            "ray:// needs a process that is connected to Ray; use it in an actor or a task, or after ray.init()",
        )
    return ray
