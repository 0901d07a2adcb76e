"""Turns SGLang's or sglang-omni's command line into one that runs the same server through this package."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from omnictl.shim import Settings
from omnictl.shim.errors import Error, Reason

SGLANG, OMNI = "omnictl_sglang", "omnictl_sglang.omni"
#: What stands for each of the engines' modules after `python -m`.
MODULES = {"sglang.launch_server": [SGLANG, "launch_server"], "sglang_omni.cli": [OMNI]}
IMPORT_SECONDS = 60


def launch(argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]] | None:
    program, words = Path(argv[0]).name, argv[1:]
    modules = [index for index, word in enumerate(words) if word in MODULES]
    if re.fullmatch(r"python[\d.]*", program) and modules:
        python, index = shutil.which(argv[0], path=env.get("PATH")), modules[0]
        words[index : index + 1] = MODULES[words[index]]
    elif program in ("sglang", "sgl-omni") and words[:1] == ["serve"]:
        python, rest = _python_of(argv[0], env), _without_omni_flag(words)
        words = ["-m", SGLANG if program == "sglang" and rest == words else OMNI, *rest]
    else:
        return None
    if python is not None:
        _check_installed(python, env)
    if env.get("SGLANG_PLUGINS"):
        env = {**env, "SGLANG_PLUGINS": env["SGLANG_PLUGINS"] + ",omnictl"}
    return [python or argv[0], *words], env


def run(serve: Callable[[Settings], None]) -> None:
    """The body of the modules that `launch` names."""
    try:
        settings = Settings.from_env()
        if settings is None:
            raise Error(Reason.INVALID_ARGUMENT, "start the engine with `omnictl launch -- COMMAND`")
        if settings.wait_for_weights:  # Both engines end themselves when their warm-up request is refused.
            sys.argv.append("--skip-server-warmup")
        serve(settings)
    except Error as error:
        sys.exit(f"omnictl: {error}")


def _without_omni_flag(words: list[str]) -> list[str]:
    for index in range(len(words)):
        for flag in (["--model-type", "omni"], ["--model-type=omni"]):
            if words[index : index + len(flag)] == flag:
                return words[:index] + words[index + len(flag) :]
    return words


def _python_of(script: str, env: Mapping[str, str]) -> str:
    """The interpreter of the environment that holds `script`."""
    python = Path(shutil.which(script, path=env.get("PATH")) or sys.executable).with_name("python")
    return str(python) if python.exists() else sys.executable


def _check_installed(python: str, env: Mapping[str, str]) -> None:
    """Raises if the engine's interpreter cannot import omnictl."""
    if Path(python).parent == Path(sys.executable).parent:
        return
    try:
        failed = subprocess.run(
            [python, "-c", f"import {SGLANG}"], env=env, capture_output=True, timeout=IMPORT_SECONDS
        ).returncode
    except subprocess.TimeoutExpired:  # A slow disk is no reason to refuse.
        return
    if failed:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"the engine would run in {python}, which cannot import omnictl; install omnictl in that environment",
        )
