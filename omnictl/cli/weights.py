"""The commands on weights and adapters: `push`, `verify`, `rollback` and `lora`."""

from __future__ import annotations

import argparse
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import omnictl
from omnictl.cli.arguments import Commands, Parser, add_client, add_in_flight, assignment, byte_count, connect
from omnictl.cli.output import counted, fields, print_json, progress, say, summary, table
from omnictl.errors import Error, Reason, listing, located, printable
from omnictl.sources.files import Disk

if TYPE_CHECKING:
    from omnictl.client.results import Report, Status


def add_commands(commands: Commands) -> None:
    parser = add_client(commands, "push", push)
    _add_source(parser, "a checkpoint: a file, a model's folder or a diffusers pipeline")
    add = parser.add_argument
    _add_selection(parser)
    add("--partial", action="store_true", help="let tensors be missing; they keep their values")
    add("--keep-previous", action="store_true", help="keep the old weights, for `rollback` and to undo a failed write")
    add("--max-staging-bytes", type=byte_count, metavar="SIZE", help="stream a larger update; such as 512MiB or 2GB")
    add("--engine-option", type=assignment, action="append", metavar="KEY=VALUE", help="an engine's reload setting")

    parser = add_client(commands, "verify", verify)
    parser.add_argument("path", metavar="PATH", help="a checkpoint on this machine, or with --lora an adapter")
    parser.add_argument("--lora", metavar="NAME", help="compare PATH with the adapter of this name")
    _add_component(parser)
    _add_selection(parser)

    parser = add_client(commands, "rollback", rollback)
    parser.add_argument("--lora", metavar="NAME", help="return to what `lora add --keep-previous` kept of this adapter")
    _add_draining(parser)

    text = "Add, remove and list adapters."
    lora = commands.add_parser("lora", help=text, description=text).add_subparsers(metavar="ACTION", required=True)
    parser = add_client(lora, "add", add_lora)
    parser.add_argument("name", metavar="NAME", help="what requests call it")
    _add_source(parser, "a PEFT or diffusers folder or file")
    _add_ignore(parser)
    parser.add_argument("--adapter", help="picks one of several adapters saved under PATH")
    parser.add_argument("--config", metavar="FILE", help="an adapter_config.json on this machine, if PATH has none")
    parser.add_argument("--keep-previous", action="store_true", help="keep the one that it replaces, for `rollback`")
    add_client(lora, "remove", remove_lora).add_argument("name", metavar="NAME")
    add_client(lora, "list", list_loras)


def push(args: argparse.Namespace) -> None:
    """Put a checkpoint's weights into running engines.

    All of them switch together. A checkpoint that one of them refuses changes none.
    """
    with connect(args) as fleet, progress("Pushing") as advance:
        fleet.status()  # A wrong address should not have to wait for torch to be imported.
        report = fleet.update_weights(
            _source(args),
            version=args.version,
            update_id=args.update_id,
            rewind=args.rewind,
            partial=args.partial,
            merge=args.merge,
            ignore=args.ignore,
            component=args.component,
            in_flight=args.in_flight,
            grace=args.grace,
            transport=args.transport,
            keep_previous=args.keep_previous,
            min_replicas=args.min_replicas,
            max_staging_bytes=args.max_staging_bytes,
            engine_options=dict(args.engine_option or ()),
            progress=advance,
        )
    _print_report(report, args)


def verify(args: argparse.Namespace) -> int:
    """Compare the engines' live memory with a checkpoint.

    The exit status is 1 if they differ.
    """
    with connect(args) as fleet, progress("Verifying"):
        fleet.status()
        result = fleet.verify(
            _local(args.path), lora=args.lora, component=args.component, merge=args.merge, ignore=args.ignore
        )
    if args.json:
        print_json(dataclasses.asdict(result))
    else:
        if result.ok:
            finding = "hold"
        elif result.mismatched:
            finding = "do not hold"
        else:
            finding = "cannot be shown to hold"
        say(f"the engines {finding} the {'adapter' if args.lora else 'weights'} of {args.path}")
        for names, meaning in (
            (result.mismatched, "mismatched"),
            (result.unverified, "repacked by the engine, and not compared directly"),
            (result.unwritten, "written by no update"),
        ):
            if names:
                say(f"{counted(len(names), 'tensor')} {meaning}: {listing(names, 4)}")
    return 0 if result.ok else 1


