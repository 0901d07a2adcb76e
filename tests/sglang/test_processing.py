"""Models that are processed after loading: a repacking quantisation, experts, and MLA."""

import pytest

import omnictl
from tests.conformance import AdapterTests, SleepTests, WeightTests, eventually
from tests.conformance.base import assert_not_serving, listens
from tests.sglang.subject import ADAPTERS, CPU, environment, launch, start


class TestRepacked(WeightTests, AdapterTests, SleepTests):
    """`--quantization repack` replaces its weights as online fp8 does, on which SGLang's own update kills it."""

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("sglang")
        options = {**CPU, **ADAPTERS, "quantization": "repack"}
        subject = launch(folder, "llama", options, env=environment(folder), ours=["--wait-for-weights"])
        subject.repacks, subject.replayed_share = True, 0.1
        with subject.process, omnictl.connect(subject.address) as fleet:
            subject.process.wait_until(lambda: listens(subject.address) and subject.status().workers)
            assert_not_serving(subject)
            eventually(lambda: "start" not in subject.status().not_ready, "the workers to start")
            fleet.update_weights(subject.tensors("a"))
            yield subject

    def test_repacked_layers_are_reloaded_every_time_and_whole_layers_may_come_alone(self, subject, fleet):
        tensors = subject.tensors("b")
        attention = {name: tensor for name, tensor in tensors.items() if ".self_attn." in name}
        for _ in range(2):
            report = fleet.update_weights(attention, partial=True)
            assert report.replayed_bytes == 0
        fleet.update_weights({name: tensors[name] for name in tensors.keys() - attention.keys()}, partial=True)
        subject.check("b")


class TestExperts(WeightTests, SleepTests):
    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        with start(tmp_path_factory.mktemp("sglang"), "moe", enable_lora=False, lora_target_modules=None) as subject:
            yield subject
