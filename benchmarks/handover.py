"""Times the hand-over of a trainer's weights to an engine: the hardware's limit, the peers, then omnictl.

python -m benchmarks.handover cpu | cuda | vllm | CASE... [--tiny] [--rounds N] [--out FILE]
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import math
import multiprocessing
import os
import platform
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection, resource_tracker
from pathlib import Path
from typing import Any

import torch

from benchmarks import methods, receivers
from benchmarks.cases import CASES, GROUPS, Case

# Forking saves every case two imports of torch. It is safe because this process never touches CUDA or gRPC.
_FORK = multiprocessing.get_context("fork")
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
_PACKAGES = ("omnictl-rl", "torch", "triton", "grpcio", "verl", "vllm", "transformers")
_COLUMNS = ("Case", "Method", "Median ms", "Range", "Speed / verl", "Pause ms", "First ms", "Extra MiB", "Setting")


class Pair:
    """One case's trainer and engine, each in a process of its own."""

    def __init__(self, case: Case, rounds: int) -> None:
        self.case, self._turn = case, _FORK.Event()
        self._to_engine, to_trainer = _FORK.Pipe()
        self._results, report = _FORK.Pipe(duplex=False)
        self._engine = _start(receivers.main, case, to_trainer)
        self._trainer = _start(methods.main, case, rounds, self._to_engine, self._turn, report)
        self._running = [self._engine, self._trainer]

    def wait_for_engine(self, deadline: float) -> None:
        connection.wait([self._to_engine, self._engine.sentinel], max(0, deadline - time.monotonic()))

    def results(self, seconds: float) -> Iterator[tuple[str, methods.Result]]:
        deadline = time.monotonic() + seconds
        if self._trainer.is_alive():
            self._turn.set()
        while time.monotonic() < deadline:
            # A process's sentinel stays open while any of its children lives, so ask rather than wait on it.
            ended = self._trainer.exitcode is not None or self._engine.exitcode
            with contextlib.suppress(EOFError):
                if self._results.poll(0.1):
                    yield self._results.recv()
                    continue
            if ended:
                if self._trainer.exitcode != 0:
                    codes = f"trainer {self._trainer.exitcode}, engine {self._engine.exitcode}"
                    yield "rest", {"error": f"a process failed (exit codes: {codes})"}
                return
        yield "rest", {"error": f"not done after {seconds:.0f} s"}

    def close(self) -> None:
        if self._trainer.exitcode == 0:
            self._engine.join(10)
        while self._running:
            process = self._running.pop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _start(function: Callable[..., None], *args: object) -> Any:
    def in_own_group() -> None:
        os.setpgrp()  # so that vLLM's processes can be ended with it
        function(*args)

    process = _FORK.Process(target=in_own_group)
    process.start()
    return process


def run(cases: list[Case], rounds: int, seconds: float) -> Iterator[tuple[Case, str, methods.Result]]:
    # vLLM is slow to start, so its engines start side by side. Nothing is timed until all are idle.
    slow = [case for case in cases if case.engine == "vllm"]
    for together in [slow, *([case] for case in cases if case not in slow)]:
        with contextlib.ExitStack() as stack:
            pairs = [stack.enter_context(contextlib.closing(Pair(case, rounds))) for case in together]
            deadline = time.monotonic() + seconds
            for pair in pairs if together is slow else []:
                pair.wait_for_engine(deadline)
            for pair in pairs:
                for method, result in pair.results(seconds):
                    yield pair.case, method, result
                pair.close()


def row(name: str, method: str, results: dict[str, methods.Result]) -> str:
    result = results[method]
    if "error" in result:
        return _line([name, method, f"FAILED: {result['error']}"])
    median, verl = statistics.median(result["ms"]), results.get("verl", {}).get("ms")
    return _line(
        [
            name,
            method,
            f"{median:.1f}",
            f"{min(result['ms']):.1f} to {max(result['ms']):.1f}",
            f"{statistics.median(verl) / median:.1f}x" if verl and method != "limit" else "",
            f"{statistics.median(result['pause_ms']):.1f}" if "pause_ms" in result else "",
            f"{result['first_ms']:.0f}" if "first_ms" in result else "",
            str(result["extra_bytes"] >> 20) if "extra_bytes" in result else "",
            result.get("setting", ""),
        ]
    )


def _line(cells: Any) -> str:
    return "| " + " | ".join(cells) + " |"


def machine() -> dict[str, Any]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    cpu = names[0].partition(": ")[2] if names else platform.machine()
    return {"cpu": cpu, "cores": len(os.sched_getaffinity(0)), "python": platform.python_version(), **versions}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*GROUPS, *CASES]
    parser.add_argument("cases", nargs="+", choices=names, metavar="CASE", help=", ".join(names))
    parser.add_argument(
        "--tiny", action="store_true", help="try the cases on tiny models, on the CPU if there is no GPU"
    )
    parser.add_argument("--rounds", type=int, default=5, help="timed updates for each method")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each case")
    parser.add_argument("--out", type=Path, default=Path("handover.json"), help="rewritten after every result")
    args = parser.parse_args()

    cases = [case for name in args.cases for case in GROUPS.get(name) or [CASES[name]]]
    has_gpu = torch.cuda.device_count() > 0  # unlike is_available(), this leaves CUDA fit to be forked
    if args.tiny:
        cases = [dataclasses.replace(c, shapes=c.shapes.tiny(), device=c.device if has_gpu else "cpu") for c in cases]
    elif not has_gpu and any(case.device == "cuda" for case in cases):
        parser.error("these cases need a GPU; without one, run cpu or add --tiny")

    os.environ.update(_QUIET)
    resource_tracker.ensure_running()  # one for all, or a receiver's reports verl's shared memory as leaked
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    report: dict[str, Any] = {"machine": machine(), "tiny": args.tiny, "cases": {}}
    table = [_line(_COLUMNS), _line(["---"] * len(_COLUMNS))]
    failed = False
    for case, method, result in run(cases, args.rounds, args.timeout):
        shapes = case.shapes.tensors().values()
        sizes = {"tensors": len(shapes), "bytes": 2 * sum(map(math.prod, shapes))}
        results = report["cases"].setdefault(case.name, {**sizes, "results": {}})["results"]
        results[method] = result
        failed |= "error" in result
        args.out.write_text(json.dumps(report, indent=1) + "\n")
        table.append(row(case.name, method, results))
        print(table[-1], file=sys.stderr, flush=True)
    print("\n".join(table))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
