"""The commands that start an engine: `serve` and `launch`."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import sysconfig
from typing import NoReturn

from omnictl.cli.arguments import Commands, add_server, exit_when_terminated, settings
from omnictl.engines import installed
from omnictl.errors import Error, Reason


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
    exit_when_terminated()
    with installed()["embedded"].load().host(args.model, chosen, dtype=args.dtype, device=args.device) as server:
        print(f"serving {args.model} on {server.address}", flush=True)
        server.wait()


def launch(args: argparse.Namespace) -> None:
    """Run an engine's own command line, with omnictl inside it.

    This process becomes the engine's, so signals and the exit status are the engine's own.
    """
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise Error(Reason.INVALID_ARGUMENT, "give the engine's command, as in `omnictl launch -- vllm serve MODEL`")
    env = {**os.environ, **settings(args).to_env()}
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


def _become(argv: list[str], env: dict[str, str]) -> NoReturn:
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        raise Error(
            Reason.INVALID_ARGUMENT, f"cannot run {argv[0]}: {error.strerror}; is the engine installed in {sys.prefix}?"
        ) from None
