"""omnictl for sglang-omni. The replica runs beside the coordinator, and a worker in each stage that holds a model."""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omnictl.shim import Replica, Settings


def attach(engine: object, settings: Settings) -> Replica | None:
    runners = sys.modules.get("sglang_omni.pipeline.mp_runner")
    if runners is None or not isinstance(engine, runners.MultiProcessPipelineRunner):
        return None
    from omnictl_sglang.omni.attached import AttachedReplica

    return AttachedReplica(engine, settings)


def launch(argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]] | None:
    """Runs the same command line through `python -m omnictl_sglang.omni`, because sglang-omni loads no plugins."""
    program, words = Path(argv[0]).name, argv[1:]
    if re.fullmatch(r"python[\d.]*", program) and "sglang_omni.cli" in words:
        return [__name__ if word == "sglang_omni.cli" else word for word in argv], env
    if words[:1] != ["serve"]:
        return None
    if program == "sglang":
        flag = [at for at in range(len(words)) if words[at : at + 2] == ["--model-type", "omni"]]
        if flag:
            del words[flag[0] : flag[0] + 2]
        elif "--model-type=omni" in words:
            words.remove("--model-type=omni")
        else:
            return None
    elif program != "sgl-omni":
        return None
    python = Path(shutil.which(argv[0]) or sys.executable).with_name("python")
    return [str(python) if python.exists() else sys.executable, "-m", __name__, *words], env
