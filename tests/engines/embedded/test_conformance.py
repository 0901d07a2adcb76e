import pytest

import omnictl
from tests import models
from tests.conformance import Conformance, WeightTests, refusal
from tests.conformance.adapters import AdapterTests
from tests.conformance.sleep import SleepTests
from tests.engines.embedded.subject import start


def generate(subject, prompt, **options):
    with omnictl.connect(subject.address) as engine:
        return engine.call("generate", args=(prompt,), kwargs=options)[0].value


class TestTiedLlama(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        with start(tmp_path_factory.mktemp("engine"), "tied") as subject:
            yield subject

    def test_a_tied_model_updates_its_head_with_or_without_it(self, subject, fleet):
        tensors = subject.tensors("b")
        fleet.update_weights({**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"]})
        subject.check("b")
        fleet.update_weights(subject.tensors("a"))
        subject.check("a")

    def test_text_and_messages_go_through_the_chat_template(self, subject, fleet):
        from_ids = generate(subject, [5, 6, 7, 1], max_new_tokens=3)
        assert from_ids["text"] == models.text(from_ids["tokens"])
        assert generate(subject, "t5 t6 t7", max_new_tokens=3) == from_ids
        assert generate(subject, [{"role": "user", "content": "t5 t6 t7"}], max_new_tokens=3) == from_ids

    def test_sampling_follows_its_seed(self, subject, fleet):
        first, other, again = (generate(subject, [5], max_new_tokens=8, temperature=1, seed=seed) for seed in (1, 2, 1))
        assert first == again != other

    @pytest.mark.parametrize(
        ("prompt", "options"),
        [
            ([], {}),
            ([models.VOCABULARY], {}),
            (7, {}),
            ([5], {"max_new_tokens": 0}),
            ([5], {"max_new_tokens": 10**6}),
            ([5], {"temperature": -1}),
        ],
    )
    def test_a_bad_request_to_generate_is_refused(self, subject, fleet, prompt, options):
        with refusal("INVALID_ARGUMENT"):
            generate(subject, prompt, **options)


class TestMoe(WeightTests, AdapterTests, SleepTests):
    """transformers packs the experts that the checkpoint holds one by one."""

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        with start(tmp_path_factory.mktemp("engine"), "moe") as subject:
            subject.fused_part = "experts.1.up_proj"
            yield subject
