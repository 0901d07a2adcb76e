"""The `gateway` command."""

from __future__ import annotations

import argparse

from omnictl import telemetry
from omnictl.cli.arguments import (
    TO_VARIABLE,
    Commands,
    add_command,
    add_listening,
    exit_when_terminated,
    listening,
    targets,
)
from omnictl.cli.output import say


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "gateway", gateway)
    parser.add_argument(
        "--to",
        action="append",
        metavar="ADDRESS",
        help="a replica, or dns://NAME:PORT for every address of a name; repeat it, or separate several by commas "
        f"(default: ${TO_VARIABLE})",
    )
    add_listening(parser)


def gateway(args: argparse.Namespace) -> None:
    """Serve a fleet at one address, and keep late joiners out until they are up to date.

    It holds no tensors and stores nothing, so it can be restarted at any time.
    """
    exit_when_terminated()
    from omnictl.gateway.server import Gateway

    with Gateway(targets(args), listening(args)) as server:
        telemetry.show_log()
        say(f"gateway on {server.address}")
        server.wait()
