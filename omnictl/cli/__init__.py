"""The `omnictl` command.

Each module adds its commands in `add_commands`, and imports torch only when one of them runs and needs it.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from omnictl.cli import control, demo, doctor, gateway, servers, weights
from omnictl.cli.arguments import Parser
from omnictl.cli.output import print_failure
from omnictl.errors import Error

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    if not words:
        parser.print_help()
        return 0
    args = argparse.Namespace(json="--json" in words)
    try:
        if words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
            parser.error("flags go after the command, as in `omnictl status --to ADDRESS`")
        args = parser.parse_args(words)
        status = args.run(args) or 0
        sys.stdout.flush()
    except Error as error:
        print_failure(error, getattr(args, "json", False))
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python would flush again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    return status


def _parser() -> Parser:
    parser = Parser(prog="omnictl", description="Puts a trainer's weights and adapters into running engines.")
    parser.add_argument("--version", action="version", version=f"omnictl {importlib.metadata.version('omnictl-rl')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, servers, gateway, weights, control, doctor):
        module.add_commands(commands)
    return parser
