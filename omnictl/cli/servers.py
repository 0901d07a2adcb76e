"""The commands that start an engine: `serve` and `launch`."""

from __future__ import annotations

import argparse
import itertools
import os
import shlex
import sys
import sysconfig
from typing import NoReturn

from omnictl import telemetry
from omnictl.cli.arguments import (
    Commands,
    add_server,
    check_can_serve,
    exit_when_terminated,
    require_packages,
    settings,
)
from omnictl.engines import installed
from omnictl.errors import Error, Reason
from omnictl.settings import Settings, to_env


def add_commands(commands: Commands) -> None:
    parser = add_server(commands, "serve", serve)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")

    parser = add_server(commands, "launch", launch)
    parser.usage = "%(prog)s [options] -- COMMAND ..."
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: vllm serve MODEL")


def serve(args: argparse.Namespace) -> None:
    """Host a transformers language model in the embedded engine.

    It generates by `omnictl call generate PROMPT`, and runs until it is interrupted or terminated.
    """
    chosen = settings(args)
    check_can_serve(chosen)
    require_packages("`omnictl serve`", "transformers")
    exit_when_terminated()
    with installed()["embedded"].load().host(args.model, chosen, dtype=args.dtype, device=args.device) as server:
        telemetry.show_log()
        print(f"serving {args.model} on {server.address}", flush=True)
        server.wait()


def launch(args: argparse.Namespace) -> None:
    """Run an engine's own command line, with omnictl inside it.

    This process becomes the engine's, so signals and the exit status are the engine's own.
    """
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise Error(Reason.INVALID_ARGUMENT, "give the engine's command, as in `omnictl launch -- vllm serve MODEL`")
    chosen = settings(args)
    _check_misplaced(command, chosen)
    if _has_front_end(command):
        check_can_serve(chosen)
        if (port := _value(command, "--port")) and chosen.listen.endswith(f":{port}"):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"--listen and the engine's --port are both {port}; omnictl needs a port of its own, such as 7700",
            )
    env = {**os.environ, **to_env(chosen)}
    # The engine must come from the environment that holds omnictl, even if nobody activated it.
    if (scripts := sysconfig.get_path("scripts")) not in os.get_exec_path():
        env["PATH"] = os.pathsep.join([scripts, *os.get_exec_path()])
    for entry in installed().values():
        if launched := entry.load().launch(list(command), dict(env)):
            _become(*launched)
    raise Error(
        Reason.INVALID_ARGUMENT,
        f"`{shlex.join(command)}` starts no engine that omnictl knows; give a command such as `vllm serve MODEL` or "
        "`sglang serve --model-path MODEL`, or call omnictl.attach(engine) in a program of your own",
    )


def _check_misplaced(command: list[str], chosen: Settings) -> None:
    """Refuses an omnictl flag after the `--`. If omnictl was given it too, it may be the engine's own flag."""
    for field in ("listen", "health_listen", "wait_for_weights", "wait_for_gateway"):
        flag = f"--{field.replace('_', '-')}"
        if _value(command, flag) is not None and getattr(chosen, field) == getattr(Settings, field):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"{flag} is omnictl's flag, so put it before the `--`: `omnictl launch {flag} ... -- {command[0]} ...`",
            )


def _has_front_end(command: list[str]) -> bool:
    """An engine's other nodes only run workers, and open no port at --listen."""
    return _value(command, "--headless") is None and _value(command, "--node-rank") in (None, "0")


def _value(command: list[str], flag: str) -> str | None:
    """What follows the last use of `flag` in `command`, or None if the flag is not there."""
    found = None
    for word, following in itertools.pairwise([*command, ""]):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") == flag:
            found = value if equals else following
    return found


def _become(argv: list[str], env: dict[str, str]) -> NoReturn:
    """Replaces this process with the engine's."""
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"cannot run {argv[0]}: {error.strerror}; is the engine installed beside omnictl, in {sys.prefix}?",
        ) from None
