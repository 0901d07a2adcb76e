"""Runs many schedules, and prints as JSON the failures by seed and a count of what the schedules reached.

python -m tests.simulation.search 1000000 --jobs 16
"""

import argparse
import collections
import gc
import json
import logging
import math
import multiprocessing
import sys
import time
import traceback

from tests.simulation.kernel import Broken, installed
from tests.simulation.stories import run, run_scenario
from tests.simulation.world import LONG, World

_BATCH, _REPORT_EVERY = 100, 10_000


def failure(seed, seen=None, only_fault=None, scenario=None):
    """What this schedule breaks, or None."""
    try:
        world = World(seed)
        if scenario:
            run_scenario(world, scenario)
        else:
            run(world, only_fault)
    except Broken as broken:
        return str(broken)
    except Exception:
        return f"crashed: {traceback.format_exc(-2)}"
    if seen is not None:
        seen.update(world.seen, schedules=1)
    return None


def _search(seeds):
    reached = collections.Counter()
    with installed():
        return {seed: why for seed in seeds if (why := failure(seed, reached))}, reached


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedules", type=int)
    parser.add_argument("--first", type=int, default=0, help="how many schedules to pass over")
    parser.add_argument("--long", action="store_true", help=f"only the long schedules, which every {LONG}th seed has")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early after this long")
    args = parser.parse_args()
    logging.disable()
    gc.freeze()
    gc.set_threshold(50_000)
    step, started = LONG if args.long else 1, time.monotonic()
    seeds = range(args.first * step, (args.first + args.schedules) * step, step)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    failures, reached = {}, collections.Counter()
    with multiprocessing.get_context("fork").Pool(args.jobs) as pool:
        for failed, seen in pool.imap(_search, batches):
            failures |= failed
            reached += seen
            for seed, why in failed.items():
                print(f"seed {seed}: {why}", file=sys.stderr)
            if not (reached["schedules"] + len(failures)) % _REPORT_EVERY:
                print(f"{reached['schedules']} schedules passed, {len(failures)} failed", file=sys.stderr)
            if time.monotonic() - started > args.seconds:
                break
    print(json.dumps({"failures": failures, "reached": reached, "seconds": round(time.monotonic() - started)}))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
