"""The trainers of test_across_hosts.py. It takes a socket to the test, and the engines' addresses."""

from tests.trainers.parallel import trainers  # isort: skip

import sys
from multiprocessing.connection import Connection

import torch.distributed as dist

import omnictl
from omnictl.trainers import megatron
from tests.conformance.base import refusal
from tests.system.network.hosts import DEADLINE
from tests.trainers.parallel import checkpoints

NAME = "model.layers.1.self_attn.o_proj.weight"


def send_from_megatron(fleet):
    with trainers.megatron(checkpoints.checkpoint("moe", "b"), tensor=2, pipeline=2, experts=2) as (bridge, model):
        fleet.update_weights(megatron.shards(bridge, model))


def send_bad_shards(fleet):
    with trainers.megatron(checkpoints.checkpoint("moe", "a"), tensor=2, experts=2) as (bridge, model):
        source = megatron.shards(bridge, model)
        with refusal("MISSING_TENSOR", NAME, "hole"):
            fleet.update_weights(
                {name: shards for name, shards in source.items() if name != NAME or dist.get_rank() % 2}
            )
        if dist.get_rank() == 3:
            source[NAME][0].tensor[0, 0] += 1
        with refusal("INVALID_ARGUMENT", NAME, "other values"):
            fleet.update_weights(source)


def send_from_zero_3(fleet):
    fleet.update_weights(trainers.zero_3(checkpoints.model("moe", "a")))


def obey(descriptor, *addresses):
    """Runs each function that the test names, and tells it when that is done."""
    test = Connection(int(descriptor))
    with omnictl.connect(*addresses, process_group=dist.group.WORLD, timeout=DEADLINE) as fleet:
        while True:
            order = [None if dist.get_rank() else test.recv()]
            dist.broadcast_object_list(order)
            globals()[order[0]](fleet)
            dist.barrier()
            if not dist.get_rank():
                test.send("done")


if __name__ == "__main__":
    trainers.on_every_rank(obey, *sys.argv[1:])