def rollback(args: argparse.Namespace) -> None:
    """Return to the weights that the last `push --keep-previous` kept, as a new version."""
    with connect(args) as fleet, progress("Rolling back"):
        report = fleet.rollback(lora=args.lora, in_flight=args.in_flight, grace=args.grace)
    _print_report(report, args)


def add_lora(args: argparse.Namespace) -> None:
    """Add an adapter, or replace the one of that name with no gap."""
    config = None if args.config is None else _read_config(args.config)
    with connect(args) as fleet, progress("Adding"):
        fleet.status()
        report = fleet.add_lora(
            args.name,
            _source(args, Reason.BAD_ADAPTER),
            config=config,
            adapter=args.adapter,
            version=args.version,
            rewind=args.rewind,
            keep_previous=args.keep_previous,
            ignore=args.ignore,
            component=args.component,
            in_flight=args.in_flight,
            grace=args.grace,
            update_id=args.update_id,
            transport=args.transport,
            min_replicas=args.min_replicas,
        )
    _print_report(report, args, f"{printable(args.name)}, ")


def remove_lora(args: argparse.Namespace) -> None:
    """Remove an adapter, and list those that are left. Running requests finish with it."""
    with connect(args) as fleet:
        fleet.remove_lora(args.name)
        _print_loras(fleet.status(), args)


def list_loras(args: argparse.Namespace) -> None:
    """List each replica's adapters."""
    with connect(args) as fleet:
        _print_loras(fleet.status(), args)


def _add_source(parser: Parser, what: str) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help=what)
    add("--on-engine", action="store_true", help="PATH is on the engines' disks, and they read it")
    add("--version", type=int, help="the version to give it (default: the next)")
    add("--rewind", action="store_true", help="allow a version that is not above the current one")
    add("--update-id", metavar="ID", help="a command that repeats an id applies once")
    add("--min-replicas", type=int, metavar="N", help="succeed if this many apply it (default: all)")
    add("--transport", choices=("auto", "cuda-ipc", "shm", "nccl", "gloo"), default="auto", help="default: auto")
    _add_component(parser)
    _add_draining(parser)


def _add_draining(parser: Parser) -> None:
    add_in_flight(parser)
    parser.add_argument(
        "--grace",
        type=float,
        metavar="SECONDS",
        help="how long running requests get before abort or keep applies (default: 0); with drain and --min-replicas, "
        "how long enough drained replicas wait for the rest (default: 10)",
    )


def _add_selection(parser: Parser) -> None:
    parser.add_argument(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="where PATH has an adapter too: with it, or the base alone",
    )
    _add_ignore(parser)


def _add_ignore(parser: Parser) -> None:
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="PATTERN", help="leave out names like 'v_head.*'"
    )


def _add_component(parser: Parser) -> None:
    parser.add_argument("--component", default="", help="a diffusion component or a stage of a pipeline")


def _source(args: argparse.Namespace, reason: Reason = Reason.BAD_CHECKPOINT) -> Any:
    return omnictl.OnEngine(args.path) if args.on_engine else _local(args.path, reason)


def _local(path: str, reason: Reason = Reason.BAD_CHECKPOINT) -> str:
    """Checks that `path` exists here, so that a wrong path does not have to wait for torch to be imported."""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not Path(path).parent.exists():
        raise Error(
            reason, f"{path} does not exist; if it is a hub id, give the folder that `hf download {path}` prints"
        )
    Disk(reason).find(path)
    return path


def _read_config(path: str) -> Any:
    disk = Disk(Reason.INVALID_ARGUMENT)
    try:
        return disk.read_json(disk.find(path))
    except Error as error:
        raise located(error, "--config") from None


def _print_report(report: Report, args: argparse.Namespace, subject: str = "") -> None:
    if args.json:
        print_json(dataclasses.asdict(report))
        return
    say(f"{subject}{summary(report)}, on {counted(len(report.replicas), 'replica')}")
    for replica, cause in report.dropped.items():
        say(f"dropped {replica}: {cause}")


def _print_loras(status: Status, args: argparse.Namespace) -> None:
    held = [(replica.address, lora) for replica in status.replicas for lora in replica.message.loras]
    if args.json:
        print_json({"loras": [{"replica": address, **fields(lora)} for address, lora in held]})
    elif held:
        rows = [(address, lora.name, lora.version, lora.component, lora.path) for address, lora in held]
        say(table(("REPLICA", "NAME", "VERSION", "COMPONENT", "PATH"), rows))
    else:
        say("no adapters")
