"""Times an update between two hosts, beside torch.distributed's bare broadcasts and sends of the same bytes.

python -m benchmarks.network gloo [--megabits N]    two network namespaces, with the trainer's link limited
python -m benchmarks.network nccl                   two processes on one GPU that NCCL takes for two hosts
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import omnictl
from benchmarks.fused_model import FusedModel
from benchmarks.handover import machine
from benchmarks.memory import MemoryMeter
from benchmarks.shapes import QWEN3_06B, Shapes, fill, seeded, wrong_parameters
from tests.system.network.hosts import Actor, Host, nccl_host, network, together

QWEN3_17B_UNTIED = Shapes(layers=28, hidden=2048, inner=6144, heads=16, kv_heads=8)
_TOKEN = "benchmark"
_FLAT, _EACH, _SEND = "flat broadcast", "broadcast for each tensor", "flat send to each engine"
_BARE = (_FLAT, _EACH, _SEND)
_STAGED, _STREAMED, _DELTA = "omnictl, staged", "omnictl, streamed", "omnictl, delta of 1%"


class Member:
    """What the trainer and the engine share: the bare transfers."""

    def __init__(self, shapes: Shapes, device: str) -> None:
        self.shapes, self.device = shapes, device

    def join(self, backend: str, folder: str, rank: int, size: int) -> None:
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
        sizes = [math.prod(shape) for shape in self.shapes.tensors().values()]
        flat = torch.zeros(sum(sizes), dtype=torch.bfloat16, device=self.device)
        self._buffers = {_FLAT: [flat], _EACH: flat.split(sizes), _SEND: [flat]}

    def transfer(self, method: str) -> float:
        """Until every member has all of it."""
        self._meet()
        start = time.perf_counter()
        for buffer in self._buffers[method]:
            if method != _SEND:
                dist.broadcast(buffer, 0)
            elif dist.get_rank():
                dist.recv(buffer, 0)
            else:
                for rank in range(1, dist.get_world_size()):
                    dist.send(buffer, rank)
        self._meet()
        return time.perf_counter() - start

    def leave(self) -> None:
        dist.destroy_process_group()

    def _meet(self) -> None:
        dist.all_reduce(one := torch.ones(1, device=self.device))
        one.item()


class Engine(Member):
    def serve(self, host: str) -> str:
        self._model = FusedModel(self.shapes, self.device)
        self._server = omnictl.serve(self._model, listen=f"{host}:0", token=_TOKEN)
        return self._server.address

    def wrong_parameters(self, step: int) -> list[str]:
        return wrong_parameters(self._model, self.shapes, step)


class Trainer(Member):
    def connect(self, addresses: list[str], methods: list[str]) -> None:
        self._weights, self._steps = dict(seeded(self.shapes.tensors(), 0, self.device)), 0
        self._fleets = {method: omnictl.connect(*addresses, token=_TOKEN) for method in methods}
        self._fleets[methods[0]].wait_ready()

    def update(self, method: str, **options: Any) -> tuple[float, float, int]:
        """The seconds, the pause, and the step that it sent."""
        self._steps += 1
        deque(fill(self._weights.items(), self._steps), maxlen=0)
        return *self._timed(method, **options)[:2], self._steps

    def extra_bytes(self, method: str, **options: Any) -> int:
        """At the peak of a connection's first update."""
        meter = MemoryMeter(self.device, {"trainer": [os.getpid()]})
        with meter.watching():
            self._timed(method, **options)
        # A GPU's count is of all its processes, so there it includes the engines' buffers and NCCL's own.
        return meter.peaks["device" if self.device == "cuda" else "trainer"]

    def delta(self, share: float, **options: Any) -> tuple[float, float, float]:
        """The seconds, the pause, and the bytes on the wire for each element that changed."""
        changed = 0
        for tensor in self._weights.values():
            words = tensor.view(-1).view(torch.int16)
            gaps = torch.empty(int(1.1 * share * len(words)), dtype=torch.int64, device=self.device).geometric_(share)
            places = gaps.cumsum(0)
            places = places[places < len(words)]
            words[places] ^= 1
            changed += len(places)
        seconds, pause, wire_bytes = self._timed(_DELTA, delta=True, **options)
        if not self._fleets[_DELTA].verify(self._weights).ok:
            raise RuntimeError("a delta left wrong values")
        return seconds, pause, wire_bytes / changed

    def _timed(self, method: str, **options: Any) -> tuple[float, float, int]:
        if self.device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        report = self._fleets[method].update_weights(self._weights, **options)
        return time.perf_counter() - start, report.pause_seconds, report.wire_bytes


