"""Times the hand-over of a trainer's weights to an engine: the hardware's floor, the peers, then omnictl.

    python -m benchmarks.handover vllm                      every row into vLLM on a GPU
    python -m benchmarks.handover sglang                    the same for SGLang
    python -m benchmarks.handover cpu/embedded cpu/vllm     on a CPU; cpu/sglang needs SGLang's environment
    python -m benchmarks.handover memory scale              on the GPU if there is one; memory/hook needs vLLM
    python -m benchmarks.handover 'vllm/*/generator' vllm/dense/verl --profile

The peers need `pip install --no-deps verl==0.9.1 pyzmq`. Without a GPU, vLLM and SGLang need tests/platforms.

A time runs from the call until the engine serves again. Each row has a new connection, whose first update is "First".
The row that notes "attach" has the engine's first. "Extra MiB" is the peak of the first two updates: on the whole GPU,
in shared memory, and in each side's private host memory. A row fails unless the engine ends as after a cold load.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import processes
from benchmarks.cases import Case, Row, all_cases
from benchmarks.measure import Options, Result

_PACKAGES = ("omnictl-rl", "torch", "triton", "grpcio", "verl", "vllm", "sglang", "transformers")
_COLUMNS = ("Row", "Median ms", "Range", "Speed / peer", "Pause ms", "First ms", "Extra MiB", "Notes")
_IN_COLUMNS = ("pause_ms", "first_ms", "second_ms")


def table_line(case: Case, row: Row, results: dict[str, Result]) -> str:
    name = f"{case.name}/{row.name}"
    result = results[name]
    failure = f"FAILED: {result['error']}" if "error" in result else ""
    if "ms" not in result:
        return _line([name, failure])
    peers = [results.get(f"{case.name}/{peer}", {}) for peer in row.peers]
    best_peer = min((median(peer["ms"]) for peer in peers if peer and "error" not in peer), default=None)
    notes = [failure, result.get("setting"), result.get("transport")]
    for figure, value in result.items():
        if figure.endswith(("_ms", "layer_mib")) and figure not in _IN_COLUMNS:
            label = figure.rpartition("_")[0].replace("_", " ")
            notes.append(f"{label} {median(value) if isinstance(value, list) else value:.0f}")
    return _line(
        [
            name,
            f"{median(result['ms']):.1f}",
            f"{min(result['ms']):.1f} to {max(result['ms']):.1f}",
            f"{best_peer / median(result['ms']):.2f}x" if best_peer else "",
            f"{median(result['pause_ms']):.1f}" if "pause_ms" in result else "",
            f"{result['first_ms']:.0f}" if "first_ms" in result else "",
            ", ".join(f"{kind} {mib}" for kind, mib in result.get("extra_mib", {}).items() if mib),
            ", ".join(filter(None, notes)),
        ]
    )


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def machine() -> dict[str, Any]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    cpu = names[0].partition(": ")[2] if names else platform.machine()
    return {"cpu": cpu, "cores": len(os.sched_getaffinity(0)), "python": platform.python_version(), **versions}


def _matches(case: Case, row: Row, patterns: list[str]) -> bool:
    return any(fnmatch(f"{case.name}/{row.name}/", f"{pattern}/*") for pattern in patterns)


def _chosen(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Case]:
    # Unlike is_available(), device_count() leaves CUDA fit to be forked.
    device = "cuda" if torch.cuda.device_count() else "cpu"
    known, chosen = all_cases(device), []
    for pattern in args.rows:
        if not any(_matches(case, row, [pattern]) for case in known for row in case.rows):
            listing = "".join(f"\n  {case.name}/ {' '.join(row.name for row in case.rows)}" for case in known)
            parser.error(f"no row matches {pattern}. The rows are:{listing}")
    for case in known:
        if args.tiny:
            case = case.tiny(case.device if device == "cuda" else "cpu")
        rows = [row for row in case.rows if _matches(case, row, args.rows) and (row.ours or not args.no_peers)]
        if rows:
            chosen.append(dataclasses.replace(case, rows=tuple(rows)))
    if device == "cpu" and any(case.device == "cuda" for case in chosen):
        parser.error("these rows need a GPU; without one, add --tiny")
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", metavar="ROW", help="a row's name, its first parts, or a pattern")
    parser.add_argument("--no-peers", action="store_true", help="leave out the peers and the floors")
    parser.add_argument("--tiny", action="store_true", help="try the rows on tiny models, on a CPU if there is no GPU")
    parser.add_argument("--rounds", type=int, default=5, help="timed updates for each row; a slow row runs fewer")
    parser.add_argument("--profile", action="store_true", help="trace one more update of each row, into the JSON")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each row, and for an engine's start")
    parser.add_argument("--out", type=Path, default=Path("handover.json"), help="rewritten after every row")
    args = parser.parse_args()

    results: dict[str, Result] = {}
    report = {"machine": machine(), "tiny": args.tiny, "rows": results}
    table = [_line(_COLUMNS), _line(["---"] * len(_COLUMNS))]
    for case, row, result in processes.run(_chosen(parser, args), Options(args.rounds, args.timeout, args.profile)):
        results[f"{case.name}/{row.name}"] = result
        args.out.write_text(json.dumps(report, indent=1) + "\n")
        table.append(table_line(case, row, results))
        print(table[-1], file=sys.stderr, flush=True)
    print("\n".join(table))
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
