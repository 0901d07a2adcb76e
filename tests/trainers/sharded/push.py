"""Starts a trainer's ranks, and shards its model."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tests.conformance import free_port
from tests.helpers.warm import WarmPython

PRELOAD = [
    "torch.distributed.run",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "peft",
    __name__,
]


@functools.cache
def warm():
    return WarmPython(PRELOAD)


def torchrun_command(ranks, module, *args, python=None):
    """`python` is a `WarmPython`."""
    python = (python or warm()).executable
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    variables = ["GLOO_SOCKET_IFNAME=lo", f"PYTHON_EXEC={python}"]
    return ["env", *variables, python, *launcher, f"--nproc-per-node={ranks}", "-m", module, *args]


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
