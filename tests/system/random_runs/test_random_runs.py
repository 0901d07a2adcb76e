"""No run of calls, mistakes, interrupts and kills makes an engine serve a wrong model, or keeps the fleet down."""

import pytest

from tests.system.random_runs.run import run


@pytest.mark.parametrize("seed", [0, 1], ids=["straight to the replicas", "through a gateway"])
def test_engines_serve_only_what_was_sent(seed):
    run(seed, steps=40)
