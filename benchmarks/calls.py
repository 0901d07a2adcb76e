"""Lists the files of omnictl that one steady update enters, and counts the calls that a generator's tensor costs.

It traces every thread of the trainer and the engine. The cost of a tensor is the difference between two models of the
same bytes, one with ten times the tensors. Both are larger than the staging budget.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from dataclasses import replace

import torch

from benchmarks import processes
from benchmarks.cases import Case, Row
from benchmarks.measure import Options
from benchmarks.shapes import Shapes

_FEW = Shapes(layers=2, hidden=1280, inner=128, heads=2, kv_heads=1, experts=12, vocabulary=320, head_size=64)
_MANY = replace(_FEW, layers=20, hidden=128)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", nargs="?", choices=("embedded", "vllm"), default="embedded")
    engine, device = parser.parse_args().engine, "cuda" if torch.cuda.device_count() else "cpu"
    few = Case("few", engine, _FEW, (Row("generator"),), device, max_staging_bytes=16 << 20)
    many = replace(few, name="many", shapes=_MANY, rows=(*few.rows, Row("mapping", source="mapping")))

    calls: dict[tuple[str, str], Counter[str]] = {}
    for case, row, result in processes.run([few, many], Options(rounds=1, profile=True)):
        if "error" in result:
            print(f"{case.name}/{row.name} failed: {result['error']}", file=sys.stderr)
            return 1
        calls[case.name, row.name] = sum(map(Counter, result["profile"]["calls"].values()), Counter())

    for row in many.rows:
        files = sorted({function.partition(":")[0] for function in calls["many", row.name]})
        print(f"A steady update from a {row.name} enters {len(files)} files:", *files, sep="\n  ")
    tensors = len(_MANY.tensors()) - len(_FEW.tensors())
    added = calls["many", "generator"]
    added.subtract(calls["few", "generator"])
    print(f"A tensor of a steady generator costs {added.total() / tensors:.1f} calls:")
    for function, count in added.most_common():
        if count >= tensors / 10:
            print(f"  {count / tensors:5.1f}  {function}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
