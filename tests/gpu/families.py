"""Each language model family with the engine's own kernels, judged by its outputs against cold starts."""

import omnictl
from tests.conformance.base import Fleet
from tests.conformance.families import assert_every_way_equals_a_cold_start
from tests.conformance.process import DEADLINE

#: Against PEFT in fp32. The adapter must also explain the answer twice as well as the base does.
_ADAPTER_TOLERANCE = {"bf16": 0.3, "fp8": 1.0}


def adapter_tolerance(family, precision):
    """None where the family takes no adapter: in fp8, one family stands for all."""
    return _ADAPTER_TOLERANCE[precision] if precision == "bf16" or family == "qwen3" else None


def assert_follows(start, tolerance=None):
    """`start(weights)` is a context manager that gives a subject. With a `tolerance`, it also takes an adapter."""
    with start("b") as twin:
        cold = {"b": twin.answer()[:2]}
    with start("a") as subject:
        cold["a"] = subject.answer()[:2]
        with omnictl.connect(subject.address, timeout=DEADLINE) as client:
            fleet = Fleet(client, subject.component) if subject.component else client
            assert_every_way_equals_a_cold_start(subject, fleet, lambda: subject.answer()[:2], cold, "cuda")
        if tolerance:
            subject.assert_takes_an_adapter(tolerance)
