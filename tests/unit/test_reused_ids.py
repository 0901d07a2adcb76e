"""An update id names one content, whoever reads it and however the ranks share it."""

import pytest
import torch
from safetensors.torch import save_file

import omnictl
from tests.conformance.base import refusal
from tests.helpers.toy import Toy, assert_holds, random_like

SPECS = {"a": ((8, 8), torch.float32, 0), "c": ((8,), torch.float32)}
CONFIG = {"r": 1, "lora_alpha": 1}


def in_form(form, tensors, path):
    if form == "mapping":
        return tensors
    if form == "generator":
        return (pair for pair in tensors.items())
    save_file(tensors, path)
    return path if form == "file" else omnictl.OnEngine(path)


FORMS = ["mapping", "generator", "file", "engine's file"]


@pytest.mark.parametrize("form", FORMS)
def test_a_repeat_with_one_other_value_on_any_rank_is_refused(tmp_path, form):
    weights = random_like(SPECS, 0)
    with Toy(SPECS, 2) as toy, omnictl.connect(toy.address, timeout=60) as fleet:
        for name in ("first", "copy"):
            source = in_form(form, weights, tmp_path / f"{name}.safetensors")
            assert fleet.update_weights(source, update_id="step-1").version == 1
        for row in (0, 7):
            other = {name: tensor.clone() for name, tensor in weights.items()}
            other["a"][row, 0] += 1
            with refusal("UPDATE_ID_REUSED"):
                fleet.update_weights(in_form(form, other, tmp_path / "first.safetensors"), update_id="step-1")
        assert_holds(toy.address, SPECS, weights)
        fleet.wait_ready(timeout=5)


@pytest.mark.parametrize("form", FORMS)
def test_a_repeat_with_another_adapter_or_scale_is_refused(tmp_path, form):
    def add(value, config=CONFIG):
        halves = {"0.lora_A.weight": torch.ones(1, 1), "0.lora_B.weight": torch.full((1, 1), value)}
        source = in_form(form, halves, tmp_path / "adapter.safetensors")
        return fleet.add_lora("policy", source, config=config, update_id="step-1")

    module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(module[0].weight)
    with omnictl.serve(module, listen="127.0.0.1:0") as server, omnictl.connect(server.address, timeout=60) as fleet:
        assert add(3.0).version == add(3.0).version == 1
        with refusal("UPDATE_ID_REUSED"):
            add(4.0)
        with refusal("UPDATE_ID_REUSED"):
            add(3.0, {**CONFIG, "lora_alpha": 2})
        with server.step("policy"):
            assert module(torch.ones(1)).item() == 3
