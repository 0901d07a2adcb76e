"""Speculative decoding, with SGLang's Triton kernels in the interpreter. The draft starts as a copy of the target."""

import pytest

from tests import models
from tests.conformance import SharedEngine
from tests.sglang.subject import completion, server

DRAFT = {
    "speculative_algorithm": "STANDALONE",
    "speculative_num_steps": 1,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 2,
}


class TestDraft(SharedEngine):
    @staticmethod
    def launch(folder):
        return server(
            folder,
            env={"TRITON_INTERPRET": "1"},
            attention_backend="triton",
            skip_server_warmup=True,
            enable_lora=False,
            lora_target_modules=None,
            speculative_draft_model_path=models.checkpoint("llama", "a"),
            **DRAFT,
        )

    def check(self, subject, weights):
        """A stale draft would guess next to none of the target's tokens."""
        reply = subject.post(8)
        assert subject.matches(completion(reply), weights)
        assert reply["meta_info"]["spec_accept_rate"] >= 0.5

    def test_a_draft_is_updated_with_its_target(self, subject, fleet):
        for weights in "bab":
            fleet.update_weights(subject.tensors(weights))
            self.check(subject, weights)

    @pytest.mark.parametrize("level", [1, 2])
    def test_a_draft_survives_sleep(self, subject, fleet, level):
        fleet.sleep(level=level)
        fleet.wake(tags=["weights"])
        if level == 2:
            fleet.update_weights(subject.tensors("a"))
        fleet.wake()
        self.check(subject, "a")
