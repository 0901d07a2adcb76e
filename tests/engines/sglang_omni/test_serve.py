"""`omnictl launch` on the Qwen3-Omni text pipeline as it ships: a MoE thinker, and its towers in other stages."""

import pytest
import torch

import omnictl
from tests import models
from tests.conformance import Aborted, Conformance, HttpTests, Refused, eventually, http, refusal
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.engines.sglang_omni import qwen
from tests.engines.sglang_omni.subject import completion, launched

THINKER = 4


def chat(subject, tokens=12, **fields):
    """With no log-probabilities, so the thinker decodes asynchronously."""
    messages = [{"role": "user", "content": models.text(qwen.PROMPT[:20])}]
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "modalities": ["text"], **fields}
    return http(f"{subject.url}/v1/chat/completions", body)["choices"][0]["message"]["content"]


def assert_chat_is(text, model):
    prompt, tokens = [*qwen.PROMPT[:20], 1], [int(word[1:]) for word in text.split()]
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert tokens and (logits.max(-1).values - logits[range(len(tokens)), tokens]).max() < 5e-3


class TestThinker(Conformance, HttpTests):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        with launched(tmp_path_factory.mktemp("omni")) as subject:
            yield subject

    def test_only_stages_that_hold_weights_are_workers_though_all_report_success(self, subject, fleet):
        components = {worker.rank.stage: list(worker.components) for worker in subject.status().workers}
        assert components == {1: ["thinker.visual"], 2: ["thinker.audio_tower"], THINKER: ["thinker"]}
        kinds = [result.value for result in fleet.call("kind")]
        assert kinds == ["SimpleScheduler", "SimpleScheduler", "OmniScheduler"]

    def test_a_name_is_unknown_only_if_no_stage_takes_it(self, subject, fleet):
        whole = {f"thinker.{name}": tensor for name, tensor in subject.tensors("b").items()}
        for name in ("talker.codec_head.weight", "thinker.visual.nothing.weight"):
            with refusal("UNKNOWN_TENSOR", name):
                fleet.client.update_weights({**whole, name: torch.ones(4, 4)})
        with refusal("UNKNOWN_COMPONENT", "talker"):
            fleet.update_weights({"codec_head.weight": torch.ones(4, 4)}, component="talker")
        subject.check("a")
        fleet.client.update_weights(whole)
        subject.check("b")

    def test_the_component_picks_the_thinker_out_of_the_whole_checkpoint(self, subject, fleet):
        fleet.update_weights(omnictl.OnEngine(str(qwen.checkpoint("b"))))
        subject.check("b")
        fleet.update_weights(str(qwen.checkpoint("a")))
        subject.check("a")

    def test_packed_experts_land_in_their_own_slots(self, subject, fleet):
        """The thinker's loader takes packed experts too, but transposed, and these are square."""
        fleet.update_weights(subject.module("b").state_dict())
        subject.check("b")

    @pytest.mark.parametrize("tower", ["visual", "audio_tower"])
    def test_a_tower_is_updated_alone_and_its_cached_outputs_go(self, subject, fleet, tower):
        subject.check("a")
        mixed = subject.module("a")
        setattr(mixed, tower, getattr(subject.module("b"), tower))
        fleet.update_weights(getattr(mixed, tower).state_dict(), component=f"thinker.{tower}")
        answer = subject.answer()
        assert subject.distance(answer, qwen.with_media(mixed)) <= subject.tolerance
        assert not subject.matches(answer, "a")

    def test_the_language_model_alone_needs_partial(self, subject, fleet):
        text = {name: one for name, one in subject.tensors("b").items() if name.startswith(("model.", "lm_head."))}
        with refusal("MISSING_TENSOR", "audio_tower"):
            fleet.update_weights(text)
        fleet.update_weights(text, partial=True)
        assert_chat_is(chat(subject), subject.module("b"))

    def test_an_update_right_after_a_result_leaves_no_stale_cache(self, subject, fleet):
        sources = {weights: subject.tensors(weights) for weights in "ab"}
        answers = []
        for weights in "ba" * 3:
            fleet.update_weights(sources[weights])
            answers.append((subject.answer(), weights))
        assert all(subject.matches(answer, weights) for answer, weights in answers)

    def test_updates_meet_async_decode_with_a_step_in_flight(self, subject, fleet):
        request = in_background(chat, subject, 60)
        eventually(lambda: subject.status().running_requests or request.done(), "the request to start")
        tensors = subject.tensors("a")
        for _ in range(3):
            fleet.update_weights(tensors, in_flight="keep")
        assert_chat_is(request.result(DEADLINE), subject.module("a"))

    def test_a_request_names_an_adapter_in_each_of_these_ways(self, subject, fleet):
        model = subject.peft_model("a", "x")
        fleet.add_lora("policy", model)
        assert [card["id"] for card in http(f"{subject.url}/v1/models")["data"]] == ["base", "policy"]
        for fields in ({"model": "base:policy"}, {"model": "policy"}, {"metadata": {"lora_path": "policy"}}):
            assert subject.matches(completion(subject.post(**fields)["meta_info"]), "a", "x")
        for fields in ({"model": "base"}, {"model": "anything"}, {"metadata": {"omnictl": "0 1"}}):
            assert subject.matches(completion(subject.post(**fields)["meta_info"]), "a")
        assert_chat_is(chat(subject, model="base:policy"), model)
        assert_chat_is(chat(subject, lora_path="policy"), model)

        fleet.remove_lora("policy")
        for fields, status in [
            ({"model": "policy"}, 404),
            ({"model": "base:policy", "stream": True}, 404),
            ({"lora_path": ["policy"]}, 400),
        ]:
            with pytest.raises(Refused) as caught:
                chat(subject, **fields)
            assert caught.value.status == status
        with pytest.raises(Refused, match=r"404.*no adapter named"):
            subject.post(metadata={"lora_path": "policy"})

    def test_an_adapter_outlives_an_aborted_request_that_the_scheduler_still_holds(self, subject, fleet):
        model = subject.peft_model("a", "x")
        fleet.add_lora("policy", model)
        request = in_background(subject.generate, subject.prompt, 800, "policy")
        eventually(lambda: subject.status().running_requests, "the request to start")
        fleet.pause(in_flight="keep")
        fleet.add_lora("policy", model, in_flight="abort")
        fleet.resume()
        with pytest.raises(Aborted):
            request.result(DEADLINE)
        subject.check("a", "x", "policy")
        fleet.remove_lora("policy")
        eventually(lambda: fleet.call("adapters_held", stages=[THINKER])[0].value == 0, "the adapters to be freed")

    def test_an_adapter_for_a_tower_is_refused(self, subject, fleet):
        from peft import LoraConfig

        model = models.with_adapter(subject.module("a"), LoraConfig(r=2, target_modules=r"visual\..*qkv"), seed=0)
        with pytest.raises(omnictl.Error, match="no LoRA layers"):
            fleet.add_lora("policy", model)
        assert not subject.status().loras
        subject.check("a")

    def test_the_engines_own_control_routes_pass_the_replica(self, subject, fleet):
        request = in_background(subject.slow_answer)
        eventually(lambda: subject.status().running_requests or request.done(), "the request to start")
        with pytest.raises(Refused, match=r"409.*omnictl verify"):
            http(f"{subject.url}/weights_checker", {"action": "reset_tensors"})
        # Its own reload reaches only the stage with the language model.
        old, new = subject.tensors("a"), subject.tensors("b")
        reload = {"model_path": str(qwen.checkpoint("b")), "weight_version": "step-7"}
        http(f"{subject.url}/update_weights_from_disk", reload)
        assert subject.matches(request.result(DEADLINE), "a")
        assert (subject.answer().version, fleet.history()[-1].label) == ("step-7", "step-7")
        assert fleet.verify({name: (old if "tower" in name or "visual" in name else new)[name] for name in old}).ok
        http(f"{subject.url}/pause_generation", {"mode": "abort"})
        assert subject.status().paused
        http(f"{subject.url}/continue_generation", {})
        version = fleet.update_weights(subject.tensors("b")).version
        assert http(f"{subject.url}/model_info")["weight_version"] == str(version)