@contextlib.contextmanager
def _hosts(args: argparse.Namespace) -> Iterator[list[Host]]:
    if args.transport == "nccl" or args.loopback:
        yield [Host()] * (1 + args.engines)
        return
    with network(1 + args.engines) as hosts:
        for host in hosts:
            host.limit(args.megabits)
        yield hosts


def measure(args: argparse.Namespace, shapes: Shapes) -> dict[str, dict[str, Any]]:
    """The methods take turns, so that a machine's drift slows all alike. Round 0 forms the groups."""
    device = "cuda" if args.transport == "nccl" else "cpu"
    budgets = {_STAGED: None, _STREAMED: args.budget << 20}
    rounds: dict[str, list[tuple[float, float]]] = {method: [] for method in (*_BARE, *budgets)}
    with _hosts(args) as hosts, tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        trainer, *engines = members = [
            stack.enter_context(
                Actor(host, Engine if rank else Trainer, shapes, device, env=_environment(host, device))
            )
            for rank, host in enumerate(hosts)
        ]
        for rank, member in enumerate(members):
            member.start("join", args.transport, folder, rank, len(members))
        for member in members:
            member.result()
        trainer.connect([engine.serve(engine.host.ipv4) for engine in engines], [*budgets, _DELTA, "memory"])
        for number in range(1 + args.rounds):
            for method in _BARE:
                rounds[method].append((together(members, "transfer", method)[0], 0))
            for method, budget in budgets.items():
                seconds, pause, step = trainer.update(method, transport=args.transport, max_staging_bytes=budget)
                rounds[method].append((seconds, pause))
                if number == args.rounds and any(wrong := together(engines, "wrong_parameters", step)):
                    raise SystemExit(f"{method} left wrong values in {wrong}")
            print(f"round {number}:", *(f"{its[-1][0]:.2f} s" for its in rounds.values()), file=sys.stderr, flush=True)
        extra = trainer.extra_bytes("memory", transport=args.transport, max_staging_bytes=budgets[_STREAMED])
        trainer.delta(0.01, transport=args.transport)  # has no base yet
        deltas = [trainer.delta(0.01, transport=args.transport) for _ in range(1 + args.rounds)]
        rounds[_DELTA] = [delta[:2] for delta in deltas]
        together(members, "leave")
    results = {
        method: {"first_s": first[0], "s": [times[0] for times in rest], "pause_s": [times[1] for times in rest]}
        for method, (first, *rest) in rounds.items()
    }
    results[_STREAMED]["extra_bytes"], results[_DELTA]["bytes_a_change"] = extra, deltas[-1][2]
    return results


def _environment(host: Host, device: str) -> dict[str, str]:
    return nccl_host() if device == "cuda" else {"GLOO_SOCKET_IFNAME": "eth0" if host.pid else "lo"}


def table(results: dict[str, dict[str, Any]]) -> str:
    limit = statistics.median(results[_FLAT]["s"])
    lines = ["| Method | Median ms | Range | Speed / flat | Pause ms | Pause / update | First ms |", "| --- " * 7 + "|"]
    for method, result in results.items():
        times, median, pause = result["s"], statistics.median(result["s"]), statistics.median(result["pause_s"])
        cells = [method, f"{1e3 * median:.0f}", f"{1e3 * min(times):.0f} to {1e3 * max(times):.0f}"]
        cells += [f"{limit / median:.0%}", *([f"{1e3 * pause:.1f}", f"{pause / median:.1%}"] if pause else ["", ""])]
        lines.append(f"| {' | '.join(cells)} | {1e3 * result['first_s']:.0f} |")
    lines.append(f"\nExtra memory, streamed: {results[_STREAMED]['extra_bytes'] >> 20} MiB")
    lines.append(f"Bytes for each changed element: {results[_DELTA]['bytes_a_change']:.2f}")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("transport", choices=("gloo", "nccl"))
    parser.add_argument("--megabits", type=int, help="for gloo: each host's rate (default: what the CPUs manage)")
    parser.add_argument("--loopback", action="store_true", help="for gloo: make no namespaces")
    parser.add_argument("--engines", type=int, default=1)
    parser.add_argument("--budget", type=int, default=256, help="MiB of max_staging_bytes when streamed")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="only try it, on a tiny model")
    parser.add_argument("--out", type=Path, default=Path("network.json"))
    args = parser.parse_args()
    shapes = QWEN3_17B_UNTIED if args.transport == "nccl" else QWEN3_06B
    shapes = shapes.tiny() if args.tiny else dataclasses.replace(shapes, layers=args.layers)
    results = measure(args, shapes)
    settings = {**vars(args), "out": None, "shapes": dataclasses.asdict(shapes)}
    args.out.write_text(json.dumps({"machine": machine(), "settings": settings, "results": results}, indent=1) + "\n")
    print(table(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
