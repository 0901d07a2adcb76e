"""A trainer whose ranks each hold some rows of every tensor. It takes an address, a file and a budget."""

import sys

import torch.distributed as dist
from safetensors.torch import load_file

import omnictl

if __name__ == "__main__":
    address, file, budget = sys.argv[1:]
    dist.init_process_group("gloo")
    shards = {}
    for name, tensor in load_file(file).items():
        rows = len(tensor) // dist.get_world_size()
        first = rows * dist.get_rank()
        offset = (first, *[0] * (tensor.ndim - 1))
        shards[name] = omnictl.Shard(tensor[first : first + rows], shape=tensor.shape, offset=offset)
    with omnictl.connect(address, process_group=dist.group.WORLD, timeout=240) as fleet:
        fleet.update_weights(shards, max_staging_bytes=int(budget))
    dist.destroy_process_group()
