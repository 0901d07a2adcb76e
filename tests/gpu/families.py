"""Each language model family with the engine's own kernels, judged by its outputs against cold starts."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from tests.conformance.families import assert_every_way_equals_a_cold_start

#: bf16 against PEFT in fp32. The adapter must also explain the answer twice as well as the base does.
ADAPTER_TOLERANCE = 0.3


def assert_follows(start, with_adapter):
    """`start(weights)` is a context manager that gives a `FamilySubject`."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        subjects = dict(zip("ab", pool.map(lambda weights: stack.enter_context(start(weights)), "ab"), strict=True))
        subject = subjects["a"]
        with subject.connect() as fleet:
            cold = {weights: engine.answer()[:2] for weights, engine in subjects.items()}
            assert_every_way_equals_a_cold_start(subject, fleet, lambda: subject.answer()[:2], cold, "cuda")
        if with_adapter:
            subject.assert_takes_an_adapter(ADAPTER_TOLERANCE)
