"""A short form of examples/async_grpo.py: vLLM samples while the trainer learns."""

import copy

import pytest
import torch

import omnictl
from examples import async_grpo
from tests import models

STEPS = 20
#: Chance gives 0.25, with a deviation of 0.02 in the 384 tokens of three steps. A policy that learns ends above 0.8.
LEARNT = 0.45


@pytest.fixture
def vllm(engines):
    with omnictl.connect(engines[0].address) as fleet:
        fleet.update_weights(models.tensors("llama", "a"))
        yield engines[0]
        if "policy" in fleet.status().replicas[0].loras:
            fleet.remove_lora("policy")


def reward(steps):
    return torch.cat([group.rewards for _, groups in steps for group in groups]).mean()


@torch.no_grad()
def error(policy, group):
    return (async_grpo.logprobs_of(policy, group) - group.logprobs).abs().max()


@pytest.mark.parametrize(("adapter", "rate"), [(None, 3e-3), ("policy", 2e-2)], ids=["full", "adapter"])
def test_the_reward_rises_and_each_token_has_the_log_probability_of_the_version_that_it_names(vllm, adapter, rate):
    torch.manual_seed(0)
    model = models.model("llama", "a")
    model = async_grpo.with_adapter(model) if adapter else model
    steps, policies, sent_next = [], {}, copy.deepcopy(model)
    for version, groups in async_grpo.train(model, vllm.address, vllm.url, adapter, STEPS, rate):
        policies[version], sent_next = sent_next, copy.deepcopy(model)
        steps.append((version, groups))

    assert reward(steps[1:4]) < LEARNT < reward(steps[-3:])
    for _, groups in steps:
        for group in groups:
            [version] = group.versions
            assert error(policies[version], group) < 1e-3
    # The samples are older than the trainer's weights, and a neighbouring version would not have passed.
    latest, groups = steps[6]
    for group in groups:
        assert group.versions[0] < latest
        assert min(error(policies[group.versions[0] + offset], group) for offset in (-1, 1)) > 1e-2
