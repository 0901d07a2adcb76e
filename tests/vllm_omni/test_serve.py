"""`omnictl launch -- vllm serve --omni`, asked over HTTP: Qwen-Image in the server's own process, and Llama."""

import pytest

from tests import models
from tests.conformance import AdapterTests, Conformance, Refused, http
from tests.vllm_omni import checkpoints, cold
from tests.vllm_omni.components import ComponentTests
from tests.vllm_omni.subject import AUTOREGRESSIVE, ServedPainter, ServedWriter, decoded, served


class TestDiffusionServer(Conformance, ComponentTests):
    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        model = checkpoints.pipeline("qwen", "a")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMNI_DIFFUSION_PROMPT_EMBED_CACHE", "1")
            with served(ServedPainter, tmp_path_factory.mktemp("omni"), model) as subject:
                yield subject

    def test_the_chat_route_takes_an_adapter_by_name_and_never_drops_it_in_silence(self, subject, fleet):
        def chat(name):
            fields = {"height": cold.SIZE, "width": cold.SIZE, "seed": cold.SEED, "num_inference_steps": cold.STEPS}
            messages = [{"role": "user", "content": cold.PROMPT}]
            body = {"messages": messages, "extra_body": {**fields, "lora": {"name": name}}}
            [part] = http(f"{subject.url}/v1/chat/completions", body)["choices"][0]["message"]["content"]
            return cold.STEPS, decoded(part["image_url"]["url"].partition(",")[2])

        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert subject.matches(chat("policy"), "a", "x")
        with pytest.raises(Refused) as caught:
            chat("misspelt")
        assert caught.value.status == 404

    def test_a_request_scales_an_adapter_for_itself_alone(self, subject, fleet):
        halved = subject.peft_model("a", "x")
        for name, parameter in halved.named_parameters():
            if "lora_B" in name:
                parameter.data /= 2
        fleet.add_lora("half", halved)
        for _ in range(2):
            image = subject.paint_with({"lora": {"name": "half", "scale": 2}, "num_inference_steps": cold.STEPS})
            assert subject.matches((cold.STEPS, image), "a", "x")
            assert not subject.matches(subject.answer("half"), "a", "x")

    def test_omnis_own_adapters_from_disk_work_beside_ours(self, subject, fleet, tmp_path):
        from peft import LoraConfig

        def theirs():
            lora = {"name": "theirs", "path": str(tmp_path), "int_id": 1}
            return cold.STEPS, subject.paint_with({"lora": lora, "num_inference_steps": cold.STEPS})

        config = LoraConfig(r=4, lora_alpha=16, target_modules=["to_q", "to_v"])
        model = models.with_adapter(subject.module("a"), config, seed=2, std=0.2)
        model.save_pretrained(tmp_path)
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        fleet.add_lora("copy", model)
        for _ in range(2):
            assert subject.distance(theirs(), dict([subject.answer("copy")])) <= subject.tolerance
            assert not subject.matches(theirs(), "a")
            subject.check("a", "x", "policy")

    def test_omnis_own_sleep_route_is_switched_off(self, subject, fleet):
        with pytest.raises(Refused, match=subject.address):
            http(f"{subject.url}/v1/omni/sleep", {"stage_ids": [0], "level": 2})
        subject.check("a")


class TestAutoregressiveServer(AdapterTests):
    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        options = {**AUTOREGRESSIVE, "enable_lora": True, "max_lora_rank": models.MAX_RANK, "max_loras": 2}
        flags = [f"--{key.replace('_', '-')}" + ("" if it is True else f"={it}") for key, it in options.items()]
        with served(ServedWriter, tmp_path_factory.mktemp("omni"), models.checkpoint("llama", "a"), *flags) as subject:
            yield subject
