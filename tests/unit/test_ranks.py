"""How a trainer's ranks find the same update."""

import datetime
import threading

import pytest
import torch.distributed as dist

from omnictl.client.ranks import Ranks
from omnictl.deadline import Deadline
from tests.conformance.base import in_background


@pytest.mark.parametrize("ends", ["before its look", "after its look"])
def test_a_rank_that_failed_early_does_not_join_that_update_again_as_it_ends(monkeypatch, ends):
    store = dist.HashStore()
    store.set_timeout(datetime.timedelta(seconds=20))
    second = []

    def join(rank):
        return Ranks(dist.ProcessGroup(store, rank, 3), Deadline(20))

    def end_the_first_update():
        in_background(join, 2).result().leave()
        first_leader.result().leave()
        second.extend(in_background(join, rank) for rank in (0, 2))

    class Overtaking:
        """The others end the first update just as this thread's rank looks whether it has joined that one."""

        def __getattr__(self, name):
            return getattr(store, name)

        def check(self, keys):
            found = store.check(keys)
            if "joined" in keys[0] and threading.get_ident() == overtaken_thread and not second:
                end_the_first_update()
                return found if ends == "after its look" else store.check(keys)
            return found

    overtaken_thread = None
    monkeypatch.setattr(dist.distributed_c10d, "_get_process_group_store", lambda _group: Overtaking())
    first_leader = in_background(join, 0)
    join(1).leave()
    overtaken_thread = threading.get_ident()
    overtaken = join(1)
    second[0].result().broadcast("step", "second")
    assert overtaken.broadcast("step", None) == "second"
