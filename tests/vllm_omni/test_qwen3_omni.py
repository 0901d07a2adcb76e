"""The thinker of a tiny Qwen3-Omni, a multimodal MoE, in the model class and the pipeline that Omni ships."""

import json
import shutil

import pytest

from tests import models
from tests.conformance import Completion, LanguageSubject, WeightTests, refusal
from tests.sglang_omni import qwen
from tests.vllm_omni.host import Host
from tests.vllm_omni.subject import AUTOREGRESSIVE, asking, attached


class QwenThinker(LanguageSubject):
    component = "thinker"
    lacks = frozenset({"lora", "sleep"})
    labels = False
    replayed_share = 0.5
    prompt = [token for token in models.PROMPT if token not in qwen.IDS.values()]  # noqa: RUF012

    def generate(self, prompt, tokens, adapter):
        return Completion(*asking(self.process, Host.write, {"prompt_token_ids": prompt}, tokens))

    def expected(self, weights, adapter=None):
        return qwen.peft_model(weights, adapter) if adapter else qwen.thinker(weights)

    def checkpoint(self, weights):
        return qwen.thinker_checkpoint(weights)

    def module(self, weights):
        return qwen.thinker(weights)

    def peft_model(self, weights, adapter):
        return qwen.peft_model(weights, adapter)


class TestQwenThinker(WeightTests):
    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("omni")
        model = shutil.copytree(qwen.checkpoint("a"), folder / "model")
        config = json.loads((model / "config.json").read_text())
        config["thinker_config"]["vision_config"] |= {"image_size": 16, "apply_vit_abs_pos_embed": True}
        config["talker_config"]["accept_hidden_layer"] = 1
        (model / "config.json").write_text(json.dumps({**config, "enable_audio_output": False}))
        options = {**AUTOREGRESSIVE, "skip_mm_profiling": True, "additional_config": {"omnictl": {"enable_lora": True}}}
        with attached(QwenThinker, folder, model, **options) as subject:
            yield subject

    def test_an_adapter_is_refused_with_the_way_out(self, subject, fleet):
        model = subject.peft_model("b", "x")
        with refusal("UNIMPLEMENTED", "merge=True"):
            fleet.add_lora("policy", model)
        fleet.update_weights(model, merge=True)
        subject.check("b", "x")
