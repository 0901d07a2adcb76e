"""Gloo between network namespaces, and how `auto` mixes it with shared memory."""

import signal

import pytest

import omnictl
from omnictl.transport.gloo import Gloo
from tests.conformance import deltas, transfers
from tests.conformance.process import eventually
from tests.system.network.actors import WAYS
from tests.system.network.hosts import Actor
from tests.system.network.pairs import Member, PairTests
from tests.system.network.transfers import BetweenHostsTests, ValueTests, each_way


class TestPair(PairTests):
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
    home, one, other = world.hosts[:3]
    engines = [world.engine(home), world.engine(one), world.engine(other, f"{other.ipv6}:0")]
    trainer = world.trainer(engines)
    for seed in (1, 2):
        assert trainer.update(seed, iterable=seed == 2, **WAYS[way]).transport == "gloo+shm"
        assert all(engine.serves(seed) for engine in engines)


def test_a_trainer_under_torchrun_keeps_its_own_group(world):
    # The variables of a job on one host, with which neither side's own group could leave it.
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_ADDR": "127.0.0.1"}
    engine = world.engine(world.hosts[1], env=env)
    trainer = world.trainer([engine])
    trainer.start_default_group(env)
    trainer.update(1)
    trainer.fleet("close")
    assert engine.serves(1) and trainer.default_group_works()


def test_a_replica_that_restarts_gets_a_new_pair(world):
    steady, restarted = engines = world.engines(2)
    trainer, address = world.trainer(engines), restarted.address()
    trainer.update(1)
    restarted.__exit__()
    restarted = world.engine(world.hosts[2], address)
    restarted.address()
    trainer.fleet("wait_ready", serving=False)
    trainer.update(2)
    assert steady.serves(2) and restarted.serves(2)


def test_a_receiver_that_dies_half_way_through_a_payload_is_left_behind(world):
    victim, survivor = engines = world.engines(2)
    trainer, address = world.trainer(engines), victim.address()
    trainer.update(1)
    world.hosts[0].limit(8)
    world.callback(world.hosts[0].limit, None)
    received = victim.received_bytes()
    trainer.start("update", 2, iterable=True, min_replicas=1)  # one payload
    eventually(lambda: victim.received_bytes() > received + (1 << 20), "the payload to begin")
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


def test_the_trainer_sends_to_a_worker_that_its_relay_cannot_reach(world):
    engines = world.engines(3)
    trainer, last = world.trainer(engines), engines[-1].host
    for engine in engines[:2]:
        engine.host.shell(f"ip route add prohibit {last.ipv4}")
        world.callback(engine.host.shell, f"ip route del prohibit {last.ipv4}")
    for seed, way in enumerate([*WAYS, *WAYS], 1):
        trainer.update(seed, **WAYS[way])
        assert all(engine.serves(seed) for engine in engines)


@pytest.mark.parametrize(("transport", "cause"), [("shm", "on this host"), ("nccl", "not on an NVIDIA GPU")])
def test_a_transport_that_cannot_work_is_refused_with_the_cause(world, transport, cause):
    with pytest.raises(omnictl.Error, match=cause) as caught:
        world.trainer(world.engines(1)).update(1, transport=transport)
    assert caught.value.reason == "NO_TRANSPORT"
