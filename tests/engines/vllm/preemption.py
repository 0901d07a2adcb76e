"""Updates under a stream of requests that the KV cache cannot hold at once."""

import itertools
import random

from tests import models
from tests.conformance import Traffic, eventually


def push_under_preemption(subject, fleet, sources, references, preemptions, *, prompt_tokens, new_tokens, threads):
    """Pushes A, B, A. Every answer must carry one version, and equal a cold load of that version's weights."""
    seeds = itertools.count()

    def request():
        # Each prompt is new, or the prefix cache would let the requests share their blocks.
        prompt = random.Random(next(seeds)).choices(range(3, models.VOCABULARY), k=prompt_tokens)
        return prompt, subject.generate(prompt, new_tokens, None)

    weights_of = {str(fleet.update_weights(sources["a"]).version): "a"}
    with Traffic(request, threads) as traffic:
        for weights in "ba":
            # The update then finds requests that were preempted half-way, which vLLM's own drain leaves behind.
            before = preemptions()
            eventually(lambda before=before: preemptions() > before, "a request to be preempted", seconds=300)
            report = fleet.update_weights(sources[weights])
            weights_of[str(report.version)] = weights
            assert report.replayed_bytes >= 0.95 * (report.replayed_bytes + report.reloaded_bytes)
    answers = [*traffic.answers, request()]

    assert {answer.version for _, answer in answers} == set(weights_of)
    for prompt, answer in answers:
        reference = references[weights_of[answer.version]]
        assert len(answer.tokens) == new_tokens
        assert models.logprob_error(reference, prompt, answer.tokens, answer.logprobs) <= subject.tolerance
    prompt, last = answers[-1]
    assert models.logprob_error(references["b"], prompt, last.tokens, last.logprobs) > 10 * subject.tolerance
