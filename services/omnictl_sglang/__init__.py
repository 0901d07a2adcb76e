"""omnictl for SGLang. The replica runs beside the tokenizer manager, and a worker in each scheduler."""

from __future__ import annotations

import importlib.util
import re
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnictl.shim import Replica, Settings

#: With these SGLang serves without its tokenizer manager, where the gate is.
OTHER_SERVERS = ("--grpc-mode", "--smg-grpc-mode", "--encoder-only")


def attach(engine: object, settings: Settings) -> Replica | None:
    if (omni := _omni()) and (replica := omni.attach(engine, settings)):
        return replica
    engines = sys.modules.get("sglang.srt.entrypoints.engine")
    if engines is None or not isinstance(engine, engines.Engine):
        return None
    from omnictl_sglang.offline import AttachedReplica

    return AttachedReplica(engine, settings)


def launch(argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]] | None:
    """Runs the same command line through `python -m omnictl_sglang`, which needs no plugin in the front end."""
    from omnictl.errors import Error, Reason

    if (omni := _omni()) and (command := omni.launch(argv, env)):
        return command
    program = Path(argv[0]).name
    if program == "sglang" and argv[1:2] == ["serve"]:
        python = Path(shutil.which(argv[0]) or sys.executable).with_name("python")
        argv = [str(python) if python.exists() else sys.executable, "-m", __name__, *argv[1:]]
    elif re.fullmatch(r"python[\d.]*", program) and "sglang.launch_server" in argv:
        at = argv.index("sglang.launch_server")
        argv = [*argv[:at], __name__, "launch_server", *argv[at + 1 :]]
    else:
        return None
    others = [flag for flag in OTHER_SERVERS if flag in argv]
    if env.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y"):
        others.append("SGLANG_RUST_SERVER")
    if others:
        raise Error(Reason.UNIMPLEMENTED, f"omnictl needs SGLang's Python HTTP server; start it without {others[0]}")
    if env.get("SGLANG_PLUGINS"):
        env = {**env, "SGLANG_PLUGINS": env["SGLANG_PLUGINS"] + ",omnictl"}
    return argv, env


def _omni() -> Any:
    name = f"{__name__}.omni"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None
