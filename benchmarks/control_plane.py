"""What an update costs apart from its bytes, as the fleet grows: a trainer, a gateway and tiny replicas on one host.

python -m benchmarks.control_plane [--workers N ...] [--owners N ...] [--tensors N ...] [--rounds N]

Each table varies one of the three. CPU time is what counts, as all the processes share this host's cores.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import omnictl
from omnictl.gateway.server import Gateway
from omnictl.replica import server
from omnictl.rpc.channel import Channel
from omnictl.settings import Settings
from omnictl.tensors import c_kernel
from tests.helpers.forks import forks
from tests.helpers.toy import Toy, random_like
from tests.system.network.hosts import Actor, Host, together

RANKS = 8
REPLICAS_IN_A_PROCESS = 4
TINY = {f"layer{index}.weight": ((RANKS, 16), torch.bfloat16, 0) for index in range(4)}
_IDLE_SECONDS = 5
_OWNED_TENSORS = 1024


class Servers:
    """A process that holds servers and tells its CPU time."""

    def __init__(self, start: Callable[..., list[Any]], *args: Any) -> None:
        self._pipe, theirs = forks.Pipe()
        self._process = forks.Process(target=_hold, args=(theirs, start, args))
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
    _row(cells)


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


def _experts(count: int) -> dict[str, Any]:
    names = (f"model.layers.{index // 1000}.mlp.experts.{index % 1000}.weight" for index in range(count))
    return dict.fromkeys(names, ((4,), torch.bfloat16))


def manifest(tensors: int, rounds: int) -> None:
    specs = _experts(tensors)
    source = random_like(specs, 0)
    with _fleet(specs, 2, 1) as (fleet, cpu):
        with _counting() as first_bytes:
            _, _, first = _spent(cpu, lambda: fleet.update_weights(source))
        with _counting() as sent:
            _, _, busy = _spent(cpu, lambda: [fleet.update_weights(source) for _ in range(rounds)])
    cells = [f"{tensors:,}", f"{1e3 * sum(first):,.0f}", f"{first_bytes.total():,}"]
    _row([*cells, *(f"{1e3 * seconds / rounds:,.1f}" for seconds in busy), f"{sent.total() // rounds:,}"])


class Owner:
    """A trainer's rank that holds a few experts. omnictl uses only its group's store, so the group has no backend."""

    def __init__(self, port: int, rank: int, size: int, address: str) -> None:
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        torch.set_num_threads(1)
        dist.init_process_group("fake", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
        specs = _experts(_OWNED_TENSORS)
        self._source = random_like({name: specs[name] for name in list(specs)[rank::size]}, rank)
        self._fleet = omnictl.connect(address, process_group=dist.group.WORLD)

    def update(self) -> float:
        """Returns its CPU time. That includes polling for the other ranks, so it grows with the wait for a core."""
        start = time.process_time()
        self._fleet.update_weights(self._source, transport="gloo")
        return time.process_time() - start


def sharded(owners: int, rounds: int) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(contextlib.closing(Servers(_replicas, _experts(_OWNED_TENSORS), 1, 1)))
        [address] = engine.addresses()
        ranks = [stack.enter_context(Actor(Host(), Owner, store.port, rank, owners, address)) for rank in range(owners)]
        _, first, _ = _spent(lambda: [], lambda: together(ranks, "update"))
        spent, seconds, [engines] = _spent(
            lambda: [engine.cpu()], lambda: [together(ranks, "update") for _ in range(rounds)]
        )
    leader, others = statistics.mean(each[0] for each in spent), statistics.mean(each[-1] for each in spent)
    times = first, seconds / rounds, leader, others, engines / rounds
    _row([str(owners), *(f"{1e3 * time:,.0f}" for time in times), f"{1e3 * engines / rounds / owners:.2f}"])


def _row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _head(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[16, 128, 1024], help=f"multiples of {RANKS}")
    parser.add_argument("--owners", type=int, nargs="*", default=[16, 64, 256], help="the trainer's ranks")
    parser.add_argument("--tensors", type=int, nargs="*", default=[9_000, 30_000, 90_000])
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    if any(count < RANKS or count % RANKS for count in args.workers) or args.rounds < 1:
        parser.error(f"--workers takes multiples of {RANKS}, and --rounds a positive number")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the trainer has a socket to each worker
    torch.set_num_threads(1)
    c_kernel.ready(1 << 30)  # as for any model of real size
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. CPU is in ms for each update, or each idle second.")
    spenders = "Trainer CPU", "Gateway CPU", "Engines' CPU"
    _head("Workers", "Update ms", "Pause ms", *spenders, "CPU a worker", "Idle gateway", "Load")
    for workers in args.workers:
        scaling(workers, args.rounds)
    _head("Owners", "First ms", "Update ms", "Rank 0's CPU", "Another's CPU", "Engine's CPU", "CPU an owner")
    for owners in args.owners:
        sharded(owners, args.rounds)
    _head("Tensors", "First: all CPU", "First: request bytes", *spenders, "Request bytes")
    for tensors in args.tensors:
        manifest(tensors, args.rounds)


if __name__ == "__main__":
    main()
