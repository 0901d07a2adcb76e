"""The embedded engine: any `torch.nn.Module`, served from the process that runs it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omnictl.shim.errors import Error, Reason

if TYPE_CHECKING:
    import torch

    from omnictl.shim import Settings
    from omnictl_torch.hosted import HostedModel
    from omnictl_torch.server import Server


def serve(module: torch.nn.Module, settings: Settings) -> Server:
    """Lets `module` take updates. Run it only inside `Server.step`."""
    from omnictl_torch.server import Server

    return Server(module, settings)


def host(model: str, settings: Settings, dtype: Any = None, device: Any = None) -> HostedModel:
    """Loads a transformers language model and serves it, with `generate` offered by collective RPC."""
    model, path = os.fspath(model), Path(model).expanduser()
    if path.is_file() or (model.startswith(("/", ".", "~")) and not path.is_dir()):
        raise Error(Reason.BAD_CHECKPOINT, f"{model} is not a folder; give a model's folder or its hub id")
    if path.is_dir() and not (path / "config.json").exists():
        adapter = (path / "adapter_config.json").exists()
        advice = (
            "serve the adapter's base, then use `omnictl lora add`" if adapter else "give a transformers model's folder"
        )
        raise Error(Reason.BAD_CHECKPOINT, f"{model} has no config.json; {advice}")
    from omnictl_torch.hosted import HostedModel

    return HostedModel(model, settings, dtype, device)


def attach(engine: object, settings: Settings) -> None:
    """Attaches to nothing. A module has no request loop, so it goes to `serve`."""


def launch(argv: list[str], env: dict[str, str]) -> None:
    """Launches nothing. This engine has no command line to wrap, and `omnictl serve` starts it."""
