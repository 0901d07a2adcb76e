"""What several commands share: their flags, and the settings or the connection that these give."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import omnictl
from omnictl.credentials import TOKEN_VARIABLE, Tls, read_tls, tls_from_env
from omnictl.deadline import DEFAULT_SECONDS
from omnictl.errors import Error, Reason
from omnictl.rpc.listening import check_free, check_guarded
from omnictl.settings import Settings

if TYPE_CHECKING:
    from omnictl.client.fleet import Fleet

    Commands = argparse._SubParsersAction["Parser"]
else:
    Commands = Any

#: A command's function. It returns the exit status, and None means 0.
Run = Callable[[argparse.Namespace], int | None]

TO_VARIABLE = "OMNICTL_TO"


class Parser(argparse.ArgumentParser):
    """An argument parser that raises our `Error`, with advice for the usual mistakes."""

    #: Lets flags stand among a variable number of arguments.
    intermixed = False

    def __init__(self, **options: Any) -> None:
        # A shortened flag would stop working as soon as another began alike, and --token would mean --token-file.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.intermixed:
            return super().parse_known_args(args, namespace)
        self.intermixed = False  # Before Python 3.12, the intermixed parser calls this method.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.intermixed = True

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and "--token" in message:
            message = f"other users can read a command line, so give a token in ${TOKEN_VARIABLE} or by --token-file"
        elif found := re.match(r"unrecognized arguments: (\S+:\d+|unix:\S+)", message):
            message = f"give an address after its flag, as in `--to {found[1]}`, or `--listen` for a server"
        raise Error(Reason.INVALID_ARGUMENT, f"{message}; see `{self.prog} --help`")


def add_command(commands: Commands, name: str, run: Run) -> Parser:
    """Adds a command whose help is `run`'s docstring."""
    text = run.__doc__ or ""
    parser = commands.add_parser(name, help=text.partition("\n")[0], description=text)
    parser.set_defaults(run=run)
    return parser


def add_server(commands: Commands, name: str, run: Run) -> Parser:
    """Adds a command that starts an engine, with the flags for its `Settings`."""
    parser = add_command(commands, name, run)
    add_listening(parser)
    add = parser.add_argument_group("engine").add_argument
    add("--wait-for-weights", action="store_true", help="stay not ready until the first update")
    add("--wait-for-gateway", action="store_true", help="stay not ready until a gateway has compared it with its fleet")
    add("--no-peers", action="store_true", help="neither catch up from other replicas, nor let them read the weights")
    add("--method", action="append", default=[], metavar="NAME", help="let `call` run NAME or MODULE:FUNCTION")
    add("--root", action="append", default=[], metavar="FOLDER", help="read checkpoints only under these folders")
    return parser


