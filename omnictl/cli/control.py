"""The commands that need no tensors, and so no torch: `status`, `call`, `pause`, `resume`, `sleep` and `wake`."""

from __future__ import annotations

import argparse
import json
import time
from typing import TYPE_CHECKING, Any

from omnictl.cli.arguments import Commands, add_client, add_in_flight, assignment, connect, exit_when_terminated, value
from omnictl.cli.output import failure, fields, print_failure, print_json, progress, say, table
from omnictl.fanout import combined

if TYPE_CHECKING:
    from omnictl.client.fleet import Fleet
    from omnictl.client.results import CallResult, ReplicaInfo, Status


def add_commands(commands: Commands) -> None:
    parser = add_client(commands, "status", status)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--watch", action="store_true", help="print it again at every change, until interrupted")
    mode("--wait", action="store_true", help="first wait until every replica is up and ready")
    parser.add_argument("--workers", action="store_true", help="list the workers too")

    parser = add_client(commands, "call", call)
    parser.intermixed = True
    add = parser.add_argument
    add("method", metavar="METHOD")
    add("args", nargs="*", type=value, metavar="ARG", help="JSON, or else text")
    add("-k", dest="kwarg", type=assignment, action="append", metavar="KEY=VALUE", help="a keyword argument")
    add("--stage", type=int, action="append", metavar="N", help="repeat it for more (default: all)")
    add("--rank", type=int, action="append", metavar="N", help="repeat it for more (default: all)")

    add_in_flight(add_client(commands, "pause", pause))
    add_client(commands, "resume", resume)

    tags = "weights or kv_cache; repeat it for more (default: all)"
    parser = add_client(commands, "sleep", sleep)
    parser.add_argument("--level", type=int, choices=(1, 2), default=1, help="2 discards the weights (default: 1)")
    parser.add_argument("--tag", action="append", help=tags)
    add_in_flight(parser, ("drain", "abort"))
    add_client(commands, "wake", wake).add_argument("--tag", action="append", help=tags)


def status(args: argparse.Namespace) -> None:
    """Show each replica's state, version and adapters."""
    with connect(args) as fleet:
        if args.watch:
            _watch(fleet, args)
            return
        if args.wait:
            with progress("Waiting"):
                fleet.wait_ready()
        say(_status_text(fleet.status(), args.json, args.workers))


def call(args: argparse.Namespace) -> int:
    """Run a listed method in the engines' workers, and show each rank's result.

    A server lists methods with --method. `omnictl serve` also offers `generate PROMPT`.
    """
    with connect(args) as fleet, progress("Calling"):
        kwargs = dict(args.kwarg or ())
        results = fleet.call(args.method, args.args, kwargs, stages=args.stage, ranks=args.rank, check=False)
    if args.json:
        print_json({"results": [_result_fields(result) for result in results]})
    else:
        rows = [(r.replica, r.stage, r.rank, r.error.reason if r.error else _shown(r.value)) for r in results]
        say(table(("REPLICA", "STAGE", "RANK", "RESULT"), rows))
    if errors := [result.error for result in results if result.error]:
        print_failure(combined(errors), as_json=False)
    return 1 if errors else 0


def pause(args: argparse.Namespace) -> None:
    """Make new requests wait until `resume`. Updates still work."""
    _change(args, "Pausing", "pause", in_flight=args.in_flight)


def resume(args: argparse.Namespace) -> None:
    """End a pause."""
    _change(args, "Resuming", "resume")


def sleep(args: argparse.Namespace) -> None:
    """Make the engines give up device memory, until `wake`.

    Level 1 moves the weights to host memory. Level 2 discards them, so they must be pushed after the wake.
    """
    _change(args, "Sleeping", "sleep", level=args.level, tags=args.tag, in_flight=args.in_flight)


def wake(args: argparse.Namespace) -> None:
    """Make the engines take their memory back."""
    _change(args, "Waking", "wake", tags=args.tag)


def _change(args: argparse.Namespace, doing: str, method: str, **options: Any) -> None:
    with connect(args) as fleet:
        with progress(doing):
            getattr(fleet, method)(**options)
        say(_status_text(fleet.status(), args.json, workers=False))


def _watch(fleet: Fleet, args: argparse.Namespace) -> None:
    exit_when_terminated()
    shown = None
    for current in fleet.watch():
        if (text := _status_text(current, args.json, args.workers)) != shown:
            say(text if args.json else f"{time.strftime('%H:%M:%S')}\n{text}\n")
            shown = text


def _status_text(current: Status, as_json: bool, workers: bool) -> str:
    replicas = current.replicas
    if as_json:
        listed = [fields(r.message) | {"address": r.address, "version": r.version, "state": r.state} for r in replicas]
        return json.dumps({"replicas": listed})
    parts = [table(("REPLICA", "ENGINE", "STATE", "VERSION", "WORKERS", "ADAPTERS", "MODEL"), map(_cells, replicas))]
    if workers:
        rows = [
            (r.address, w.rank.stage, w.rank.rank, "yes" if w.alive else "no", w.host, w.pid, w.device, w.address)
            for r in replicas
            for w in r.message.workers
        ]
        parts += ["", table(("REPLICA", "STAGE", "RANK", "ALIVE", "HOST", "PID", "DEVICE", "ADDRESS"), rows)]
    notes = (f"{r.address}: {note}" for r in replicas for note in (r.not_ready, *r.message.warnings) if note)
    return "\n".join([*parts, *notes])


def _cells(replica: ReplicaInfo) -> tuple[object, ...]:
    if replica.state == "unreachable":
        return replica.address, "", replica.state, "", "", "", ""
    workers, model = replica.message.workers, replica.message.model
    alive = f"{sum(worker.alive for worker in workers)}/{len(workers)}"
    return replica.address, replica.engine, replica.state, replica.version, alive, ",".join(replica.loras), model


def _result_fields(result: CallResult) -> dict[str, Any]:
    error = result.error and failure(result.error)
    return {
        "replica": result.replica,
        "stage": result.stage,
        "rank": result.rank,
        "value": result.value,
        "error": error,
    }


def _shown(result: object) -> str:
    return f"{len(result)} bytes" if isinstance(result, bytes) else json.dumps(result, ensure_ascii=False)
