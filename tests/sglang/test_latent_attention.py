"""DeepSeek-V3, whose loader joins two tensors and derives more. The test platform has no kernels to run it with."""

import omnictl
from tests.conformance import refusal
from tests.sglang.subject import FORK, server
from tests.vllm import architectures


class TestDeepseek:
    @staticmethod
    def launch(folder):
        options = {"enable_lora": False, "max_lora_rank": None, "lora_target_modules": None, "skip_server_warmup": True}
        return server(folder, env=FORK, context_length=256, model_path=architectures.deepseek("a"), **options)

    def test_a_stream_whose_buckets_cut_its_tensors_equals_a_cold_start(self, subject):
        with omnictl.connect(subject.address) as fleet:
            [cold] = (result.value for result in fleet.call("checksums"))
            assert any(name.endswith("w_kc") for name in cold)
            held = {}
            for weights in "ba":
                tensors = architectures.tensors(architectures.deepseek(weights))
                fleet.update_weights(iter(tensors.items()), max_staging_bytes=64 << 10)
                [held[weights]] = (result.value for result in fleet.call("checksums"))
        assert [name for name in cold if held["b"][name] == cold[name]] == []
        assert held["a"] == cold

    def test_one_half_of_a_joined_weight_is_refused(self, subject):
        tensors = architectures.tensors(architectures.deepseek("b"))
        name = "model.layers.0.self_attn.q_a_proj.weight"
        del tensors[name]
        with omnictl.connect(subject.address) as fleet:
            for partial in (False, True):
                with refusal("MISSING_TENSOR", name):
                    fleet.update_weights(tensors, partial=partial)
