"""What a module has made from its weights, or has left in a file, follows updates and adapters."""

import copy
import os

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.conformance import refusal
from tests.core.trainers import train


def transformer():
    widths = {"joint_attention_dim": 8, "caption_projection_dim": 8, "pooled_projection_dim": 8}
    return train(diffusers.SD3Transformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=2, **widths))


@torch.no_grad()
def output(module):
    torch.manual_seed(0)
    return module(torch.randn(1, 16, 4, 4), torch.randn(1, 3, 8), torch.randn(1, 8), torch.ones(1)).sample


@pytest.mark.parametrize("fused_first", [True, False])
def test_an_adapter_acts_on_fused_projections(serve, fused_first):
    module = transformer()
    trainer, base = copy.deepcopy(module), output(module)
    trainer.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "add_k_proj"], init_lora_weights=False))
    server, fleet = serve(module)
    if fused_first:
        module.fuse_qkv_projections()
    fleet.add_lora("style", trainer)
    if not fused_first:
        module.fuse_qkv_projections()
    assert not torch.allclose(output(trainer), base, atol=1e-3)
    for adapter, expected in (("style", output(trainer)), (None, base)):
        with server.step(adapter):
            torch.testing.assert_close(output(module), expected)


def test_fused_projections_follow_updates_and_rollback(serve):
    module, first, second = transformer(), transformer(), transformer()
    module.fuse_qkv_projections()
    second.fuse_qkv_projections()
    _, fleet = serve(module)
    for source, trainer in ((first, first), (second.state_dict(), second), (first, first), (second, second)):
        fleet.update_weights(source, keep_previous=True)
        torch.testing.assert_close(output(module), output(trainer))
    fleet.rollback()
    torch.testing.assert_close(output(module), output(first))
    second.transformer_blocks[0].attn.to_qkv.weight.data += 1
    with refusal("INVALID_ARGUMENT", "to_qkv"):
        fleet.update_weights(second)


def test_the_checkpoint_that_a_module_was_loaded_from_may_be_overwritten(serve, tmp_path):
    expected, module = torch.nn.Linear(64, 64).state_dict(), torch.nn.Linear(64, 64)
    save_file(expected, path := tmp_path / "model.safetensors")
    module.load_state_dict(load_file(path), assign=True)
    serve(module)
    with path.open("r+b") as file:
        file.write(bytes(os.path.getsize(path)))
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
