"""What an update costs apart from its bytes, as the fleet grows: a trainer, a gateway and tiny replicas on one host.

python -m benchmarks.control_plane [--workers N ...] [--tensors N] [--rounds N]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import omnictl
from omnictl.gateway.server import Gateway
from omnictl.replica import server
from omnictl.rpc.channel import Channel
from omnictl.settings import Settings
from tests.toy import Toy, random_like

RANKS = 8
REPLICAS_IN_A_PROCESS = 4
TINY = {f"layer{index}.weight": ((RANKS, 16), torch.bfloat16, 0) for index in range(4)}
_IDLE_SECONDS = 5

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch", "tests.toy"])


class Servers:
    """A process that holds servers and tells its CPU time."""

    def __init__(self, start: Callable[..., list[Any]], *args: Any) -> None:
        self._pipe, theirs = _forks.Pipe()
        self._process = _forks.Process(target=_hold, args=(theirs, start, args))
        self._process.start()
        theirs.close()

    def addresses(self) -> list[str]:
        """Waits for the servers to start. Call it once."""
        return self._pipe.recv()

    def cpu(self) -> float:
        self._pipe.send(None)
        return self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _hold(pipe: Any, start: Callable[..., list[Any]], args: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    # Every thread that waits for the GIL wakes at this interval, and thousands of them would use up the cores.
    sys.setswitchinterval(0.5)
    servers = start(*args)
    pipe.send([server.address for server in servers])
    with contextlib.suppress(EOFError):
        while pipe.recv() is None:
            pipe.send(time.process_time())


def _replicas(specs: dict[str, Any], count: int, ranks: int) -> list[Any]:
    # Each replica probes its workers twice a second. A host can bear that for its own eight, but not for a thousand.
    server._TICK_SECONDS = 60
    return [Toy(specs, ranks) for _ in range(count)]


def _gateway(addresses: list[str]) -> list[Any]:
    return [Gateway(addresses, Settings(listen="127.0.0.1:0"))]


@contextlib.contextmanager
def _fleet(specs: dict[str, Any], replicas: int, ranks: int) -> Iterator[tuple[Any, Callable[[], list[float]]]]:
    """Also yields a clock of the CPU time of the trainer, of the gateway, and of all replicas and workers."""
    with contextlib.ExitStack() as stack:

        def start(*args: Any) -> Servers:
            return stack.enter_context(contextlib.closing(Servers(*args)))

        counts = [min(REPLICAS_IN_A_PROCESS, replicas - first) for first in range(0, replicas, REPLICAS_IN_A_PROCESS)]
        hosts = [start(_replicas, specs, count, ranks) for count in counts]
        gateway = start(_gateway, [address for host in hosts for address in host.addresses()])
        fleet = stack.enter_context(omnictl.connect(*gateway.addresses()))
        fleet.wait_ready()
        yield fleet, lambda: [time.process_time(), gateway.cpu(), sum(host.cpu() for host in hosts)]


def _spent(cpu: Callable[[], list[float]], action: Callable[[], Any]) -> tuple[Any, float, list[float]]:
    before, start = cpu(), time.monotonic()
    result = action()
    return result, time.monotonic() - start, [now - then for now, then in zip(cpu(), before, strict=True)]


def scaling(workers: int, rounds: int) -> None:
    sources = [random_like(TINY, seed) for seed in range(2)]
    with _fleet(TINY, workers // RANKS, RANKS) as (fleet, cpu):
        for source in sources:  # plans, links and the first check of the loader
            fleet.update_weights(source)
        _, idle_seconds, idle = _spent(cpu, lambda: time.sleep(_IDLE_SECONDS))
        reports, _, busy = _spent(cpu, lambda: [fleet.update_weights(sources[step % 2]) for step in range(rounds)])
        if not fleet.verify(sources[(rounds - 1) % 2]).ok or len(reports[-1].replicas) != workers // RANKS:
            raise SystemExit("the workers do not hold what was sent")
    times = [1e3 * report.seconds for report in reports]
    cells = [
        f"{workers:,}",
        f"{statistics.median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f})",
        f"{statistics.median(1e3 * report.pause_seconds for report in reports):,.0f}",
        *(f"{1e3 * seconds / rounds:,.1f}" for seconds in busy),
        f"{1e3 * sum(busy) / rounds / workers:.2f}",
        f"{1e3 * idle[1] / idle_seconds:,.0f}",
        f"{os.getloadavg()[0]:.1f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


@contextlib.contextmanager
def _counting() -> Iterator[collections.Counter[str]]:
    """The bytes of this process's requests, by method."""
    sent: collections.Counter[str] = collections.Counter()
    originals = {name: getattr(Channel, name) for name in ("call", "start")}

    def counted(original: Callable[..., Any]) -> Callable[..., Any]:
        def send(channel: Channel, method: str, request: Any, seconds: float) -> Any:
            sent[method] += request.ByteSize()
            return original(channel, method, request, seconds)

        return send

    for name, original in originals.items():
        setattr(Channel, name, counted(original))
    try:
        yield sent
    finally:
        for name, original in originals.items():
            setattr(Channel, name, original)


def manifest(tensors: int) -> None:
    specs = {
        f"model.layers.{index // 1000}.mlp.experts.{index % 1000}.weight": ((4,), torch.bfloat16)
        for index in range(tensors)
    }
    source = random_like(specs, 0)
    print(f"\n| Update of {tensors:,} tensors, two workers | Manifest bytes | All gRPC request bytes | ms |")
    print("|---|---|---|---|")
    with _fleet(specs, 2, 1) as (fleet, _):
        for label in ("First", "Second", "Third"):
            with _counting() as sent:
                seconds = fleet.update_weights(source).seconds
            print(f"| {label} | {sent['PlanUpdate']:,} | {sent.total():,} | {1e3 * seconds:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[16, 128, 1024], help=f"multiples of {RANKS}")
    parser.add_argument("--tensors", type=int, default=100_000, help="in the manifest; 0 skips that part")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    if any(count < RANKS or count % RANKS for count in args.workers) or args.rounds < 1:
        parser.error(f"--workers takes multiples of {RANKS}, and --rounds a positive number")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the trainer has a socket to each worker
    torch.set_num_threads(1)
    print(
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. CPU is in ms for each update, or each idle second.\n"
    )
    heads = ["Workers", "Update ms", "Pause ms", "Trainer CPU", "Gateway CPU", "Engines' CPU", "CPU a worker"]
    heads += ["Idle gateway", "Load"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for workers in args.workers:
        scaling(workers, args.rounds)
    if args.tensors:
        manifest(args.tensors)


if __name__ == "__main__":
    main()
