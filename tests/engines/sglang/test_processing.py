"""A mixture of experts whose attention is repacked after loading, started with --wait-for-weights."""

import pytest

import omnictl
from tests import models
from tests.conformance import AdapterTests, SleepTests, WeightTests
from tests.conformance.base import assert_not_serving, listens
from tests.engines.sglang.mistakes import MistakeTests
from tests.engines.sglang.subject import FORK, server


class TestRepacked(WeightTests, MistakeTests):
    """`--quantization repack` replaces its weights as online fp8 does, on which SGLang's own update kills it."""

    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them
    test_level_one = SleepTests.test_level_one_keeps_the_updated_weights_and_the_adapters
    test_level_two = SleepTests.test_the_colocated_cycle

    @staticmethod
    def launch(folder):
        options = {"quantization": "repack", "lora_target_modules": models.ATTENTION}
        return server(folder, "moe", cold=True, env=FORK, ours=["--wait-for-weights"], **options)

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, started):
        started.repacks, started.replayed_share = True, 0.7
        started.process.wait_until(lambda: listens(started.address) and started.status().started)
        assert_not_serving(started)
        with omnictl.connect(started.address) as fleet:
            fleet.update_weights(started.tensors("a"))
        return started

    def test_repacked_layers_are_reloaded_every_time_and_may_come_alone(self, subject, fleet):
        tensors = subject.tensors("b")
        attention = {name: tensors.pop(name) for name in list(tensors) if ".self_attn." in name and "_proj" in name}
        for _ in range(2):
            assert fleet.update_weights(attention, partial=True).replayed_bytes == 0
        assert fleet.update_weights(tensors, partial=True).reloaded_bytes == 0
        subject.check("b")
