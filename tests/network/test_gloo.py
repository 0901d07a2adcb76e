"""Gloo between network namespaces, and how `auto` mixes it with shared memory."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import omnictl
from omnictl.deadline import Deadline
from omnictl.transport.gloo import Gloo
from omnictl.worker.remote import RemoteLink, Turn
from tests import deltas, transfers
from tests.conformance.process import eventually
from tests.network.actors import WAYS
from tests.network.groups import GroupTests, Member
from tests.network.hosts import DEADLINE, Actor
from tests.network.transfers import BetweenHostsTests, ValueTests, each_way


class TestGroup(GroupTests):
    @pytest.fixture
    def member(self, world):
        return lambda number: world.enter_context(Actor(world.hosts[number], Member, Gloo, "cpu"))


class TestValues(ValueTests, transfers.TransferTests):
    transport, seeds = "gloo", 4


class TestDeltas(deltas.DeltaTests):
    transport = "gloo"


class TestBetweenHosts(BetweenHostsTests):
    transport = "gloo"


@each_way
def test_near_and_far_replicas_take_one_update_over_ipv4_and_ipv6(world, way):
    home, one, other, _ = world.hosts
    engines = [world.engine(home), world.engine(one), world.engine(other, f"{other.ipv6}:0")]
    trainer = world.trainer(engines)
    for seed in (1, 2):
        assert trainer.update(seed, iterable=seed == 2, **WAYS[way]).transport == "gloo+shm"
        assert all(engine.serves(seed) for engine in engines)


def test_a_turn_passes_on_in_order_and_never_to_a_link_that_has_left():
    turn, (first, gone, last) = Turn(), (RemoteLink(None, None) for _ in range(3))
    turn.take(first, Deadline(0))
    with pytest.raises(omnictl.Error, match="turn"):
        turn.take(gone, Deadline(0))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(turn.take, last, Deadline(DEADLINE))
        assert not wait([waiting], 0.1).done
        turn.give_up(first)
        waiting.result()


def test_a_trainer_under_torchrun_keeps_its_own_group(world):
    # The variables of a job on one host, with which neither side's own group could leave it.
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_ADDR": "127.0.0.1"}
    engine = world.engine(world.hosts[1], env=env)
    trainer = world.trainer([engine])
    trainer.start_default_group(env)
    trainer.update(1)
    trainer.fleet("close")
    assert engine.serves(1) and trainer.default_group_works()


def test_a_replica_that_restarts_joins_a_new_group(world):
    steady, restarted = engines = world.engines(2)
    trainer, address = world.trainer(engines), restarted.address()
    trainer.update(1)
    restarted.__exit__()
    restarted = world.engine(world.hosts[2], address)
    restarted.address()
    trainer.fleet("wait_ready", serving=False)
    trainer.update(2)
    assert steady.serves(2) and restarted.serves(2)


def test_a_receiver_that_dies_half_way_through_a_broadcast_is_left_behind(world):
    victim, survivor = engines = world.engines(2)
    trainer, address = world.trainer(engines), victim.address()
    trainer.update(1)
    world.hosts[0].limit(8)
    world.callback(world.hosts[0].limit, None)
    received = victim.received_bytes()
    trainer.start("update", 2, iterable=True, min_replicas=1)  # one broadcast
    eventually(lambda: victim.received_bytes() > received + (1 << 20), "the broadcast to begin")
    victim.signal(signal.SIGKILL)
    world.hosts[0].limit(None)
    assert list(trainer.result().dropped) == [address]
    assert survivor.serves(2)


def test_the_others_finish_when_a_host_is_cut_off(world):
    victim, survivor = engines = world.engines(2)
    trainer, address = world.trainer(engines), victim.address()
    world.callback(world.hosts[0].shell, f"ip route del blackhole {victim.host.ipv4}")
    report = trainer.update(1, f"ip route add blackhole {victim.host.ipv4}", min_replicas=1)
    assert list(report.dropped) == [address]
    assert survivor.serves(1) and victim.serves(0)


def test_workers_that_cannot_reach_each_other_refuse_the_update_and_go_on_serving(world):
    one, other = engines = world.engines(2)
    trainer = world.trainer(engines)
    other.host.shell(f"ip route add prohibit {one.host.ipv4}")
    try:
        with pytest.raises(omnictl.Error, match=r"gloo could not .* must reach each other"):
            trainer.update(1)
        status, printed = trainer.doctor()
    finally:
        other.host.shell(f"ip route del prohibit {one.host.ipv4}")
    assert status == 1 and "must reach each other" in printed
    assert one.serves(0) and other.serves(0)
    trainer.update(2)
    assert one.serves(2) and other.serves(2)


@pytest.mark.parametrize(("transport", "cause"), [("shm", "on this host"), ("nccl", "not on an NVIDIA GPU")])
def test_a_transport_that_cannot_work_is_refused_with_the_cause(world, transport, cause):
    with pytest.raises(omnictl.Error, match=cause) as caught:
        world.trainer(world.engines(1)).update(1, transport=transport)
    assert caught.value.reason == "NO_TRANSPORT"
