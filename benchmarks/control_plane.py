"""What an update costs apart from its bytes, as the fleet grows: a trainer, a gateway and tiny replicas on one host.

python -m benchmarks.control_plane [--workers N ...] [--owners N ...] [--tensors N ...] [--rounds N]

Each table varies one of the three. CPU time is what counts, as all the processes share this host's cores. The
largest sizes need about 16 of them, or leases lapse.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

import omnictl
from omnictl.gateway.server import Gateway
from omnictl.rpc.channel import Channel
from omnictl.settings import Settings
from omnictl.tensors import c_kernel
from tests.helpers.forks import forks
from tests.helpers.toy import Toy, random_like
from tests.system.network.hosts import Actor, Host, together

RANKS = 8
REPLICAS_IN_A_PROCESS = 4
TINY = {f"layer{index}.weight": ((RANKS, 16), torch.bfloat16, 0) for index in range(4)}
RANKS_IN_A_PROCESS = 4
#: Every thread that waits for the GIL wakes at this interval, and thousands of them would use up the cores.
_SWITCH_SECONDS = 0.5
#: The many processes give way to the one that they all call, which in a cluster has cores of its own.
_NICENESS = 15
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
    sys.setswitchinterval(_SWITCH_SECONDS)
    servers = start(*args)
    pipe.send([server.address for server in servers])
    with contextlib.suppress(EOFError):
        while pipe.recv() is None:
            pipe.send(time.process_time())


def _replicas(specs: dict[str, Any], count: int, ranks: int) -> list[Any]:
    os.nice(_NICENESS if ranks > 1 else 0)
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


def _costs(cpu: Callable[[], list[float]], update: Callable[[int], Any], rounds: int, count: int) -> list[str]:
    """Cells with each clock's time for an update and for an idle second, and their sums for each of `count`.

    Idle time is taken off an update's. The more processes share the cores, the longer each waits and idles.
    """
    _, idle_seconds, idle = _spent(cpu, lambda: time.sleep(_IDLE_SECONDS))
    _, seconds, busy = _spent(cpu, lambda: [update(step) for step in range(rounds)])
    rates = [spent / idle_seconds for spent in idle]
    costs = [(spent - rate * seconds) / rounds for spent, rate in zip(busy, rates, strict=True)]
    cells = [f"{1e3 * cost:,.0f} ({1e3 * rate:,.0f})" for cost, rate in zip(costs, rates, strict=True)]
    each = f"{1e3 * sum(costs) / count:.2f} ({1e3 * sum(rates) / count:.2f})"
    return [*cells, each, f"{1e3 * sum(busy) / rounds / count:.2f}", f"{1e3 * seconds / rounds:,.0f}"]


def scaling(workers: int, rounds: int) -> None:
    sources = [random_like(TINY, seed) for seed in range(2)]
    with _fleet(TINY, workers // RANKS, RANKS) as (fleet, cpu):
        for source in sources:  # plans, links and the first check of the loader
            fleet.update_weights(source)
        costs = _costs(cpu, lambda step: fleet.update_weights(sources[step % 2]), rounds, workers)
        if not fleet.verify(sources[(rounds - 1) % 2]).ok or len(fleet.status().replicas) != workers // RANKS:
            raise SystemExit("the workers do not hold what was sent")
    _row([f"{workers:,}", *costs])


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
        started = cpu()[2]
        with _counting() as first_bytes:
            _, _, first = _spent(cpu, lambda: fleet.update_weights(source))
        with _counting() as sent:
            _, _, busy = _spent(cpu, lambda: [fleet.update_weights(source) for _ in range(rounds)])
    cells = [f"{tensors:,}", f"{1e3 * started:,.0f}", f"{1e3 * sum(first):,.0f}", f"{first_bytes.total():,}"]
    _row([*cells, *(f"{1e3 * seconds / rounds:,.1f}" for seconds in busy), f"{sent.total() // rounds:,}"])


class Owners:
    """Some ranks of a trainer, each with a few experts, a thread and connections of its own."""

    def __init__(self, port: int, ranks: range, size: int, address: str) -> None:
        torch.set_num_threads(1)
        sys.setswitchinterval(_SWITCH_SECONDS)
        if 0 not in ranks:
            os.nice(_NICENESS)
        self._threads = ThreadPoolExecutor(len(ranks))
        specs = _experts(_OWNED_TENSORS)
        self._sources = [random_like({name: specs[name] for name in list(specs)[rank::size]}, rank) for rank in ranks]
        self._fleets = [omnictl.connect(address, process_group=_group(port, rank, size)) for rank in ranks]

    def update(self) -> None:
        def update(fleet: Any, source: Any) -> None:
            fleet.update_weights(source, transport="gloo")

        list(self._threads.map(update, self._fleets, self._sources))

    def cpu(self) -> float:
        return time.process_time()


def _group(port: int, rank: int, size: int) -> Any:
    """A group without a backend, as omnictl uses only its store. A process can have several such ranks."""
    store = dist.TCPStore("127.0.0.1", port)
    group = dist.ProcessGroup(store, rank, size)
    dist.distributed_c10d._world.pg_map[group] = "none", store
    return group


def sharded(owners: int, rounds: int) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shares = [range(1), *(range(owners)[first:][:RANKS_IN_A_PROCESS] for first in range(1, owners, RANKS_IN_A_PROCESS))]
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(contextlib.closing(Servers(_replicas, _experts(_OWNED_TENSORS), 1, 1)))
        [address] = engine.addresses()
        ranks = [stack.enter_context(Actor(Host(), Owners, store.port, share, owners, address)) for share in shares]

        def cpu() -> list[float]:
            leader, *others = together(ranks, "cpu")
            return [leader + time.process_time(), sum(others), engine.cpu()]  # this process hosts rank 0's store

        for _ in range(2):
            together(ranks, "update")
        _row([str(owners), *_costs(cpu, lambda _: together(ranks, "update"), rounds, owners)])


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
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. CPU is in ms an update (and an idle second).")
    spenders = "Trainer CPU", "Gateway CPU", "Engines' CPU"
    _head("Workers", *spenders, "All, a worker", "With idle time", "Wall ms")
    for workers in args.workers:
        scaling(workers, args.rounds)
    _head("Owners", "Rank 0's CPU", "Other ranks' CPU", "Engine's CPU", "All, an owner", "With idle time", "Wall ms")
    for owners in args.owners:
        sharded(owners, args.rounds)
    _head("Tensors", "Start: engines' CPU", "First: all CPU", "First: request bytes", *spenders, "Request bytes")
    for tensors in args.tensors:
        manifest(tensors, args.rounds)


if __name__ == "__main__":
    main()
