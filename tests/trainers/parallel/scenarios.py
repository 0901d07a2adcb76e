"""What each of four Megatron or DeepSpeed ranks does. The engines are in another process."""

from tests.trainers.parallel import trainers  # isort: skip

import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from megatron.bridge.models import conversion
from safetensors.torch import load_file

import omnictl
from omnictl.trainers import megatron
from tests import models
from tests.conformance.base import refusal
from tests.trainers.callback import training
from tests.trainers.parallel.checkpoints import checkpoint
from tests.trainers.parallel.checkpoints import model as trained

ADDRESSES = {}


def connect(kind):
    return omnictl.connect(ADDRESSES[kind], process_group=dist.group.WORLD, timeout=240)


def sends_exactly(kind, weights, *, gathers=False, **layout):
    """Compares every tensor that the engine then holds with the files that Megatron was loaded from."""
    with trainers.megatron(checkpoint(kind, weights), **layout) as (bridge, model), connect(kind) as fleet:
        with mock.patch.object(bridge, "export_hf_weights", wraps=bridge.export_hf_weights) as export:
            source = megatron.shards(bridge, model)
        assert export.called == gathers
        assert not fleet.verify(source).ok
        report = fleet.update_weights(source)
        assert report.wire_bytes < 0.45 * report.bytes
        assert fleet.verify(load_file(checkpoint(kind, weights) / "model.safetensors")).ok


def megatron_sends_a_moe_with_no_gather():
    sends_exactly("moe", "b", tensor=2, pipeline=2, experts=2)
    sends_exactly("moe", "a", tensor=2, experts=2, expert_tensor=2)


def megatron_packs_experts_where_the_bridge_does():
    """As for Qwen3.5 and Qwen3-VL, whose own layers need a GPU."""
    experts, packed = "decoder.layers.*.mlp.experts.local_experts.*", "model.layers.*.mlp.experts"
    mappings = [
        conversion.FusedGatedExpertMapping(f"{experts}.linear_fc1.weight", f"{packed}.gate_up_proj"),
        conversion.FusedExpertMapping(f"{experts}.linear_fc2.weight", f"{packed}.down_proj"),
    ]
    with trainers.megatron(checkpoint("moe", "b"), tensor=2, experts=2, expert_tensor=2) as (bridge, model):
        kind = type(bridge._model_bridge)
        mappings += [
            mapping for mapping in kind().mapping_registry().mappings if ".experts." not in mapping.megatron_param
        ]
        with mock.patch.object(kind, "mapping_registry", lambda _: conversion.MegatronMappingRegistry(*mappings)):
            source = megatron.shards(bridge, model)
    stacked = trained("moe", "b").state_dict()
    for name in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"):
        assert sum(shard.tensor.numel() for shard in source[name]) == stacked[name].numel() // trainers.RANKS
        for shard in source[name]:
            box = tuple(
                slice(start, start + size) for start, size in zip(shard.offset, shard.tensor.shape, strict=True)
            )
            assert torch.equal(shard.tensor.float(), stacked[name][box])


def megatron_sends_biases_and_a_tied_and_padded_vocabulary():
    sends_exactly("biased", "b", tensor=2, pipeline=2, padding=6)


def megatron_gathers_what_has_no_local_view():
    """Bridge has none of a tensor in fp32, nor omnictl of a key that two ranks share."""
    sends_exactly("moe", "b", gathers=True, tensor=2, pipeline=2, experts=2, dtype=torch.float32)
    sends_exactly("moe", "a", gathers=True, tensor=4)


def zero_3_sends_a_model_and_its_adapter_with_no_gather():
    with omnictl.connect(ADDRESSES["tied"], timeout=240) as fleet:
        engine = trainers.zero_3(models.peft_model("tied", "b", "y"))
        with refusal("INVALID_ARGUMENT", "merge"):
            fleet.update_weights(engine)
        with mock.patch.object(dist, "all_reduce", None):
            report = fleet.update_weights(engine, merge=False)
            fleet.add_lora("policy", engine)
        assert report.wire_bytes < 0.27 * report.bytes
        training.served(ADDRESSES["tied"], models.reference("tied", "b", "y"), "policy")
        dist.barrier()
        fleet.update_weights(engine, merge=True)
        training.served(ADDRESSES["tied"], models.reference("tied", "b", "y"))


def the_callback_follows_a_trainer_with_zero_3():
    config = {"zero_optimization": trainers.ZERO_3, "train_micro_batch_size_per_gpu": "auto"}
    answers = training.train(ADDRESSES["tied"], sys.argv[2], model := models.model("tied", "a"), deepspeed=config)
    assert hasattr(model.lm_head.weight, "ds_tensor")
    assert len(answers) == training.STEPS + 1


def run(folder, *names):
    for name in names:
        outcome = Path(folder, f"{name}.{dist.get_rank()}")
        try:
            globals()[name]()
        except BaseException:
            outcome.write_text(traceback.format_exc())
            raise
        outcome.write_text("passed")
        dist.barrier()


if __name__ == "__main__":
    ADDRESSES.update(json.loads(sys.argv[1]))
    trainers.on_every_rank(run, *sys.argv[2:])
