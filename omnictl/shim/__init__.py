"""All that an engine's shim needs: it supplies an `Engine` to a `Replica`, and `Model`s to each rank's `Worker`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnictl.replica.engine_write import EngineWrite
    from omnictl.replica.gate import Ticket
    from omnictl.replica.server import Replica
    from omnictl.settings import Settings
    from omnictl.shim.engine import Engine
    from omnictl.shim.model import LoraPair, Model
    from omnictl.sources.catalog import catalog_of
    from omnictl.worker.worker import Worker

__all__ = ["Engine", "EngineWrite", "LoraPair", "Model", "Replica", "Settings", "Ticket", "Worker", "catalog_of"]

# Loaded on first use, since a front end and a launcher need no torch.
_HOMES = {
    "Engine": "omnictl.shim.engine",
    "EngineWrite": "omnictl.replica.engine_write",
    "LoraPair": "omnictl.shim.model",
    "Model": "omnictl.shim.model",
    "Replica": "omnictl.replica.server",
    "Settings": "omnictl.settings",
    "Ticket": "omnictl.replica.gate",
    "Worker": "omnictl.worker.worker",
    "catalog_of": "omnictl.sources.catalog",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
