"""The commands that need no torch: `status`, `history`, `call`, `pause`, `resume`, `sleep` and `wake`."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from omnictl.cli.arguments import Commands, add_client, add_in_flight, assignment, connect, exit_when_terminated, value
from omnictl.cli.output import counted, duration, failure, fields, print_failure, print_json, progress, say, table
from omnictl.errors import listing, printable
from omnictl.fanout import combined

if TYPE_CHECKING:
    from omnictl.client.fleet import Fleet
    from omnictl.client.results import CallResult, PastUpdate, ReplicaInfo, Status

#: The status of a fleet with more replicas than this is a summary, which lists at most this many.
_LISTED = 8


def add_commands(commands: Commands) -> None:
    parser = add_client(commands, "status", status)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--watch", action="store_true", help="print it again at every change, until interrupted")
    mode("--wait", action="store_true", help="first wait until every replica is up and ready")
    parser.add_argument("--workers", action="store_true", help="list the workers too")
    parser.add_argument("--all", action="store_true", help=f"list every replica, even of more than {_LISTED}")

    add_client(commands, "history", history)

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
        say(_status_text(fleet.status(), args.json, workers=args.workers, every=args.all))


def history(args: argparse.Namespace) -> None:
    """Show what became of the latest updates, oldest first."""
    with connect(args) as fleet:
        updates = fleet.history()
    if args.json:
        print_json({"updates": [dataclasses.asdict(update) for update in updates]})
    elif updates:
        heads = "TIME", "UPDATE", "KIND", "ADAPTER", "VERSION", "TOOK", "REPLICAS", "OUTCOME"
        say(table(heads, map(_history_cells, updates)))
    else:
        say("no updates")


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
        rows = [(result.replica, result.stage, result.rank, _shown(result)) for result in results]
        say(table(("REPLICA", "STAGE", "RANK", "RESULT"), rows))
    if errors := [result.error for result in results if result.error]:
        print_failure(combined(errors), as_json=False)
    return 1 if errors else 0


def pause(args: argparse.Namespace) -> None:
    """Make new requests wait until `resume`. Updates still work."""
    _change(args, "Pausing", lambda fleet: fleet.pause(in_flight=args.in_flight))


def resume(args: argparse.Namespace) -> None:
    """End a pause."""
    _change(args, "Resuming", lambda fleet: fleet.resume())


def sleep(args: argparse.Namespace) -> None:
    """Make the engines give up device memory, until `wake`.

    Level 1 moves the weights to host memory. Level 2 discards them, so they must be pushed after the wake.
    """
    _change(args, "Sleeping", lambda fleet: fleet.sleep(level=args.level, tags=args.tag, in_flight=args.in_flight))


def wake(args: argparse.Namespace) -> None:
    """Make the engines take their memory back."""
    _change(args, "Waking", lambda fleet: fleet.wake(tags=args.tag))


def _change(args: argparse.Namespace, doing: str, change: Callable[[Fleet], object]) -> None:
    """Makes a change to the fleet, and prints the status that results."""
    with connect(args) as fleet:
        with progress(doing):
            change(fleet)
        say(_status_text(fleet.status(), args.json))


def _watch(fleet: Fleet, args: argparse.Namespace) -> None:
    exit_when_terminated()
    shown = None
    for current in fleet.watch():
        text = _status_text(current, args.json, workers=args.workers, every=args.all)
        if text != shown:
            say(text if args.json else f"{time.strftime('%H:%M:%S')}\n{text}\n")
            shown = text


def _status_text(current: Status, as_json: bool, *, workers: bool = False, every: bool = False) -> str:
    replicas = current.replicas
    if as_json:
        listed = [
            fields(replica.message) | {"address": replica.address, "version": replica.version, "state": replica.state}
            for replica in replicas
        ]
        return json.dumps({"replicas": listed})
    if len(replicas) > _LISTED and not (every or workers):
        return _summary(replicas)
    parts = [_table(replicas)]
    if workers:
        rows = [_worker_cells(replica, worker) for replica in replicas for worker in replica.message.workers]
        parts += ["", table(("REPLICA", "STAGE", "RANK", "ALIVE", "HOST", "PID", "DEVICE", "ADDRESS"), rows)]
    return "\n".join([*parts, *_notes(replicas)])


def _summary(replicas: list[ReplicaInfo]) -> str:
    """Counts the states, says what most replicas hold, and lists the others."""
    groups = collections.defaultdict(list)
    for replica in replicas:
        adapters = tuple(f"{lora.name} (version {lora.version})" for lora in replica.message.loras)
        groups[replica.state, replica.version, replica.message.header.update_id, adapters].append(replica)
    (state, version, _, adapters), usual = max(groups.items(), key=lambda group: len(group[1]))
    states = collections.Counter(replica.state for replica in replicas).most_common()
    lines = [f"{counted(len(replicas), 'replica')}: {', '.join(f'{count} {name}' for name, count in states)}"]
    if state != "unreachable":
        models = listing(sorted({f"{replica.message.model} on {replica.engine}" for replica in usual}), 3)
        with_adapters = f", with {listing(adapters)}" if adapters else ""
        lines.append(f"{len(usual)} {state} at version {version}{with_adapters}: {models}")
    odd = [replica for group in groups.values() if group is not usual for replica in group]
    if odd:
        lines.append(_table(odd[:_LISTED]))
    notes = _notes(replicas)
    lines += notes[:_LISTED]
    if max(len(odd), len(notes)) > _LISTED:
        lines.append("and more; --all lists every replica")
    return "\n".join(lines)


def _table(replicas: list[ReplicaInfo]) -> str:
    return table(
        ("REPLICA", "ENGINE", "STATE", "VERSION", "WORKERS", "ADAPTERS", "MODEL"), map(_replica_cells, replicas)
    )


def _notes(replicas: list[ReplicaInfo]) -> list[str]:
    """The replicas' warnings, and why any is not ready. Replicas that say the same are named together."""
    places = collections.defaultdict(list)
    for replica in replicas:
        for note in filter(None, (replica.not_ready, *replica.message.warnings)):
            places[note.removeprefix(f"{replica.address}: ")].append(replica.address)
    return [f"{listing(addresses, 4)}: {printable(note)}" for note, addresses in places.items()]


