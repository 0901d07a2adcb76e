"""Times a sharded trainer's update of tensor-parallel replicas, with every rank on a host of its own.

python -m benchmarks.network_fleet [--replicas 1 8] [--megabits N] [--layers N]

The hosts are network namespaces, whose links are limited to one speed in both directions. The kernel counts the bytes.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from tests.conformance.process import eventually
from tests.system.network.actors import Keeper
from tests.system.network.hosts import Actor, Host, network, together
from tests.system.network.spread import Owner, Spread, layers, size_of

RANKS, WIDTH = 4, 1024


class Broadcaster:
    def __init__(self, folder: str, rank: int, ranks: int, size: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        dist.init_process_group("gloo", f"file://{folder}/broadcast", rank=rank, world_size=ranks)
        self._buffer = torch.zeros(size, dtype=torch.uint8)

    def broadcast(self) -> float:
        dist.barrier()
        start = time.perf_counter()
        dist.broadcast(self._buffer, 0)
        dist.barrier()
        return time.perf_counter() - start


def bare_broadcast(hosts: Sequence[Host], size: int) -> float:
    """To one host only, which no broadcast to more can beat."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ends = [stack.enter_context(Actor(hosts[rank], Broadcaster, folder, rank, 2, size)) for rank in range(2)]
        return together(ends, "broadcast")[0]


def update(hosts: Sequence[Host], specs: dict[str, Any], count: int, rounds: int) -> str:
    """A row of the table. Round 0 makes the connections, and is not counted."""
    homes, far, times = hosts[:RANKS], hosts[RANKS : RANKS + count * RANKS], []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        owners = [stack.enter_context(Actor(homes[rank], Owner, specs, folder, rank, RANKS)) for rank in range(RANKS)]
        replicas = [Spread(stack, folder, far[first : first + RANKS], specs) for first in range(0, len(far), RANKS)]
        together(owners, "connect", [replica.address for replica in replicas])
        for seed in range(1 + rounds):
            together(owners, "step", seed)
            sent, received = [host.traffic()[1] for host in homes], [host.traffic()[0] for host in far]
            times.append(together(owners, "update")[0].seconds)
        left = sum(host.traffic()[1] for host in homes) - sum(sent)
        most = max(host.traffic()[0] - before for host, before in zip(far, received, strict=True))
        if not all(replica.holds(rounds) for replica in replicas):
            raise SystemExit("the replicas do not hold what was sent")
    first, *later = times
    seconds = f"{statistics.median(later):.2f} ({min(later):.2f} to {max(later):.2f})"
    ratios = f"{left / size_of(specs):.3f} | {most / size_of(specs, 0, RANKS):.3f}"
    return f"| omnictl, {count} replicas | {seconds} | {first:.2f} | {ratios} |"


def joiner(hosts: Sequence[Host], specs: dict[str, Any]) -> str:
    """From the start of a gateway that finds it behind, with the trainer gone, until it is ready."""
    home, far = hosts[0], hosts[RANKS : 3 * RANKS]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        owners = [stack.enter_context(Actor(hosts[rank], Owner, specs, folder, rank, RANKS)) for rank in range(RANKS)]
        peer = Spread(stack, folder, far[:RANKS], specs)
        together(owners, "connect", [peer.address])
        together(owners, "update", 1)
        for owner in owners:
            owner.signal(signal.SIGKILL)
        late = Spread(stack, folder, far[RANKS:], specs, wait_for_gateway=True)
        sent, received = [host.traffic()[1] for host in far[:RANKS]], [host.traffic()[0] for host in far[RANKS:]]
        stack.enter_context(Actor(home, Keeper, [peer.address, late.address])).address()
        start = time.perf_counter()
        eventually(late.ranks[0].ready, "the joiner to be ready")
        seconds = time.perf_counter() - start
        left = sum(host.traffic()[1] for host in far[:RANKS]) - sum(sent)
        most = max(host.traffic()[0] - before for host, before in zip(far[RANKS:], received, strict=True))
        if not late.holds(1):
            raise SystemExit("the joiner does not hold what was sent")
    ratios = f"{left / size_of(specs):.3f} | {most / size_of(specs, 0, RANKS):.3f}"
    return f"| A late joiner, from a peer | | {seconds:.2f} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--megabits", type=int, default=8)
    parser.add_argument("--layers", type=int, default=8, help="of 8 MiB each")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    specs = layers(args.layers, WIDTH)
    print(f"{size_of(specs):,} bytes at {args.megabits} Mbit/s, with {os.cpu_count()} cores.")
    print(f"A worker's own slices take {size_of(specs, 0, RANKS) * 8e-6 / args.megabits:.2f} s at that speed.\n")
    print("| Method | Seconds | First | Sent / model | Received / own slices |\n|---|---|---|---|---|")
    with network(RANKS * (1 + max([2, *args.replicas]))) as hosts:
        for host in hosts:
            host.limit(args.megabits)
        print(f"| A bare broadcast of the model | {bare_broadcast(hosts, size_of(specs)):.2f} | | | |", flush=True)
        for count in args.replicas:
            print(update(hosts, specs, count, args.rounds), flush=True)
        print(joiner(hosts, specs))


if __name__ == "__main__":
    main()
