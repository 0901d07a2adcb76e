"""`omnictl demo`."""

from __future__ import annotations

import argparse
import importlib.util

from omnictl.cli.arguments import Commands, add_command, exit_when_terminated
from omnictl.errors import Error, Reason


def add_commands(commands: Commands) -> None:
    add_command(commands, "demo", demo)


def demo(args: argparse.Namespace) -> None:
    """Train a small model for a few steps, and push it into two running replicas.

    It downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB) once. Offline, it generates a tiny model instead.
    """
    if missing := [name for name in ("transformers", "peft") if importlib.util.find_spec(name) is None]:
        raise Error(
            Reason.UNIMPLEMENTED,
            f"the demo needs {' and '.join(missing)}: run `pip install '.[transformers]'` in omnictl's checkout",
        )
    exit_when_terminated()
    from omnictl.cli.demo.story import run

    run()