def _history_cells(update: PastUpdate) -> tuple[object, ...]:
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(update.time))
    version = "" if update.version is None else update.version
    outcome = f"{update.outcome}: {update.message}" if update.message else update.outcome
    cells = began, update.update_id, update.kind, update.adapter, version, duration(update.seconds)
    return *cells, len(update.replicas), f"{outcome}, as {update.label}" if update.label else outcome


def _replica_cells(replica: ReplicaInfo) -> tuple[object, ...]:
    if replica.state == "unreachable":
        return replica.address, "", replica.state, "", "", "", ""
    workers, model = replica.message.workers, replica.message.model
    alive = f"{sum(worker.alive for worker in workers)}/{len(workers)}"
    adapters = ",".join(f"{name} ({lag} behind)" if lag else name for name, lag in sorted(replica.lora_lags.items()))
    return replica.address, replica.engine, replica.state, replica.version, alive, adapters, model


def _worker_cells(replica: ReplicaInfo, worker: Any) -> tuple[object, ...]:
    rank, alive = worker.rank, "yes" if worker.alive else "no"
    return replica.address, rank.stage, rank.rank, alive, worker.host, worker.pid, worker.device, worker.address


def _result_fields(result: CallResult) -> dict[str, Any]:
    error = result.error and failure(result.error)
    return {
        "replica": result.replica,
        "stage": result.stage,
        "rank": result.rank,
        "value": result.value,
        "error": error,
    }


def _shown(result: CallResult) -> object:
    if result.error:
        return result.error.reason
    if isinstance(result.value, bytes):
        return f"{len(result.value)} bytes"
    return json.dumps(result.value, ensure_ascii=False)
