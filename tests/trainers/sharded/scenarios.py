"""What each of four trainer ranks does. The engines are in another process, and are judged by their outputs."""

import json
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import omnictl
from omnictl.owner import snapshot
from tests import models
from tests.conformance.base import refusal
from tests.helpers import block_fp8
from tests.helpers.toy import assert_holds, random_like
from tests.trainers.sharded.push import flattened, sharded

SPECS = {"five": ((5, 6), torch.bfloat16, 1), "two": ((2, 8), torch.float32, 0), "plain": ((), torch.float32)}
SCENARIOS = {}
ADDRESSES = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def connect(engine, **options):
    return omnictl.connect(ADDRESSES[engine], timeout=240, **options)


def serves(kind, weights, adapter=None, name=None):
    if dist.get_rank() == 0:
        prompt, options = models.PROMPT[:12], {"max_new_tokens": 3, "adapter": name, "ignore_eos": True}
        with connect(kind) as fleet:
            answer = fleet.call("generate", args=(prompt,), kwargs=options)[0].value
        reference = models.reference(kind, weights, adapter) if isinstance(weights, str) else weights
        assert models.logprob_error(reference, prompt, answer["tokens"], answer["logprobs"]) < 1e-3
    dist.barrier()


def holds(tensors):
    assert_holds(ADDRESSES["toy"], SPECS, tensors)
    dist.barrier()


def spread(tensors, mesh=None, placements=None):
    mesh = mesh or init_device_mesh("cpu", (4,))
    return {
        name: distribute_tensor(tensor, mesh, placements or [Shard(0)]) if tensor.ndim else tensor
        for name, tensor in tensors.items()
    }


@scenario
def an_fsdp2_model_arrives_with_no_gather():
    with connect("tied") as fleet:
        for weights, budget in (("b", None), ("a", 50_000)):
            model = sharded(models.model("tied", weights))
            gather, DTensor.full_tensor = DTensor.full_tensor, None
            try:
                report = fleet.update_weights(model, max_staging_bytes=budget)
            finally:
                DTensor.full_tensor = gather
            assert report.wire_bytes < 0.26 * report.bytes
            serves("tied", weights)
        assert fleet.verify(model).ok


