"""`omnictl.attach` on a pipeline of two models: a tied Llama, then a quantised one on two ranks."""

import json

import pytest

import omnictl
from tests import models
from tests.conformance import Aborted, AdapterTests, CallTests, Refused, ServingTests, WeightTests, eventually, refusal
from tests.conformance.base import in_background, listens
from tests.conformance.process import DEADLINE
from tests.engines.sglang.mistakes import MistakeTests
from tests.engines.sglang_omni.subject import attached, completion

SCOUT, POLICY = 1, 2


def assert_scout_is(subject, weights, **fields):
    answer = completion({"output_token_logprobs": json.loads(subject.post(**fields)["text"])})
    assert subject.distance(answer, models.reference("tied", weights)) <= subject.tolerance


class TestAttached(ServingTests, CallTests, MistakeTests):
    test_streams = WeightTests.test_a_streamed_update_equals_a_cold_load
    test_parts = WeightTests.test_part_of_a_fused_layer_leaves_the_rest_alone
    test_rollback = WeightTests.test_rollback_returns_to_the_kept_weights
    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them
    test_evictions = AdapterTests.test_more_adapters_than_the_engine_has_slots

    spelling = "{underscores} in the engine section of the stage policy"

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        with attached(tmp_path_factory.mktemp("omni")) as subject:
            yield subject

    def test_a_component_changes_its_own_stage_though_both_have_the_same_names(self, subject, fleet):
        fleet.update_weights(models.model("tied", "b"), component="scout")
        assert_scout_is(subject, "b")
        subject.check("a")
        fleet.update_weights(models.model("tied", "a"), component="scout")
        fleet.update_weights(subject.tensors("b"))
        assert_scout_is(subject, "a")
        subject.check("b")
        with refusal("UNKNOWN_TENSOR"):
            fleet.client.update_weights(subject.tensors("a"))

    def test_an_adapter_is_for_one_stage_and_a_stage_without_lora_layers_says_so(self, subject, fleet):
        with refusal("UNIMPLEMENTED", "enable_lora", "scout"):
            fleet.add_lora("policy", models.peft_model("tied", "a", "x"), component="scout")
        with refusal("BAD_ADAPTER", "component"):
            fleet.client.add_lora("policy", subject.peft_model("a", "x"))
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert_scout_is(subject, "a", lora_path="policy")
        reply = subject.host("submit", prompt=subject.prompt, metadata={"lora_path": "policy"})
        assert subject.matches(completion(reply), "a", "x")

    def test_post_load_processing_runs_once_for_each_update(self, subject, fleet):
        for _ in range(2):
            assert fleet.update_weights(subject.tensors("b")).reloaded_bytes
            subject.check("b")

    def test_a_request_that_the_coordinator_refuses_leaves_the_gate(self, subject, fleet):
        assert subject.host("submit_twice", prompt=subject.prompt) == ["dict", "ValueError"]
        assert subject.status().running_requests == 0

    def test_an_abort_that_meets_the_end_of_its_request_does_no_harm(self, subject, fleet, tmp_path):
        fleet.call("await_abort_before_freeing", args=(str(tmp_path),), stages=[SCOUT])
        request = in_background(subject.answer)
        eventually((tmp_path / "entered").exists, "the request to end in the first stage")
        fleet.pause(in_flight="abort")
        with pytest.raises(Aborted):
            request.result(DEADLINE)
        fleet.resume()
        assert_scout_is(subject, "a")
        subject.check("a")

    def test_a_session_counts_as_one_request(self, subject, fleet):
        subject.host("open_session")
        update = in_background(fleet.update_weights, subject.tensors("b"))
        eventually(lambda: subject.status().active_update_id, "the update to begin")
        subject.host("close_session")
        update.result(DEADLINE)
        subject.host("open_session")
        fleet.update_weights(subject.tensors("a"), in_flight="keep")
        assert subject.status().running_requests == subject.host("sessions") == 1
        fleet.update_weights(subject.tensors("b"), in_flight="abort")
        assert subject.status().running_requests == subject.host("sessions") == 0
        subject.check("b")

    def test_other_admin_actions_still_reach_the_stages(self, subject, fleet):
        results = subject.host("admin", action="model_info")["results"]
        assert {one["stage"]: one["data"].get("tp_size") for one in results} == {"entry": None, "scout": 1, "policy": 2}
        with pytest.raises(Refused, match="omnictl verify"):
            subject.host("admin", action="weights_checker")

    def test_attaching_to_a_started_pipeline_says_when_to_attach(self, subject, fleet):
        with pytest.raises(Refused, match=r"before `await runner.start\(\)`"):
            subject.host("attach")
        subject.check("a")

    @pytest.mark.ends_engine
    def test_closing_hands_the_engine_back(self, subject):
        addresses = [subject.address, *(worker.address for worker in subject.status().workers)]
        with omnictl.connect(subject.address) as fleet:
            fleet.update_weights(subject.tensors("b"), component="policy")
        subject.host("detach")
        for address in addresses:
            eventually(lambda address=address: not listens(address), f"{address} to close")
        subject.check("b")
        assert subject.host("admin", action="continue_generation")["success"]


def test_a_scheduler_that_crashes_under_an_update_ends_the_pipeline(tmp_path):
    """A first rank is the hardest case, since its stage also waits for the other ranks' answers."""
    with attached(tmp_path) as subject, omnictl.connect(subject.address, timeout=DEADLINE) as fleet:
        workers = subject.status().workers
        fleet.call("crash_before_the_next_message", stages=[POLICY], ranks=[0])
        with refusal("WORKER_LOST"):
            fleet.update_weights(subject.tensors("b"), component="policy")
        for worker in workers:
            eventually(lambda worker=worker: not listens(worker.address), f"{worker.address} to close")
        assert "told to crash" in subject.process.log.read_text()
