"""Adapters on any module give PEFT's numbers."""

import copy

import pytest
import torch
from peft import LoraConfig
from transformers.pytorch_utils import Conv1D

from tests.conformance import refusal
from tests.models import with_adapter

TOKENS = torch.tensor([[1, 4, 2, 7]])


class ScaledEmbedding(torch.nn.Embedding):
    embed_scale = 3.0

    def forward(self, tokens):
        return super().forward(tokens) * self.embed_scale


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(9, 6)
        self.square = ScaledEmbedding(8, 8)
        self.linear = torch.nn.Linear(6, 8)
        self.gpt2 = Conv1D(5, 8)
        self.attention = torch.nn.MultiheadAttention(4, 1)

    def forward(self, tokens):
        return self.gpt2(self.linear(self.embedding(tokens)) + self.square(tokens))


def adapted(module, targets, seed=0):
    config = LoraConfig(r=2, lora_alpha=5, target_modules=targets, fan_in_fan_out=targets == ["gpt2"])
    return with_adapter(copy.deepcopy(module), config, seed, std=0.5)


@pytest.mark.parametrize("target", ["embedding", "square", "linear", "gpt2"])
def test_each_kind_of_layer_gives_pefts_numbers(serve, target):
    module = Layers()
    trainer, base, names = adapted(module, [target]), module(TOKENS), list(module.state_dict())
    server, fleet = serve(module)
    fleet.add_lora("policy", trainer)
    with server.step("policy"):
        torch.testing.assert_close(module(TOKENS), trainer(TOKENS))
    assert not torch.allclose(trainer(TOKENS), base, atol=1e-2)
    with server.step():
        assert torch.equal(module(TOKENS), base)
    assert list(module.state_dict()) == names


def test_a_bf16_module_computes_its_adapter_in_fp32_as_peft_does(serve):
    module = Layers().bfloat16()
    trainer = adapted(module, ["linear"])
    server, fleet = serve(module)
    fleet.add_lora("policy", trainer)
    with server.step("policy"):
        torch.testing.assert_close(module(TOKENS), trainer(TOKENS))


def test_a_compiled_module_does_not_ignore_an_adapter(serve):
    module = Layers()
    trainers = {name: adapted(module, [name]) for name in ("linear", "embedding")}
    base = module(TOKENS)
    compiled = torch.compile(module, backend="eager")
    server, fleet = serve(compiled)
    with server.step():
        compiled(TOKENS)
    for name, trainer in trainers.items():
        fleet.add_lora(name, trainer)
        with server.step():
            torch.testing.assert_close(compiled(TOKENS), base)
        with server.step(name):
            torch.testing.assert_close(compiled(TOKENS), trainer(TOKENS))


def test_a_layer_that_is_never_called_is_refused(serve):
    _, fleet = serve(Layers())
    tensors = {
        "attention.out_proj.lora_A.weight": torch.ones(1, 4),
        "attention.out_proj.lora_B.weight": torch.ones(4, 1),
    }
    with refusal("BAD_ADAPTER", "attention.out_proj", "merge=True"):
        fleet.add_lora("policy", tensors, config={"peft_type": "LORA", "r": 1, "lora_alpha": 1})


def test_two_hundred_swaps_hold_no_more_than_one(serve):
    module = Layers()
    trainer = adapted(module, ["linear"])
    server, fleet = serve(module)
    for _ in range(200):
        fleet.add_lora("policy", trainer)
    assert len(server._engine.adapters.by_id) <= 2
    assert len(module.linear._forward_hooks) == 1
    server.close()
    assert not module.linear._forward_hooks
