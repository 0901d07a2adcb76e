"""The control plane between a reinforcement-learning trainer and its inference engines."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

# Exit handlers run in reverse, so ours is registered now, to run after the program's own.
from omnictl import shutdown  # noqa: F401
from omnictl.errors import Error, Reason

if TYPE_CHECKING:
    from omnictl.client.fleet import Fleet, connect
    from omnictl.client.results import OnEngine, Report
    from omnictl.credentials import Tls
    from omnictl.engines import attach, serve
    from omnictl.shard import Shard

__all__ = ["Error", "Fleet", "OnEngine", "Reason", "Report", "Shard", "Tls", "attach", "connect", "serve"]

# Loaded on first use, so that the state machine can be imported without gRPC.
_HOMES = {
    "Fleet": "omnictl.client.fleet",
    "OnEngine": "omnictl.client.results",
    "Report": "omnictl.client.results",
    "Shard": "omnictl.shard",
    "Tls": "omnictl.credentials",
    "attach": "omnictl.engines",
    "connect": "omnictl.client.fleet",
    "serve": "omnictl.engines",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
