"""A trainer whose ranks each hold some rows of every tensor. It takes an address, a file and a budget."""

import sys

import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import omnictl

if __name__ == "__main__":
    address, file, budget = sys.argv[1:]
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shards = {
        name: DTensor.from_local(tensor.chunk(mesh.size())[dist.get_rank()], mesh, [Shard(0)])
        for name, tensor in load_file(file).items()
    }
    with omnictl.connect(address, process_group=dist.group.WORLD, timeout=240) as fleet:
        fleet.update_weights(shards, max_staging_bytes=int(budget))
    dist.destroy_process_group()
