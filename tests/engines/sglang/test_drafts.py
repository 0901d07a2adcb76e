"""Speculative decoding, with SGLang's Triton kernels in the interpreter."""

import pytest
import torch
from safetensors.torch import save_file

from tests import models
from tests.conformance import SharedEngine, refusal
from tests.engines.sglang.subject import FORK, completion, server

DRAFT = {
    "env": {"TRITON_INTERPRET": "1", **FORK},
    "attention_backend": "triton",
    "skip_server_warmup": True,
    "enable_lora": False,
    "lora_target_modules": None,
    "speculative_num_steps": 1,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 2,
}


def with_draft(folder, algorithm, path):
    subject = server(folder, speculative_algorithm=algorithm, speculative_draft_model_path=path, **DRAFT)
    subject.prompt = subject.prompt[:12]  # The interpreter is slow.
    return subject


class TestCopyOfTheTarget(SharedEngine):
    @staticmethod
    def launch(folder):
        return with_draft(folder, "STANDALONE", models.checkpoint("llama", "a"))

    def check(self, subject, fleet, weights):
        """A stale draft would guess next to none of the target's tokens."""
        reply = subject.post(8)
        assert subject.matches(completion(reply), weights)
        assert reply["meta_info"]["spec_accept_rate"] >= 0.25
        [held] = fleet.call("draft_weights", args=(["model.norm.weight"],))
        assert held.value == [subject.tensors(weights)["model.norm.weight"].tolist()]

    def test_a_draft_is_updated_with_its_target(self, subject, fleet):
        for weights in "ba":
            fleet.update_weights(subject.tensors(weights))
            self.check(subject, fleet, weights)

    def test_an_engine_without_lora_names_the_flags_to_start_it_with(self, subject, fleet):
        with refusal("UNIMPLEMENTED", "--enable-lora", "--max-lora-rank", "--lora-target-modules"):
            fleet.add_lora("policy", subject.peft_model("a", "x"))
        self.check(subject, fleet, "a")

    @pytest.mark.parametrize("level", [1, 2])
    def test_a_draft_survives_sleep(self, subject, fleet, level):
        fleet.sleep(level=level)
        fleet.wake(tags=["weights"])
        if level == 2:
            fleet.update_weights(subject.tensors("a"))
        fleet.wake()
        self.check(subject, fleet, "a")


def eagle(weights):
    """One layer and its input projection. As in EAGLE's own checkpoints, the embedding is there though it is shared."""
    tensors = {
        name.removeprefix("model."): tensor
        for name, tensor in models.tensors("llama", weights).items()
        if "embed_tokens" in name or (".0." in name and "input_layernorm" not in name)
    }
    generator = torch.Generator().manual_seed("ab".index(weights))
    tensors["fc.weight"] = torch.randn(128, 256, generator=generator) * 0.1
    tensors["fc.bias"] = torch.randn(128, generator=generator) * 0.1
    return tensors


def save_eagle(folder):
    config = models.config("llama")
    config.update({"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1})
    config.save_pretrained(folder)
    save_file(eagle("a"), folder / "model.safetensors")


def draft_holds(fleet, weights):
    [held] = fleet.call("draft_weights", args=(["model.fc.bias", "model.layers.0.post_attention_layernorm.weight"],))
    return held.value == [
        eagle(weights)[name].tolist() for name in ("fc.bias", "layers.0.post_attention_layernorm.weight")
    ]


class TestEagle(SharedEngine):
    @staticmethod
    def launch(folder):
        return with_draft(folder, "EAGLE", models.cached("eagle", save_eagle, __file__))

    def test_the_draft_is_a_component_and_neither_model_changes_the_other(self, subject, fleet):
        fleet.update_weights(subject.tensors("b"))
        assert draft_holds(fleet, "a")
        for weights in "ba":
            fleet.update_weights(eagle(weights), component="draft")
            assert draft_holds(fleet, weights)
            assert fleet.verify(eagle(weights), component="draft").ok
        subject.check("b")
        with refusal("MISSING_TENSOR", "draft.fc.weight"):
            fleet.update_weights({key: one for key, one in eagle("b").items() if key != "fc.weight"}, component="draft")

    def test_a_level_two_sleep_keeps_the_updated_draft(self, subject, fleet):
        fleet.update_weights(eagle("b"), component="draft")
        fleet.sleep(level=2)
        fleet.wake()
        fleet.update_weights(subject.tensors("a"))
        assert draft_holds(fleet, "b")
        assert fleet.verify(eagle("b"), component="draft").ok
        subject.check("a")
