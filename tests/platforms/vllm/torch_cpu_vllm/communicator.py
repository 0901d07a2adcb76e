"""The collectives that data-parallel ranks need to share their experts, which vLLM has only for GPUs."""

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_gatherv(self, rows, dim=0, sizes=None):
        if isinstance(rows, list):
            return [self.all_gatherv(each, dim, sizes) for each in rows]
        sizes = sizes or [len(rows)] * self.world_size
        whole = rows.new_zeros(sum(sizes), *rows.shape[1:])
        whole.split(sizes)[self.rank_in_group].copy_(rows)
        return self.all_reduce(whole)

    def reduce_scatterv(self, rows, dim=0, sizes=None):
        return self.all_reduce(rows.clone()).split(sizes or len(rows) // self.world_size)[self.rank_in_group]
