"""An FSDP2 trainer that sends one set of weights, and perhaps an adapter. Start it with `torchrun_command`."""

import argparse
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import omnictl
from tests import models
from tests.conformance import free_port


def torchrun_command(ranks, module, *args, python=sys.executable):
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["env", "GLOO_SOCKET_IFNAME=lo", python, *launcher, f"--nproc-per-node={ranks}", "-m", module, *args]


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def flattened(model, **options):
    """Under FSDP1."""
    layers = {type(module) for module in model.modules() if type(module).__name__.endswith("DecoderLayer")}
    return FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy(layers), device_id=torch.device("cpu"), **options
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    parser.add_argument("weights")
    parser.add_argument("addresses", nargs="+")
    parser.add_argument("--adapter")
    parser.add_argument("--transport", default="auto")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    with omnictl.connect(*args.addresses, timeout=240) as fleet:
        if args.adapter:
            model = sharded(models.peft_model(args.kind, args.weights, args.adapter))
            fleet.add_lora(args.adapter, model, transport=args.transport)
        else:
            model = sharded(models.model(args.kind, args.weights))
        print(fleet.update_weights(model, merge=False if args.adapter else None, transport=args.transport).transport)
    dist.destroy_process_group()
