"""One pipeline, attached: a thinker and a talker that share a checkpoint, then diffusion in two more processes."""

from pathlib import Path

import pytest
import torch

import omnictl
from tests import models
from tests.conformance import (
    AdapterTests,
    CallTests,
    SharedEngine,
    ShortConformance,
    ShutdownTests,
    SleepTests,
    WeightTests,
    refusal,
)
from tests.conformance.subject import Completion
from tests.engines.vllm_omni import checkpoints
from tests.engines.vllm_omni.host import STEPS, Host
from tests.engines.vllm_omni.subject import LastStage, Thinker, attached


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    lora = {"enable_lora": True, "max_lora_rank": models.MAX_RANK, "max_loras": 2}
    options = {"deploy_config": str(Path(__file__).with_name("stages.yaml")), "additional_config": {"omnictl": lora}}
    with attached(
        Thinker, tmp_path_factory.mktemp("omni"), checkpoints.stages(), enable_sleep_mode=True, **options
    ) as engine:
        yield engine


class TestDiffusionStage(SharedEngine):
    """Omni's multiprocess executor. A request for an image goes through every stage, so these are few."""

    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them
    test_bad_adapters = AdapterTests.test_a_bad_adapter_is_refused_by_name_and_the_old_one_stays
    test_streams = WeightTests.test_a_streamed_update_equals_a_cold_load
    test_verify = WeightTests.test_verify_names_what_differs
    test_sleep = SleepTests.test_the_colocated_cycle

    @pytest.fixture(scope="class")
    def subject(self, thinker):
        return LastStage(thinker.address, thinker.process)


class TestWholePipeline(SharedEngine):
    @pytest.fixture(scope="class")
    def subject(self, thinker):
        return thinker

    def check(self, subject, thinker, talker, painter, adapter=None):
        """Each of the three is the weights, or the weights and the adapter, that one request must meet there."""
        outputs = subject.process.run(Host.through_stages, subject.prompt, (4, 4), adapter, STEPS)
        assert subject.matches(Completion(*outputs[0]), *thinker)
        assert subject.matches(Completion(*outputs[1]), *talker)
        assert LastStage(subject.address, subject.process).matches((STEPS, outputs[2]), *painter)

    def test_a_component_reaches_its_own_stage_alone(self, subject, fleet):
        self.check(subject, "a", "b", "a")
        fleet.update_weights(models.model("llama", "a"), component="talker")
        self.check(subject, "a", "a", "a")
        fleet.update_weights(checkpoints.transformer("qwen", "b"), component="transformer")
        self.check(subject, "a", "a", "b")
        subject.send_other_components(fleet.client)

    def test_the_shared_checkpoint_updates_both_of_its_stages(self, subject, fleet):
        swapped = {
            f"{stage}.{name}": tensor
            for stage, weights in (("thinker", "b"), ("talker", "a"))
            for name, tensor in models.tensors("llama", weights).items()
        }
        with refusal("UNKNOWN_TENSOR", "tinker.lm_head.weight"):
            fleet.client.update_weights({**swapped, "tinker.lm_head.weight": torch.ones(1)}, partial=True)
        with refusal("MISSING_TENSOR", "text_encoder."):
            fleet.client.update_weights(swapped)
        self.check(subject, "a", "b", "a")
        fleet.client.update_weights(swapped, partial=True)
        self.check(subject, "b", "a", "a")
        fleet.client.update_weights(omnictl.OnEngine(str(checkpoints.stages() / "language")), partial=True)
        self.check(subject, "a", "b", "a")

    def test_an_adapter_reaches_a_later_stage_and_the_others_run_their_base(self, subject, fleet):
        fleet.add_lora("voice", models.peft_model("llama", "b", "x"), component="talker")
        self.check(subject, "a", "bx", "a", adapter="voice")
        self.check(subject, "a", "b", "a")


class TestThinker(ShortConformance, CallTests, ShutdownTests):
    """Last, because it ends the engine."""

    test_tags = SleepTests.test_each_tag_sleeps_alone
    test_removed = AdapterTests.test_a_running_request_keeps_a_removed_adapter

    @pytest.fixture(scope="class")
    def subject(self, thinker):
        return thinker
