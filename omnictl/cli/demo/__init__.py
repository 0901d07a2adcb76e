"""`omnictl demo`."""

from __future__ import annotations

import argparse

from omnictl.cli.arguments import Commands, add_command, exit_when_terminated, require_packages


def add_commands(commands: Commands) -> None:
    add_command(commands, "demo", demo)


def demo(args: argparse.Namespace) -> None:
    """Train a small model for a few steps, and push it into two running replicas.

    It downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB) once. Offline, it generates a tiny model instead.
    """
    require_packages("the demo", "transformers", "peft")
    exit_when_terminated()
    from omnictl.cli.demo.story import run

    run()
