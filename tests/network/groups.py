"""What every kind of group promises. A subclass gives the fixture `member`, which starts a `Member` on a host."""

import signal
import time

import pytest
import torch

import omnictl
from omnictl.deadline import Deadline
from tests.conformance.process import eventually
from tests.network.hosts import DEADLINE

SIZE = (9 << 20) + 3


class Member:
    def __init__(self, kind, device):
        self._kind, self._device = kind, torch.device(device)

    def card(self, rank, size, host):
        self._group = self._kind(rank, size, self._device, host)
        self._buffer = torch.zeros(SIZE, dtype=torch.uint8, device=self._group.device)
        return self._group.card(Deadline(DEADLINE))

    def form(self, cards, seconds=DEADLINE):
        self._group.form(cards, Deadline(seconds))

    def fill(self, seed):
        self._buffer.copy_(_values(seed))

    def holds(self, seed):
        return torch.equal(self._buffer.cpu(), _values(seed))

    def broadcast(self, seconds=DEADLINE):
        self._group.broadcast(self._buffer, Deadline(seconds))

    def close(self):
        return self._group.close(DEADLINE)


def _values(seed):
    return torch.randint(256, (SIZE,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def together(members, method, *args):
    for member in members:
        member.start(method, *args)
    return [member.result() for member in members]


def cards_of(members):
    return [member.card(rank, len(members), member.host.ipv4) for rank, member in enumerate(members)]


def check_broadcast(members, seed):
    members[0].fill(seed)
    together(members, "broadcast")
    assert all(together(members, "holds", seed))


class GroupTests:
    def test_a_group_that_one_never_joins_times_out_and_a_retry_works(self, member):
        members = [member(number) for number in range(3)]
        cards = cards_of(members)
        for joiner in members[:2]:
            joiner.start("form", cards, 0.5)
        for joiner in members[:2]:
            with pytest.raises(omnictl.Error, match="could not connect"):
                joiner.result()
        assert all(together(members, "close"))
        together(members, "form", cards_of(members))
        check_broadcast(members, 1)
        check_broadcast(members, 2)

    def test_a_late_sender_writes_nothing_into_a_buffer_that_was_given_up(self, member):
        members = sender, receiver = [member(number) for number in range(2)]
        together(members, "form", cards_of(members))
        sender.fill(1)
        sender.signal(signal.SIGSTOP)
        with pytest.raises(omnictl.Error, match="timed out"):
            receiver.broadcast(0.3)
        assert receiver.close()
        receiver.fill(2)
        sender.signal(signal.SIGCONT)
        with pytest.raises(omnictl.Error, match="could not broadcast"):
            sender.broadcast(1)
        time.sleep(0.1)
        assert receiver.holds(2)

    def test_closed_groups_leave_no_socket_or_thread(self, member):
        members = [member(number) for number in range(2)]
        counts = []
        for seed in range(4):
            together(members, "form", cards_of(members))
            check_broadcast(members, seed)
            assert all(together(members, "close"))
            counts = counts or members[1].holdings()
        eventually(lambda: all(map(int.__le__, members[1].holdings(), counts)), "the sockets and threads to go", 20)