@scenario
def packed_experts_arrive_from_a_replicated_and_offloaded_model():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    with connect("moe") as fleet:
        fleet.update_weights(sharded(models.model("moe", "b"), mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)))
        serves("moe", "b")
        fleet.update_weights(
            sharded(
                models.model("moe", "a"), shard_placement_fn=lambda parameter: Shard(parameter.ndim // 2)
            ).state_dict()
        )
        serves("moe", "a")


@scenario
def an_adapter_arrives_by_itself_or_merged():
    model = sharded(models.peft_model("tied", "b", "y"))
    with connect("tied") as fleet:
        with refusal("INVALID_ARGUMENT", "merge"):
            fleet.update_weights(model)
        fleet.update_weights(model, merge=False)
        assert fleet.add_lora("policy", model).version == 1
        serves("tied", "b", "y", "policy")
        fleet.update_weights(model, merge=True, max_staging_bytes=500_000)
        serves("tied", "b", "y")


@scenario
def an_fsdp1_model_and_its_adapter_arrive_with_no_gather():
    with connect("moe") as fleet:
        for weights, original in (("b", False), ("a", True)):
            model = flattened(models.model("moe", weights), use_orig_params=original)
            with torch.no_grad():  # this leaves the outermost parameters gathered
                model(torch.tensor([models.PROMPT[:4]]))
            with mock.patch.object(dist, "all_reduce", None):
                report = fleet.update_weights(model, max_staging_bytes=200_000)
                assert fleet.verify(model).ok
            assert report.wire_bytes < 0.26 * report.bytes
            serves("moe", weights)
    model = flattened(models.peft_model("tied", "b", "y"), use_orig_params=True)
    with connect("tied") as fleet:
        with refusal("INVALID_ARGUMENT", "merge"):
            fleet.update_weights(model)
        fleet.update_weights(model, merge=True)
        serves("tied", "b", "y")
        fleet.start_update(model, merge=False)
        fleet.add_lora("flat", model)
        serves("tied", "b", "y", "flat")


def stage_of(model, rank):
    """Two pipeline stages, each on two ranks. Both hold the tied embedding."""
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    inner.model.layers[1 - rank // 2] = None
    if rank // 2:
        inner.model.embed_tokens = None
    else:
        inner.model.norm = inner.lm_head = None
    return model


@scenario
def pipeline_stages_add_up_to_the_model_and_its_adapter():
    rank = dist.get_rank()
    with connect("tied", process_group=dist.group.WORLD) as fleet:
        report = fleet.update_weights(stage := stage_of(models.model("tied", "a"), rank))
        assert report.wire_bytes < 0.4 * report.bytes
        assert fleet.verify(stage).ok
        serves("tied", "a")
        fleet.add_lora("staged", stage_of(models.peft_model("tied", "a", "y"), rank))
        serves("tied", "a", "y", "staged")

        # Only the last stage knows that a layer's scale has been changed.
        whole, stage = models.peft_model("tied", "a", "x"), models.peft_model("tied", "a", "x")
        for model in (whole, stage):
            model.get_base_model().model.layers[1].mlp.up_proj.scaling["default"] *= 3
        fleet.add_lora("staged", stage_of(stage, rank))
        serves("tied", whole, name="staged")


def by_hand(tensors, rank):
    """A flat range that ends in mid-row, and boxes that overlap or lie on two ranks."""
    five, two = tensors["five"], tensors["two"]
    columns = [[0, 5], [0, 5], [3, 8], [8, 8]][rank]
    return {
        "five": omnictl.Shard.flat(torch.cat([five.view(-1), five.new_ones(2)]).chunk(4)[rank], five.shape, 8 * rank),
        "two": [omnictl.Shard(two[[row], slice(*columns)], two.shape, (row, columns[0])) for row in range(2)],
    } | ({"plain": tensors["plain"]} if rank == 3 else {})


@scenario
def shards_that_are_given_by_hand_arrive_and_are_verified():
    rank = dist.get_rank()
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        for seed, options in enumerate(({}, {"transport": "gloo"}, {"max_staging_bytes": 32}, {"delta": True}), 100):
            source = by_hand(tensors := random_like(SPECS, seed), rank)
            assert fleet.verify(source).mismatched == sorted(SPECS)
            fleet.update_weights(source, update_id=f"by-hand-{seed}", **options)
            assert fleet.verify(source).ok
            holds(tensors)
        tensors["five"][4, 5] += 1
        assert fleet.verify(by_hand(tensors, rank)).mismatched == ["five"]
        with refusal("UPDATE_ID_REUSED"):
            fleet.update_weights(by_hand(tensors, rank), update_id=f"by-hand-{seed}")
        fleet.start_update(by_hand(tensors, rank), delta=True).result()
        holds(tensors)
        fleet.update_weights(tensors := random_like(SPECS, 105) if rank == 2 else {})
        holds(random_like(SPECS, 105))


@scenario
def a_hole_or_an_overlap_with_other_values_is_refused_before_any_write():
    rank, new = dist.get_rank(), random_like(SPECS, 111)
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        version = fleet.update_weights(by_hand(old := random_like(SPECS, 110), rank)).version
        holed = {name: value for name, value in by_hand(new, rank).items() if (name, rank) != ("five", 1)}
        with refusal("MISSING_TENSOR", "five", "hole"):
            fleet.update_weights(holed, partial=True)
        for odd_rank, column in ((1, 0), (2, 4)):
            changed = {name: tensor.clone() for name, tensor in new.items()}
            changed["two"][1, column] += rank == odd_rank
            with refusal("INVALID_ARGUMENT", f"rank {odd_rank}", "two", "other values"):
                fleet.update_weights(by_hand(changed, rank))
        with refusal("INVALID_ARGUMENT", "rank 3", "omnictl.Shard"):
            fleet.update_weights(by_hand(new, rank) | ({"two": new["two"][:1]} if rank == 3 else {}))
        (replica,) = fleet.status().replicas
        assert (replica.version, replica.ready) == (version, True)
        holds(old)


@scenario
def blocks_of_fp8_may_lie_across_ranks():
    rank = dist.get_rank()
    with connect("fp8", process_group=dist.group.WORLD) as fleet:
        for seed, form in enumerate((spread, lambda tensors: block_fp8.flat_shards(tensors, 4)[rank])):
            source = form(tensors := block_fp8.weights(seed))
            fleet.update_weights(source, transport=("auto", "gloo")[seed])
            assert fleet.verify(source).ok
            assert_holds(ADDRESSES["fp8"], block_fp8.SPECS, block_fp8.quantised(tensors))
            dist.barrier()


@scenario
def a_ddp_model_is_sent_once():
    with connect("tied", process_group=dist.group.WORLD) as fleet:
        before = fleet.status().replicas[0].version
        assert fleet.update_weights(DistributedDataParallel(models.model("tied", "a"))).version == before + 1
        serves("tied", "a")


@scenario
def uneven_and_empty_shards_arrive_whole():
    grid = init_device_mesh("cpu", (2, 2))
    ways = [(None, [Shard(0)]), (grid, [Shard(0), Shard(1)]), (grid, [Replicate(), Shard(1)]), (grid, [Shard(0)] * 2)]
    with connect("toy") as fleet:
        for seed, (mesh, placements) in enumerate(ways):
            for transport in ("auto", "gloo"):
                tensors = random_like(SPECS, 2 * seed + len(transport) + 10 * (transport == "gloo"))
                fleet.update_weights(spread(tensors, mesh, placements), transport=transport)
                holds(tensors)


@scenario
def each_rank_sends_its_own_delta():
    model = sharded(models.model("tied", "a"))
    with connect("tied") as fleet:
        whole = fleet.update_weights(model, delta=True).wire_bytes
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.to_local().view(-1)[::200] += 1
        assert fleet.update_weights(model, delta=True).wire_bytes < whole / 20
        assert fleet.verify(model).ok


def exported(tensors, failing_rank=None):
    for index, (name, tensor) in enumerate(tensors.items()):
        total = tensor.float() * (dist.get_rank() == 0)
        dist.all_reduce(total)
        if index == 1 and dist.get_rank() == failing_rank:
            raise ValueError("the export broke")
        yield name, total


@scenario
def a_generator_may_run_collectives():
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        for seed, budget in enumerate((None, 32), 40):
            fleet.update_weights(exported(tensors := random_like(SPECS, seed)), max_staging_bytes=budget)
            holds(tensors)
        fleet.update_weights(iter(spread(tensors := random_like(SPECS, 50)).items()))
        holds(tensors)


@scenario
def a_failure_on_any_rank_is_raised_on_all():
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        fleet.update_weights(spread(old := random_like(SPECS, 60)))
        with refusal("TRANSFER_FAILED", "rank 0", "the export broke"):
            fleet.update_weights(exported(random_like(SPECS, 61), failing_rank=0))
        new = spread(random_like(SPECS, 62))
        if dist.get_rank() == 2:
            new["five"].to_local()[0, 0] = torch.nan
        with refusal("NOT_FINITE", "rank 2", "five"):
            fleet.update_weights(new)
        with refusal("MISSING_TENSOR", "five", "hole"):
            fleet.update_weights({"two": new["two"]} if dist.get_rank() == 1 else new, partial=True)
        with refusal("MISSING_TENSOR", "five"):
            fleet.update_weights({"two": new["two"]})
        with fleet.prepare(spread(random_like(SPECS, 63))):
            time.sleep(0.1 * dist.get_rank())
        holds(old)
        with fleet.prepare(spread(tensors := random_like(SPECS, 64))) as update:
            update.commit()
        holds(tensors)


@scenario
def no_rank_has_its_own_tensors_or_values_left_out():
    rank, old, new = dist.get_rank(), random_like(SPECS, 70), random_like(SPECS, 71)
    stage = {"five": new["five"]} if rank < 2 else {"two": new["two"]}
    own_value = {"plain": new["plain"] + (rank == 1)}
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        fleet.update_weights({} if rank else old)
        with refusal("INVALID_ARGUMENT", "rank 2, 3", "left out"):
            fleet.update_weights(iter(stage.items()), partial=True)
        for source in (new | own_value, spread(new) | own_value):
            with refusal("INVALID_ARGUMENT", "rank 1", "plain"):
                fleet.update_weights(source)
        holds(old)


@scenario
def a_rank_that_misses_one_call_is_in_step_at_the_next():
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        for absent in (2, 0):
            if dist.get_rank() != absent:
                with refusal("TIMEOUT", f"rank {absent}"):
                    fleet.update_weights(random_like(SPECS, 80), timeout=2)
            dist.barrier()
            fleet.update_weights(spread(tensors := random_like(SPECS, 81 + absent)))
            holds(tensors)


@scenario
def an_update_in_the_background_has_what_the_ranks_held_at_its_start():
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        for seed, form in enumerate((spread, dict, exported), 85):
            expected, held = random_like(SPECS, seed), random_like(SPECS, seed)
            pending = fleet.start_update(source := form(held))
            for tensor in (source if form is spread else held).values():
                tensor.zero_()
            dist.barrier()  # the trainer's own collectives go on meanwhile
            pending.result()
            holds(expected)
        with refusal("TRANSFER_FAILED", "rank 0", "the export broke"):
            fleet.start_update(exported(random_like(SPECS, 88), failing_rank=0)).result()
        holds(expected)
    model = sharded(models.peft_model("tied", "b", "x"))
    with connect("tied") as fleet:
        fleet.start_update(model, merge=False)
        fleet.start_add_lora("policy", model).result()
        serves("tied", "b", "x", "policy")
        fleet.start_update(model, merge=True).result()
        serves("tied", "b", "x")


@scenario
def a_rank_with_no_room_for_a_copy_waits_for_the_update():
    def start(fleet, source, cramped_rank, room, **options):
        with mock.patch.object(snapshot, "_spare", lambda _: room if dist.get_rank() == cramped_rank else 1 << 30):
            return fleet.start_update(source, **options)

    with connect("toy", process_group=dist.group.WORLD) as fleet:
        for seed, (form, cramped_rank, room) in enumerate([(spread, 0, 0), (spread, 1, 0), (exported, 0, 64)], 70):
            pending = start(fleet, form(random_like(SPECS, seed)), cramped_rank, room)
            assert pending.done() or dist.get_rank() != cramped_rank
            dist.barrier()
            pending.result()
            holds(random_like(SPECS, seed))
    with connect("tied") as fleet:
        assert start(fleet, sharded(models.peft_model("tied", "a", "y")), 0, 1000, merge=True).done()
        serves("tied", "a", "y")


@scenario
def colocated_ranks_each_feed_their_own_workers():
    with connect("toy", process_group=dist.group.WORLD) as fleet:
        fleet._updater.colocated = True
        for seed, budget in enumerate((4096, 64, 64), 90):
            report = fleet.update_weights(exported(tensors := random_like(SPECS, seed)), max_staging_bytes=budget)
            assert bool(report.wire_bytes) == (dist.get_rank() < 2)
            holds(tensors)
        tensors["five"] += dist.get_rank()
        with refusal("DIGEST_MISMATCH", "five"):
            fleet.update_weights(iter(tensors.items()), max_staging_bytes=64)
        fleet.update_weights(exported(tensors := random_like(SPECS, 95)), max_staging_bytes=64)
        holds(tensors)


if __name__ == "__main__":
    ADDRESSES.update(json.loads(sys.argv[1]))
    dist.init_process_group("gloo")
    for name, run in SCENARIOS.items():
        try:
            run()
        except BaseException:
            Path(sys.argv[2], f"{name}.{dist.get_rank()}").write_text(traceback.format_exc())
            raise
        Path(sys.argv[2], f"{name}.{dist.get_rank()}").write_text("passed")
    dist.destroy_process_group()
