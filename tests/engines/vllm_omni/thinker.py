"""The thinker of a tiny Qwen3-Omni, a multimodal MoE, in the model class and the pipeline that Omni ships."""

import json
import shutil

from tests import models
from tests.conformance import Completion, LanguageSubject
from tests.conformance.families import assert_every_way_equals_a_cold_start
from tests.engines.sglang_omni import qwen
from tests.engines.vllm_omni.host import Host
from tests.engines.vllm_omni.subject import AUTOREGRESSIVE, asking, attached


class QwenThinker(qwen.ThinkerSubject, LanguageSubject):
    lacks = frozenset({"lora"})
    labels = False
    replayed_share = 0.5
    prompt = [token for token in models.PROMPT if token not in qwen.IDS.values()]  # noqa: RUF012

    def generate(self, prompt, tokens, adapter):
        return Completion(*asking(self.process, Host.write, {"prompt_token_ids": prompt}, tokens))

    def expected(self, weights, adapter=None):
        return qwen.peft_model(weights, adapter) if adapter else qwen.thinker(weights)

    def assert_follows(self, fleet, device="cpu"):
        """Weights "a" are judged by this engine's cold start, and "b" by transformers."""
        cold = {"a": self.check("a")[:2]}
        fleet.update_weights(self.tensors("b"))
        cold["b"] = self.check("b")[:2]
        assert_every_way_equals_a_cold_start(self, fleet, lambda: self.answer()[:2], cold, device)


def attached_thinker(folder, weights="a", **options):
    model = shutil.copytree(qwen.checkpoint(weights), folder / "model")
    config = json.loads((model / "config.json").read_text())
    config["thinker_config"]["vision_config"] |= {"image_size": 16, "apply_vit_abs_pos_embed": True}
    config["talker_config"]["accept_hidden_layer"] = 1
    # The thinker embeds these at every step, and their defaults lie outside the tiny vocabulary.
    config |= {f"tts_{name}_token_id": 0 for name in ("bos", "eos", "pad")}
    (model / "config.json").write_text(json.dumps({**config, "enable_audio_output": False}))
    defaults = {**AUTOREGRESSIVE, "skip_mm_profiling": True, "enable_sleep_mode": True, "enable_prefix_caching": False}
    return attached(QwenThinker, folder, model, **{**defaults, **options})
