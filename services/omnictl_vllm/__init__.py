"""omnictl inside vLLM and vLLM-Omni. Importing this package imports neither.

Only `WorkerExtension` is public. `omnictl.attach` and `omnictl launch` reach the rest through an entry point.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from omnictl_vllm import command, omni
from omnictl_vllm.extension import WorkerExtension

if TYPE_CHECKING:
    from omnictl.shim import Replica, Settings

__all__ = ["WorkerExtension"]


def attach(engine: object, settings: Settings) -> Replica | None:
    if "vllm" not in sys.modules:
        return None
    if (replica := omni.attach(engine, settings)) is not None:
        return replica
    # The classes are compared by name, so that an unsupported vLLM gets as far as the check that says so.
    kinds = {kind.__name__ for kind in type(engine).__mro__ if kind.__module__.startswith("vllm.")}
    if not kinds & {"AsyncLLM", "LLM"}:
        return None
    from omnictl_vllm import compat

    compat.VLLM.admit(compat.FRONT_END)
    from omnictl_vllm.async_llm import AsyncEngine
    from omnictl_vllm.sync_llm import SyncEngine

    shim = AsyncEngine(engine) if "AsyncLLM" in kinds else SyncEngine(engine)
    return shim.serve(settings)


def launch(argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]] | None:
    if not command.is_serve(argv):
        return None
    if "VLLM_PLUGINS" in env:
        env = {**env, "VLLM_PLUGINS": f"{env['VLLM_PLUGINS']},omnictl"}
    omni_command = omni.launch(argv, env)
    argv, env = omni_command or (command.with_extension(argv), env)
    return command.with_front_end(argv, env), env
