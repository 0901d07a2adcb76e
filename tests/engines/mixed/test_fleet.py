"""One client drives vLLM, SGLang and the embedded engine, each from an environment of its own."""

import contextlib

import pytest
from peft import LoraConfig

import omnictl
from tests import models
from tests.conformance import Traffic, eventually, refusal
from tests.conformance.process import DEADLINE
from tests.conformance.subject import open_url

KIND = "llama"


@pytest.fixture
def fleet(engines):
    with omnictl.connect(*(engine.address for engine in engines), timeout=DEADLINE) as fleet:
        fleet.update_weights(models.tensors(KIND, "a"))
        yield fleet


def assert_agree(engines, version, weights, adapter=None):
    """Each engine gives what transformers and PEFT give, and what the others do."""
    first, *others = answers = [engine.check(weights, adapter, adapter and "policy") for engine in engines]
    assert [engine.label(answer) for engine, answer in zip(engines, answers, strict=True)] == [version] * 3
    for answer in others:
        assert answer.tokens == first.tokens
        assert answer.logprobs == pytest.approx(first.logprobs, abs=1e-3)


def test_one_update_reaches_all_three(engines, fleet):
    assert sorted(replica.engine for replica in fleet.status().replicas) == ["embedded", "sglang", "vllm"]
    for weights, source in [("b", models.model(KIND, "b")), ("a", omnictl.OnEngine(models.checkpoint(KIND, "a")))]:
        report = fleet.update_weights(source)
        assert len(report.replicas) == 3
        assert_agree(engines, report.version, weights)
        assert fleet.verify(models.model(KIND, weights)).ok

    # The engines fuse their layers differently, and the digests do not depend on that.
    first, *others = (
        {weight.spec.name: weight.digest for weight in held} for held in fleet.describe(digests=True).values()
    )
    assert first.keys() == models.tensors(KIND, "a").keys()
    assert others == [first, first]


def test_one_adapter_means_the_same_on_all_three_and_outlives_the_colocated_cycle(engines, fleet):
    version = fleet.status().replicas[0].version
    for adapter in "yx":
        fleet.add_lora("policy", models.peft_model(KIND, "a", adapter))
        assert_agree(engines, version, "a", adapter)
    fleet.sleep(level=2)
    fleet.wake(tags=["weights"])
    version = fleet.update_weights(models.model(KIND, "b")).version
    fleet.wake()
    assert_agree(engines, version, "b", "x")
    fleet.remove_lora("policy")
    assert [replica.loras for replica in fleet.status().replicas] == [[], [], []]
    assert_agree(engines, version, "b")


def test_each_engine_catches_up_from_the_other_two(engines, fleet):
    version = fleet.update_weights(models.model(KIND, "b")).version
    fleet.add_lora("policy", models.peft_model(KIND, "a", "x"))
    for engine in engines:
        with omnictl.connect(engine.address, timeout=DEADLINE) as stranger:
            stranger.add_lora("policy", models.peft_model(KIND, "a", "y"))
            stranger.update_weights(models.model(KIND, "a"))
        eventually(lambda: (status := engine.status()).header.version == version and status.ready, "it to catch up")  # noqa: B023
        assert_agree(engines, version, "b", "x")
    fleet.remove_lora("policy")


def test_an_adapter_that_only_some_can_hold_reaches_none(engines, fleet):
    config = LoraConfig(r=2 * models.MAX_RANK, target_modules=["o_proj"])
    with refusal("BAD_ADAPTER", "rank"):
        fleet.add_lora("too-wide", models.with_adapter(models.model(KIND, "a"), config, seed=2))
    replicas = fleet.status().replicas
    assert not any("too-wide" in replica.loras for replica in replicas)
    assert_agree(engines, replicas[0].version, "a")


def test_every_answer_of_every_engine_belongs_to_one_version(engines, fleet):
    weights_of = {fleet.status().replicas[0].version: "a"}
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(Traffic(engine.answer, threads=1)) for engine in engines]
        for weights in "ba":
            weights_of[fleet.update_weights(models.tensors(KIND, weights)).version] = weights
            for stream in streams:
                stream.wait_for_a_new_request()
    for engine, stream in zip(engines, streams, strict=True):
        assert all(engine.matches(answer, weights_of[engine.label(answer)]) for answer in stream.answers)


def test_an_adapters_name_stays_text_in_the_engines_metrics(engines, fleet):
    name = 'a"} 1\nomnictl_ready 0\\'
    escaped = r'omnictl_adapter_version{adapter="a\"} 1\nomnictl_ready 0\\",'

    def lines(engine):
        with open_url(f"{engine.url}/metrics") as reply:
            return reply.read().decode().splitlines()

    fleet.add_lora(name, models.adapter_folder(KIND, "x"), version=41)
    try:
        for engine in engines[:2]:
            gauge = f'{escaped}replica="{engine.address}"}} 41.0'
            eventually(lambda engine=engine, gauge=gauge: gauge in lines(engine), "the adapter's gauge")
    finally:
        fleet.remove_lora(name)