def add_listening(parser: Parser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--listen", default=Settings.listen, metavar="ADDRESS", help="HOST:PORT or unix:PATH (default: %(default)s)")
    add("--insecure", action="store_true", help="allow an address that other hosts can reach, with no token or TLS")
    add("--token-file", metavar="FILE", help=f"holds the token that callers must give (default: ${TOKEN_VARIABLE})")
    add("--health-listen", metavar="ADDRESS", help="also answer health here, without TLS, for probes")
    add_tls(parser)


def add_client(commands: Commands, name: str, run: Run) -> Parser:
    """Adds a command that calls a fleet, with the flags that `connect` reads."""
    parser = add_command(commands, name, run)
    add = parser.add_argument_group("connection").add_argument
    add(
        "--to",
        action="append",
        metavar="ADDRESS",
        help="a replica or a gateway, as HOST:PORT or unix:PATH; repeat it, or separate several by commas "
        f"(default: ${TO_VARIABLE}, or {Settings.listen})",
    )
    add("--timeout", type=seconds, default=DEFAULT_SECONDS, metavar="SECONDS", help="default: %(default)g")
    add("--token-file", metavar="FILE", help=f"holds the servers' token (default: ${TOKEN_VARIABLE})")
    add("--json", action="store_true", help="print JSON, for scripts")
    add_tls(parser)
    return parser


def add_tls(parser: Parser) -> None:
    add = parser.add_argument_group("mutual TLS").add_argument
    add("--tls-ca", metavar="FILE", help="the CA that signs every peer's certificate (default: $OMNICTL_TLS_CA)")
    add("--tls-cert", metavar="FILE", help="this process's certificate (default: $OMNICTL_TLS_CERT)")
    add("--tls-key", metavar="FILE", help="its private key (default: $OMNICTL_TLS_KEY)")
    add("--tls-name", metavar="NAME", help="the name in servers' certificates (default: $OMNICTL_TLS_NAME, or omnictl)")


def tls(args: argparse.Namespace) -> Tls | None:
    return tls_from_env(ca=args.tls_ca, cert=args.tls_cert, key=args.tls_key, name=args.tls_name)


def add_in_flight(parser: Parser, modes: tuple[str, ...] = ("drain", "abort", "keep")) -> None:
    parser.add_argument("--in-flight", choices=modes, default="drain", help="what running requests do (default: drain)")


def settings(args: argparse.Namespace) -> Settings:
    """The settings that the flags of `add_server` give."""
    if missing := [root for root in args.root if not os.path.isdir(os.path.expanduser(root))]:
        raise Error(Reason.INVALID_ARGUMENT, f"--root {missing[0]} is not a folder")
    return dataclasses.replace(
        listening(args),
        wait_for_weights=args.wait_for_weights,
        wait_for_gateway=args.wait_for_gateway,
        peers=not args.no_peers,
        methods=args.method,
        roots=args.root,
    )


def listening(args: argparse.Namespace) -> Settings:
    """The settings that the flags of `add_listening` give."""
    return Settings(
        listen=args.listen,
        token=_token(args),
        tls=tls(args),
        insecure=args.insecure,
        health_listen=args.health_listen,
    )


def check_can_serve(chosen: Settings) -> None:
    """Raises now what the server would raise once its model has loaded."""
    check_guarded(chosen.listen, bool(chosen.token or chosen.tls or chosen.insecure))
    if chosen.tls:
        read_tls(chosen.tls)
    check_free(chosen.listen)
    if chosen.health_listen:
        check_free(chosen.health_listen)
        if chosen.health_listen == chosen.listen and not chosen.listen.endswith(":0"):
            raise Error(Reason.INVALID_ARGUMENT, "--health-listen needs another port than --listen")


def targets(args: argparse.Namespace, default: str = "") -> list[str]:
    """The addresses in --to, or else in the environment, or else `default`."""
    lists = args.to or [os.environ.get(TO_VARIABLE, "").strip() or default]
    return [address.strip() for text in lists for address in text.split(",") if address.strip()]


def connect(args: argparse.Namespace) -> Fleet:
    return omnictl.connect(*targets(args, Settings.listen), token=_token(args), tls=tls(args), timeout=args.timeout)


def require_packages(needed_by: str, *names: str) -> None:
    """Raises if a package of the `transformers` extra is missing, without importing any.

    `needed_by` is the subject of the error message.
    """
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise Error(
            Reason.UNIMPLEMENTED,
            f"{needed_by} needs {' and '.join(missing)}: run `pip install '.[transformers]'` in omnictl's checkout",
        )


def exit_when_terminated() -> None:
    """Makes SIGTERM unwind the stack, so that servers drain and child processes are stopped."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def seconds(text: str) -> float:
    number = float(text)
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return number


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 512MiB or 2GB")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def value(text: str) -> Any:
    """Parses `text` as JSON. Text that is not JSON stands for itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def assignment(text: str) -> tuple[str, Any]:
    key, equals, rest = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value(rest)


def _token(args: argparse.Namespace) -> str | None:
    if args.token_file is None:
        return None
    try:
        token = Path(args.token_file).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise Error(Reason.INVALID_ARGUMENT, f"cannot read --token-file {args.token_file}: {error}") from None
    if not token:
        raise Error(Reason.INVALID_ARGUMENT, f"--token-file {args.token_file} is empty")
    return token
