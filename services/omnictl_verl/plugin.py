"""The `verl.plugins` entry. Every verl process imports it, so it registers names and loads nothing behind them."""

from __future__ import annotations

import pkgutil

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from omnictl_verl import ROLLOUT

_ROLLOUT_REGISTRY[ROLLOUT, "async"] = "omnictl_verl.colocated.Rollout"
RolloutReplicaRegistry.register(ROLLOUT, lambda: pkgutil.resolve_name("omnictl_verl.replica:Replica"))
