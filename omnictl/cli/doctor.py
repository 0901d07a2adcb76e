"""The command that says how an update would travel, and what would break it."""

from __future__ import annotations

import argparse
import dataclasses
from typing import TYPE_CHECKING

from omnictl.cli import arguments, output
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason

if TYPE_CHECKING:
    import torch

_HEADS = ("REPLICA", "STAGE", "RANK", "HOST", "DEVICE", "TRANSPORT", "SPEED", "BUDGET", "WHY")


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_client(commands, "doctor", doctor)
    parser.add_argument("--transport", default="auto", metavar="NAME", help="try this one (default: auto)")
    parser.add_argument("--device", help="where the trainer's tensors are (default: cuda:0 if there is one, or cpu)")


def doctor(args: argparse.Namespace) -> int:
    """Say which transport each worker would get, why, how fast it is, and what would break.

    Run it where the trainer runs. It tries each transport, and changes nothing in the engines.
    """
    with arguments.connect(args) as fleet:
        fleet.status()  # A wrong address should not have to wait for torch to be imported.
        from omnictl.client.doctor import diagnose

        device = _device(args.device)
        connections, deadline = fleet._connections, Deadline(args.timeout)
        connections.refresh(deadline)
        replicas = [status for statuses in connections.replicas.values() for status in statuses]
        found = diagnose(replicas, args.transport, device, connections.token, connections.tls, deadline)
        found.problems[:0] = [error.message for error in connections.absent.values()]
    if not found.workers and not found.problems:
        found.problems.append("the fleet has no workers")
    if args.json:
        output.print_json(dataclasses.asdict(found))
        return 1 if found.problems else 0
    rows = [
        (
            route.replica,
            route.stage,
            route.rank,
            route.host,
            route.device,
            route.transport,
            f"{output.size(int(route.bytes_per_second))}/s" if route.bytes_per_second else "",
            output.size(route.staging_bytes),
            route.why,
        )
        for route in found.workers
    ]
    if rows:
        output.say(output.table(_HEADS, rows), end="\n\n")
    for warning in found.warnings:
        output.say(f"warning: {warning}", style="yellow")
    for problem in found.problems:
        output.say(f"problem: {problem}", style="red")
    if not found.problems:
        output.say(f"An update from {device} would reach {output.counted(len(rows), 'worker')}.")
    return 1 if found.problems else 0


def _device(name: str | None) -> torch.device:
    import torch

    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(Reason.INVALID_ARGUMENT, f"--device {name} cannot be used here: {cause}") from None
