"""A short form of examples/grpo.py: TRL's GRPO, sampling from vLLM and SGLang."""

import statistics

import pytest

import omnictl
from tests import models
from tests.trainers.callback.curves import errors, run

STEPS = 24
#: Chance gives 0.25, with a deviation of 0.04 in one step's 128 tokens. A policy that learns ends above 0.8.
LEARNT = 0.45


@pytest.fixture
def servers(engines):
    with omnictl.connect(*(engine.address for engine in engines[:2])) as fleet:
        fleet.update_weights(models.tensors("llama", "a"))
        yield engines[:2]
        if fleet.status().replicas[0].loras:
            fleet.remove_lora("policy")


def final_reward(records):
    assert len(records) == STEPS
    return statistics.mean(record["reward"] for record in records[-3:])


@pytest.mark.parametrize("flags", [(), ("--lora",)], ids=["full", "adapter"])
def test_the_reward_rises_and_both_engines_agree_with_the_trainer_at_every_step(servers, flags):
    records = run(*servers, STEPS, *flags)
    assert records[0]["reward"] < LEARNT < final_reward(records)
    assert len(errors(records)) == 2 * STEPS
    assert max(errors(records)) < 1e-3


def test_without_the_sync_the_reward_stays_and_the_engines_fall_behind(servers):
    records = run(*servers, STEPS, "--no-sync")
    assert final_reward(records) < LEARNT
    assert max(errors(records[:1])) < 1e-3
    assert min(errors(records[1:])) > 0.1
