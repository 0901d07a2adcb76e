"""What a module has made from its weights, or has left in a file, follows updates and adapters."""

import copy
import os

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import omnictl
from tests.conformance import refusal
from tests.unit.trainers import model, train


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


def test_a_model_takes_the_checkpoint_that_it_was_loaded_from(serve, tmp_path):
    """As on the hub: GPT-2 without its prefix and with its masks, and Qwen3-VL with its experts transposed."""
    text = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    text |= {"num_key_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"out_hidden_size": 16})
    for index, original in enumerate([model("gpt2"), transformers.Qwen3VLMoeForConditionalGeneration(config)]):
        original.save_pretrained(folder := tmp_path / str(index))
        tensors = {
            name.removeprefix("transformer."): tensor.mT.contiguous() if ".experts." in name else tensor.clone()
            for name, tensor in load_file(folder / "model.safetensors").items()
        }
        masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)} if index == 0 else {}
        save_file(tensors | masks, folder / "model.safetensors")
        module, trainer = type(original).from_pretrained(folder), train(copy.deepcopy(original))
        _, fleet = serve(module)
        for source, expected in [(trainer, trainer), (folder, original), (trainer.state_dict(), trainer)]:
            fleet.update_weights(source)
            torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)
            assert fleet.verify(source).ok
        fleet.update_weights(omnictl.OnEngine(folder))
        torch.testing.assert_close(module.state_dict(), original.state_dict(), rtol=0, atol=0)
