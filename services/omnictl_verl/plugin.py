"""The `verl.plugins` entry point. Every verl process imports it, so it only registers names, and loads no engine."""

from __future__ import annotations

import functools
import pkgutil

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from omnictl_verl import OMNI_ROLLOUT, ROLLOUT, SGLANG_ROLLOUT


def _register(name: str, rollout: str, replica: str) -> None:
    _ROLLOUT_REGISTRY[name, "async"] = rollout
    RolloutReplicaRegistry.register(name, functools.partial(pkgutil.resolve_name, replica))


_register(ROLLOUT, "omnictl_verl.colocated.Rollout", "omnictl_verl.vllm:Replica")
_register(SGLANG_ROLLOUT, "omnictl_verl.colocated.Rollout", "omnictl_verl.sglang:Replica")
_register(OMNI_ROLLOUT, "omnictl_verl.omni.colocated.Rollout", "omnictl_verl.omni.replica:Replica")
