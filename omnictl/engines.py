"""Starts omnictl inside an engine. The engines' packages are found through entry points."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from typing import Any

from omnictl.errors import Error, Reason, listing
from omnictl.settings import Settings


def serve(module: Any, **settings: Any) -> Any:
    """Lets any `torch.nn.Module` take updates. Run it only inside the returned server's `step()`.

    `settings` are `listen`, `wait_for_weights`, `wait_for_gateway`, `peers`, `methods`, `roots`, `token`, `tls`,
    `insecure` and `health_listen`, as `omnictl.shim.Settings` describes them.
    """
    return installed()["embedded"].load().serve(module, _settings(settings))


def attach(engine: Any, **settings: Any) -> Any:
    """Serves omnictl for an engine that was built in this process. The result has an `address` and a `close()`.

    `settings` are as for `serve`.
    """
    chosen = _settings(settings)
    for entry in installed().values():
        if (replica := entry.load().attach(engine, chosen)) is not None:
            return replica
    raise Error(
        Reason.INVALID_ARGUMENT,
        f"no shim knows a {type(engine).__name__}; pass vLLM's LLM, AsyncLLM or AsyncOmni, SGLang's Engine or an "
        "sglang-omni pipeline, or give a torch module to omnictl.serve",
    )


def installed() -> dict[str, importlib.metadata.EntryPoint]:
    entries = {entry.name: entry for entry in importlib.metadata.entry_points(group="omnictl.engines")}
    if "embedded" not in entries:
        raise Error(Reason.WRONG_STATE, "omnictl is on the path but not installed; install it with pip")
    return entries


def _settings(given: dict[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := given.keys() - known:
        raise Error(Reason.INVALID_ARGUMENT, f"no setting {listing(unknown)}; there are {listing(known, 20)}")
    return Settings(**given)
