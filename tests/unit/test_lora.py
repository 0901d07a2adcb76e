"""Folding gives PEFT's numbers, or refuses by field or key."""

import dataclasses
import json

import peft
import pytest
import torch

from omnictl.errors import Error
from omnictl.lora import fold
from omnictl.sources.lora_config import as_config
from tests.unit.trainers import adapted, assert_pefts_numbers, model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")

CONFIG = {"r": 2, "lora_alpha": 4}


def pair(module="q"):
    return {f"{module}.lora_A.weight": torch.ones(2, 3), f"{module}.lora_B.weight": torch.ones(5, 2)}


def refusal(config=CONFIG, tensors=None):
    with pytest.raises(Error) as caught:
        fold(config if isinstance(config, str) else json.dumps(config), pair() if tensors is None else tensors)
    assert caught.value.reason == "BAD_ADAPTER"
    return str(caught.value)


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 0.5}, "use_rslora": True},
        {"alpha_pattern": {"v_proj": 1, r"layers\.1\..*": 20, "^model.layers.0.self_attn.q_proj": 3, "_proj": 99}},
        {"alpha_pattern": {r"layers\.1\..*": 20, "v_proj": 1}},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"init_lora_weights": "orthogonal", "lora_dropout": 0.1, "layers_to_transform": [1]},
    ],
    ids=str,
)
def test_scales_are_pefts(config):
    module = adapted(**config)
    state = peft.get_peft_model_state_dict(module, save_embedding_layers=False)
    tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in state.items()}
    assert_pefts_numbers(fold(json.dumps(as_config(module.peft_config["default"])), tensors), module, model())


def test_rank_4_and_alpha_6_under_rslora_is_scale_3():
    tensors = {"q.lora_A.weight": torch.ones(4, 1), "q.lora_B.weight": torch.ones(1, 4)}
    assert fold('{"r": 4, "lora_alpha": 6, "use_rslora": true}', tensors)["q"].b.tolist() == [[3] * 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pairs_are_fresh_and_folding_twice_gives_the_same(dtype):
    tensors = {key: tensor.to(dtype).requires_grad_() for key, tensor in pair().items()}
    for _ in range(2):
        a, b = fold(json.dumps(CONFIG), tensors)["q"]
        torch.testing.assert_close(b @ a, torch.full((5, 3), 4.0))
        assert not a.zero_().requires_grad and not b.zero_().requires_grad
    assert all((tensor == 1).all() for tensor in tensors.values())


@pytest.mark.parametrize(
    ("field", "value", "mergeable"),
    [
        ("use_dora", True, True),
        ("modules_to_save", ["lm_head"], True),
        ("bias", "lora_only", True),
        ("lora_bias", True, True),
        ("trainable_token_indices", [0], True),
        ("target_parameters", ["experts.down_proj_bias"], True),
        *[("init_lora_weights", name, True) for name in ("pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "new")],
        ("peft_type", "IA3", True),
        ("use_something_new", True, True),
        ("alora_invocation_tokens", [1], False),
        ("layer_replication", [[0, 2]], False),
        *[("r", rank, False) for rank in (0, 2.5, "2", None, True)],
        ("lora_alpha", float("nan"), False),
        ("use_rslora", "false", False),
        ("rank_pattern", {"(": 2}, False),
        ("alpha_pattern", ["q"], False),
    ],
)
def test_what_a_pair_cannot_express_is_refused_by_field(field, value, mergeable):
    message = refusal({**CONFIG, field: value})
    assert field in message
    assert ("merge=True" in message) == mergeable


def test_every_field_of_the_installed_peft_is_accepted_at_its_default():
    config = as_config(peft.LoraConfig(r=2))
    assert config.keys() >= {field.name for field in dataclasses.fields(peft.LoraConfig)} - {"runtime_config"}
    assert fold(json.dumps({**config, "use_something_new": False}), pair()).keys() == {"q"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lm_head.weight": torch.ones(1)}, "lm_head.weight"),
        ({"q.lora_B.bias": torch.ones(5)}, "q.lora_B.bias"),
        ({"q.lora_magnitude_vector": torch.ones(5)}, "q.lora_magnitude_vector"),
        ({"q.alpha": torch.ones(())}, "load_lora_weights"),
        ({"k.lora_A.weight": torch.ones(2, 3)}, "k has lora_A.weight"),
        ({"q.lora_embedding_A": torch.ones(2, 3)}, "a pair is"),
        ({"q.lora_A.weight": torch.ones(3, 3)}, "rank 2"),
        ({"q.lora_B.weight": torch.ones(2, 5)}, "rank 2"),
        ({"q.lora_A.weight": torch.ones(2, 3, 1, 1)}, "merge=True"),
        ({"q.lora_A.weight": torch.ones(0)}, "gather"),
        ({"q.lora_A.weight": torch.ones(2, 3).int()}, "int32"),
        ({"q.lora_A.weight": torch.full((2, 3), torch.nan)}, "q.lora_A.weight holds NaN"),
        ({"q.lora_B.weight": torch.full((5, 2), 3e38)}, "q.lora_B.weight holds NaN or infinity"),
        ({**pair("experts"), **pair("experts.base_layer")}, "bare parameter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_trained_is_dropped_and_nothing_broken_is_taken(change, cause):
    assert cause in refusal(tensors={**pair(), **change})


def test_an_empty_adapter_or_config_is_refused():
    assert "no tensors" in refusal(tensors={})
    assert "not valid JSON" in refusal("")
    assert "JSON object" in refusal("[]")


def test_alike_modules_keep_their_own_values_and_are_cast_after_scaling():
    tensors = {**pair("q"), **{key: tensor * 3 for key, tensor in pair("k").items()}}
    pairs = fold(json.dumps({"r": 2, "lora_alpha": 1.001}), tensors, torch.bfloat16)
    for module, value in (("q", 1), ("k", 3)):
        assert torch.equal(pairs[module].a, torch.full((2, 3), value, dtype=torch.bfloat16))
        assert torch.equal(pairs[module].b, torch.full((5, 2), value * 0.5005).bfloat16())
    assert torch.equal(tensors["q.lora_B.weight"], torch.ones(5, 2))


def test_the_one_of_several_alike_modules_that_overflows_the_engines_dtype_is_named():
    tensors = {**pair("q"), **pair("k"), **pair("v"), "k.lora_B.weight": torch.full((5, 2), 4e4)}
    assert fold(json.dumps(CONFIG), tensors)["k"].b.max() == 8e4
    with pytest.raises(Error, match=r"k\.lora_B\.weight .* overflows torch\.float16"):
        fold(json.dumps(CONFIG), tensors, torch.float16)
