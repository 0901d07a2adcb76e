"""What a new user gets wrong with a running server, SGLang's or sglang-omni's. Each message says what to do."""

from urllib.parse import urlsplit

import pytest
from peft import LoraConfig

import omnictl
from tests import models
from tests.conformance import SharedEngine, refusal


def wider_model():
    from transformers import AutoModelForCausalLM

    config = models.config("llama")
    config.hidden_size *= 2
    return AutoModelForCausalLM.from_config(config)


def other_family():
    from transformers import GPT2Config, GPT2Model

    return GPT2Model(GPT2Config(vocab_size=models.VOCABULARY, n_embd=32, n_layer=1, n_head=2))


def adapter(model, targets, rank=2):
    return models.with_adapter(model, LoraConfig(r=rank, target_modules=targets), seed=0)


class MistakeTests(SharedEngine):
    """For an engine that was started with no LoRA layer on its head."""

    #: How the user gives a setting: a format for its name with dashes, and with underscores.
    spelling = "--{dashes}"

    def spelt(self, name):
        return self.spelling.format(dashes=name.replace("_", "-"), underscores=name)

    def test_the_http_port_is_not_omnictls(self, subject):
        """It answers the same in an engine that was started without omnictl."""
        with refusal("UNREACHABLE", "HTTP port"), omnictl.connect(urlsplit(subject.url).netloc) as fleet:
            fleet.update_weights(subject.tensors("b"))
        subject.check("a")

    @pytest.mark.parametrize(("model", "reason"), [(wider_model, "SHAPE_MISMATCH"), (other_family, "UNKNOWN_TENSOR")])
    def test_another_model_is_refused_as_such(self, subject, fleet, model, reason):
        with refusal(reason, "same model"):
            fleet.update_weights(model())
        subject.check("a")

    def test_another_models_adapter_is_refused_as_such(self, subject, fleet):
        with refusal("BAD_ADAPTER", "q_proj", "the adapter is for this model"):
            fleet.add_lora("policy", adapter(wider_model(), ["q_proj"]))

    def test_too_high_a_rank_names_the_setting_and_the_value_to_give_it(self, subject, fleet):
        rank = models.MAX_RANK + 1
        with refusal("BAD_ADAPTER", "q_proj", f"raise {self.spelt('max_lora_rank')} to {rank}"):
            fleet.add_lora("policy", adapter(subject.module("a"), ["q_proj"], rank))
        subject.check("a")

    def test_a_module_without_a_lora_layer_names_the_setting(self, subject, fleet):
        with refusal("BAD_ADAPTER", "lm_head", f"add the others to {self.spelt('lora_target_modules')}"):
            fleet.add_lora("policy", adapter(subject.module("a"), ["q_proj", "lm_head"]))
        assert not subject.status().loras
        subject.check("a")
