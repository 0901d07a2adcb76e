"""Stands in for the NCCL communicator of vLLM's own weight transfer. Its sender, routes and receiver stay real."""

import torch
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common


class Communicator:
    """Broadcasts through the store by which the ranks have met."""

    def __init__(self, master_address, master_port, rank, world_size, device):
        self.rank, self.device = rank, "cpu"
        self._group = StatelessProcessGroup.create(master_address, master_port, rank, world_size)

    def broadcast(self, tensor, src, stream):
        values = self._group.broadcast_obj(tensor.detach() if self.rank == src else None, src)
        if self.rank != src:
            tensor.copy_(values)

    def destroy(self):
        """The store closes when it is collected."""


def install(replace=setattr):
    replace(nccl_common, "stateless_init_process_group", Communicator)
    for name in ("current_device_index", "current_stream", "empty_cache", "synchronize"):
        replace(torch.accelerator, name, lambda *_: None)
