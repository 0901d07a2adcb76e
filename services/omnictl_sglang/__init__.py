"""omnictl for SGLang. The replica runs beside the tokenizer manager, and a worker in each scheduler.

Only omnictl calls this package, through its entry points. Every scheduler imports it, so it loads nothing until used.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omnictl.shim import Replica, Settings

__all__ = ["attach", "launch"]


def attach(engine: object, settings: Settings) -> Replica | None:
    if _is_a(engine, "sglang.srt.entrypoints.engine", "Engine"):
        from omnictl_sglang import compat

        compat.SGLANG.admit(compat.IN_FRONT_END)
        from omnictl_sglang.attached import EngineReplica

        return EngineReplica(engine, settings)
    if _is_a(engine, "sglang_omni.pipeline.mp_runner", "MultiProcessPipelineRunner"):
        from omnictl_sglang.omni.compat import IN_FRONT_END, SUPPORTED

        SUPPORTED.admit(IN_FRONT_END)
        from omnictl_sglang.omni.attached import PipelineReplica

        return PipelineReplica(engine, settings)
    return None


def launch(argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]] | None:
    from omnictl_sglang import command

    return command.launch(argv, env)


def _is_a(engine: object, module: str, name: str) -> bool:
    """Like `isinstance`, for a class of a module that must not be imported just to ask."""
    return isinstance(engine, getattr(sys.modules.get(module), name, ()))
