"""Each language model family with the engine's own kernels, judged by its outputs against cold starts."""

import omnictl
from tests.conformance.base import Fleet
from tests.conformance.families import assert_every_way_equals_a_cold_start
from tests.conformance.process import DEADLINE

#: bf16 against PEFT in fp32. The adapter must also explain the answer twice as well as the base does.
ADAPTER_TOLERANCE = 0.3


def assert_follows(start, *, with_adapter=False):
    """`start(weights)` is a context manager that gives a subject. An adapter needs a `FamilySubject`."""
    with start("b") as twin:
        cold = {"b": twin.answer()[:2]}
    with start("a") as subject:
        cold["a"] = subject.answer()[:2]
        with omnictl.connect(subject.address, timeout=DEADLINE) as client:
            fleet = Fleet(client, subject.component) if subject.component else client
            assert_every_way_equals_a_cold_start(subject, fleet, lambda: subject.answer()[:2], cold, "cuda")
        if with_adapter:
            subject.assert_takes_an_adapter(ADAPTER_TOLERANCE)
