"""How a trainer's ranks find the same update."""

import torch.distributed as dist

from omnictl.client.ranks import Ranks
from omnictl.deadline import Deadline
from tests.conformance.base import in_background


def test_a_rank_that_failed_early_does_not_join_that_update_again_as_it_ends(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(dist.distributed_c10d, "_get_process_group_store", lambda _group: store)
    second = []

    def join(rank, kind=Ranks):
        return kind(dist.ProcessGroup(store, rank, 3), Deadline(20))

    class Overtaken(Ranks):
        """The others end the first update just after this rank has seen it open."""

        def peek(self, key):
            if not second:
                join(2).leave()
                first_leader.result().leave()
                second.extend(in_background(join, rank) for rank in (0, 2))
            return super().peek(key)

    first_leader = in_background(join, 0)
    join(1).leave()
    overtaken = join(1, Overtaken)
    second[0].result().broadcast("step", "second")
    assert overtaken.broadcast("step", None) == "second"
