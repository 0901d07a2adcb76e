"""What every kind of pair promises. A subclass gives the fixture `member`, which starts a `Member` on a host."""

import signal
import time

import pytest
import torch

import omnictl
from omnictl.deadline import Deadline
from tests.conformance.process import eventually
from tests.system.network.hosts import DEADLINE, together

SIZE = (9 << 20) + 3


class Member:
    def __init__(self, kind, device):
        self._kind, self._device = kind, torch.device(device)

    def handshake(self, rank, host):
        self._pair = self._kind(rank, self._device, host)
        self._buffer = torch.zeros(SIZE, dtype=torch.uint8, device=self._pair.device)
        return self._pair.handshake(Deadline(DEADLINE))

    def connect(self, handshakes, seconds=DEADLINE):
        self._pair.connect(handshakes[1 - self._pair.rank])
        self._pair.wait_until_connected(Deadline(seconds))

    def fill(self, seed):
        self._buffer.copy_(_values(seed))

    def holds(self, seed):
        return torch.equal(self._buffer.cpu(), _values(seed))

    def move(self, seconds=DEADLINE):
        self._pair.move(self._buffer, Deadline(seconds))

    def close(self):
        return self._pair.close(DEADLINE)


def _values(seed):
    return torch.randint(256, (SIZE,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def handshakes_of(members):
    return [member.handshake(rank, member.host.ipv4) for rank, member in enumerate(members)]


def check_move(members, seed):
    members[0].fill(seed)
    together(members, "move")
    assert all(together(members, "holds", seed))


class PairTests:
    def test_a_pair_that_one_never_joins_times_out_and_a_retry_works(self, member):
        members = [member(number) for number in range(2)]
        handshakes = handshakes_of(members)
        with pytest.raises(omnictl.Error, match=r"could not (connect|receive)"):
            members[1].connect(handshakes, 0.5)
            members[1].move(0.5)
        assert all(together(members, "close"))
        together(members, "connect", handshakes_of(members))
        check_move(members, 1)
        check_move(members, 2)

    def test_a_late_sender_writes_nothing_into_a_buffer_that_was_given_up(self, member):
        members = sender, receiver = [member(number) for number in range(2)]
        together(members, "connect", handshakes_of(members))
        sender.fill(1)
        sender.signal(signal.SIGSTOP)
        with pytest.raises(omnictl.Error, match="timed out"):
            receiver.move(0.3)
        assert receiver.close()
        receiver.fill(2)
        sender.signal(signal.SIGCONT)
        with pytest.raises(omnictl.Error, match="could not send"):
            sender.move(1)
        time.sleep(0.1)
        assert receiver.holds(2)

    def test_closed_pairs_leave_no_socket_or_thread(self, member):
        members = [member(number) for number in range(2)]
        counts = []
        for seed in range(4):
            together(members, "connect", handshakes_of(members))
            check_move(members, seed)
            assert all(together(members, "close"))
            counts = counts or members[1].holdings()
        eventually(lambda: all(map(int.__le__, members[1].holdings(), counts)), "the sockets and threads to go", 20)
