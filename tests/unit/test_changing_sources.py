"""A source whose tensors are copied as they are read never serves as a mix of two training steps."""

import pytest
import torch
import transformers

import omnictl
from omnictl.sources.conversion import Conversion
from tests.conformance.base import in_background, refusal
from tests.helpers.toy import Toy
from tests.unit.trainers import adapted, model, sent, train


@pytest.fixture
def served():
    module = model()
    with omnictl.serve(module, listen="127.0.0.1:0") as server, omnictl.connect(server.address, timeout=60) as fleet:
        yield module, fleet


def stepping(module, fused=False):
    """Steps an optimizer on another thread."""
    module(input_ids=torch.arange(3, 12)[None]).logits.sum().backward()
    optimizer = torch.optim.Adam(
        [parameter for parameter in module.parameters() if parameter.requires_grad], fused=fused
    )
    return lambda: in_background(optimizer.step).result(60)


@pytest.mark.parametrize("how", ["step", "fused step", "data", "base"])
def test_a_model_that_changes_between_the_merging_of_two_layers_is_refused(served, how):
    module, fleet = served
    trainer = adapted()
    first, second = (layer.self_attn.q_proj for layer in trainer.base_model.model.model.layers)
    changes = {
        "data": lambda: first.lora_B["default"].weight.data.add_(1),
        "base": lambda: first.base_layer.weight.add_(1),
    }
    change, delta = changes.get(how) or stepping(trainer, how == "fused step"), second.get_delta_weight
    second.get_delta_weight = lambda adapter: (change(), delta(adapter))[1]
    with refusal("SOURCE_CHANGED"):
        fleet.update_weights(trainer, merge=True)
    torch.testing.assert_close(module.state_dict(), model().state_dict(), rtol=0, atol=0)
    del second.get_delta_weight
    fleet.update_weights(trainer, merge=True)
    assert fleet.verify(trainer, merge=True).ok


def test_an_adapters_generator_whose_parameters_another_thread_steps_is_refused(served):
    trainer = adapted()
    step = stepping(trainer)

    def source():
        for name, parameter in trainer.named_parameters():
            if parameter.requires_grad:
                yield name, parameter
                step()

    with refusal("SOURCE_CHANGED"):
        served[1].add_lora("policy", source(), config=trainer.peft_config["default"])
    assert not served[1].status().replicas[0].loras


@pytest.mark.parametrize("call", ["update_weights", "start_update"])
def test_a_step_after_transformers_has_concatenated_some_tensors_is_refused(monkeypatch, call):
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, use_swiglu_ffn=True)
    trainer, revert = transformers.Dinov2Model(config), Conversion.revert
    checkpoint = sent(trainer)
    assert any("weights_in" in name for name in checkpoint)

    def revert_and_step(*args):
        concatenated = revert(*args)
        train(trainer)
        return concatenated

    specs = {name: (tensor.shape, tensor.dtype) for name, tensor in checkpoint.items()}
    with Toy(specs) as replica, omnictl.connect(replica.address) as fleet:
        fleet.update_weights(trainer)
        monkeypatch.setattr(Conversion, "revert", revert_and_step)
        with refusal("SOURCE_CHANGED"):
            getattr(fleet, call)(trainer)
        assert fleet.verify(checkpoint).ok


COPIES = {"cast": lambda tensor: tensor.to(torch.bfloat16), "clone": lambda tensor: tensor.data.clone()}


@pytest.mark.parametrize("copy", COPIES)
def test_a_generator_of_copies_is_refused_only_if_it_makes_them_across_a_step(served, copy):
    def source(pairs):
        for index, pair in enumerate(pairs):
            yield pair
            if index == 3:
                step()

    def copies():
        return ((name, COPIES[copy](tensor)) for name, tensor in trainer.state_dict().items())

    (module, fleet), trainer = served, model()
    step = stepping(trainer)
    with refusal("SOURCE_CHANGED", "optimizer"):
        fleet.update_weights(source(copies()))
    torch.testing.assert_close(module.state_dict(), model().state_dict(), rtol=0, atol=0)
    snapshot = dict(copies())
    fleet.update_weights(source(snapshot.items()))
    torch.testing.assert_close(module.state_dict(), snapshot, rtol=0, atol=0, check_dtype=False)


def test_a_step_between_the_prepare_and_the_commit_of_a_long_generator_is_refused(served):
    (_, fleet), trainer = served, model()
    trainer(input_ids=torch.arange(3, 12)[None]).logits.sum().backward()
    source = ((name, tensor.clone()) for name, tensor in trainer.state_dict().items())
    with refusal("SOURCE_CHANGED"), fleet.prepare(source, max_staging_bytes=4096) as update:
        torch.optim.SGD(trainer.parameters(), lr=1).step()
        update.commit()
    assert not fleet.status().replicas[0].ready or fleet.verify(model()).ok
