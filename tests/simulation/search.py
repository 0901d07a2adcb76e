"""Runs many schedules: python -m tests.simulation.search FIRST LAST [STEP]

It prints, as JSON, the failures by seed and a count of what the schedules reached.
"""

import collections
import gc
import json
import logging
import sys

from tests.simulation.kernel import Broken, installed
from tests.simulation.world import World


def failure(seed, seen=None, only_fault=None):
    """What this schedule breaks, or None."""
    try:
        world = World(seed).run(only_fault)
    except Broken as broken:
        return str(broken)
    if seen is not None:
        seen.update(world.seen, schedules=1)
    return None


if __name__ == "__main__":
    logging.disable()
    gc.freeze()
    gc.set_threshold(50_000)
    reached = collections.Counter()
    with installed():
        failures = {seed: why for seed in range(*map(int, sys.argv[1:])) if (why := failure(seed, reached))}
    print(json.dumps({"failures": failures, "reached": reached}))
