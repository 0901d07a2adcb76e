"""The parameters that FSDP1 and DeepSpeed's ZeRO-3 have flattened, of which each rank keeps one range."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from omnictl.errors import Error, Reason
from omnictl.shard import Shard
from omnictl.tensors.boxes import Shape, row_major

Table = dict[str, Any]


class Partition(Shard):
    """A rank's range of a parameter. To the code that names a module's tensors, it stands for the whole parameter."""

    start: int

    def __init__(self, tensor: torch.Tensor, shape: Sequence[int], start: int, group: Any, requires_grad: bool) -> None:
        self.tensor = tensor
        self.shape = torch.Size(shape)
        self.offset = ()
        self.start = start
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.requires_grad = requires_grad
        self._group = group

    def stride(self) -> Shape:
        return row_major(self.shape)

    def data_ptr(self) -> int:
        """As for a DTensor, there is no address of the whole."""
        return 0

    def detach(self) -> Partition:
        return self

    def full_tensor(self) -> torch.Tensor:
        """Gathers the whole parameter. Every rank of the parameter's group must call this."""
        device = torch.device("cuda") if "nccl" in dist.get_backend(self._group) else self.device
        whole = torch.zeros(math.prod(self.shape), dtype=self.dtype, device=device)
        own = whole[self.start : self.start + len(self.tensor)]
        own.copy_(self.tensor.detach()[: len(own)])
        dist.all_reduce(whole.view(torch.uint8), group=self._group)  # the other ranks add zeros to each byte
        return whole.view(self.shape)


def partitioned_tables(modules: Sequence[nn.Module]) -> dict[int, Table]:
    """Returns, by the id of each module with flattened parameters, its `_parameters` as they were before that."""
    tables: dict[int, Table] = {}
    for module, name, partition in (*_of_fsdp(modules), *_of_zero(modules)):
        if id(module) not in tables:
            tables[id(module)] = dict(module._parameters)
        if partition is None:
            tables[id(module)].pop(name, None)
        else:
            tables[id(module)][name] = partition
    return tables


def _of_fsdp(modules: Sequence[Any]) -> Iterator[tuple[nn.Module, str, Partition | None]]:
    """Yields FSDP1's flattened parameters, each with its module and name, and None for each flat parameter itself."""
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if wrapper is None or not any(issubclass(kind, wrapper) for kind in set(map(type, modules))):
        return
    for module in modules:
        handle = module._handle if isinstance(module, wrapper) else None
        if handle is None or handle._training_state.name == "SUMMON_FULL_PARAMS":
            continue
        flat = handle.flat_param
        # After a forward pass, the flat parameter may still be the gathered one, or a copy in low precision.
        resting = flat.shape == flat._sharded_size and flat.dtype == handle._orig_param_dtype
        local = (flat if resting else flat._local_shard).detach()
        partitions = {}
        yield module.module, "_flat_param", None
        for index, ((name, owner, _), place) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            values = local.narrow(0, place.offset_in_shard, place.numel_in_shard) if place.in_shard else local[:0]
            trained = (flat._params[index] if flat._params else flat).requires_grad
            start = place.intra_param_start_idx or 0
            partitions[owner, name] = Partition(values, flat._shapes[index], start, handle.process_group, trained)
            yield owner, name, partitions[owner, name]
        for tied in flat._shared_param_infos:
            yield tied.module, tied.param_name, partitions[tied.prim_module, tied.prim_param_name]


def _of_zero(modules: Sequence[Any]) -> Iterator[tuple[nn.Module, str, Partition]]:
    """Yields ZeRO-3's partitioned parameters. One that is gathered now, as small ones always are, is left out."""
    if "deepspeed" not in sys.modules:
        return
    partitions: dict[int, Partition] = {}
    for module in modules:
        for name, parameter in module._parameters.items():
            if not hasattr(parameter, "ds_tensor") or parameter.ds_status.name == "AVAILABLE":
                continue
            if id(parameter) not in partitions:
                local, group = parameter.ds_tensor, parameter.ds_process_group
                if local.numel() != local.ds_numel or hasattr(local, "ds_quant_scale"):
                    raise Error(
                        Reason.UNIMPLEMENTED,
                        "ZeRO-3 keeps this model's parameters on NVMe or quantised; call this inside "
                        "deepspeed.zero.GatheredParameters, or send a generator that gathers each in turn",
                    )
                start = len(local) * dist.get_rank(group)
                partitions[id(parameter)] = Partition(local, parameter.ds_shape, start, group, parameter.requires_grad)
            yield module, name, partitions[id(parameter)]
