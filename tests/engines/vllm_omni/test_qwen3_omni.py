"""Qwen3-Omni's thinker."""

import pytest

from tests.conformance import SharedEngine, WeightTests, refusal
from tests.engines.vllm_omni.thinker import attached_thinker


class TestQwenThinker(SharedEngine):
    test_verify = WeightTests.test_verify_names_what_differs

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        lora = {"omnictl": {"enable_lora": True}}
        with attached_thinker(tmp_path_factory.mktemp("omni"), additional_config=lora) as subject:
            yield subject

    def test_every_way_of_updating_equals_a_cold_start(self, subject, fleet):
        subject.assert_follows(fleet)

    def test_an_adapter_is_refused_with_the_way_out(self, subject, fleet):
        model = subject.peft_model("b", "x")
        with refusal("UNIMPLEMENTED", "merge=True"):
            fleet.add_lora("policy", model)
        fleet.update_weights(model, merge=True)
        subject.check("b", "x")
