"""What every transport between hosts promises. A subclass names the transport and gives the fixture `world`."""

import contextlib
import functools
import signal
import time

import pytest
import torch

import omnictl
from tests.conformance.process import eventually
from tests.system.network.actors import SIZE, WAYS, Engine, Keeper, Trainer, weights
from tests.system.network.hosts import Actor, together

each_way = pytest.mark.parametrize("way", WAYS)


class World(contextlib.ExitStack):
    """Starts engines and trainers, and ends them all. The trainer has the first host."""

    def __init__(self, hosts, device="cpu", env=dict):
        super().__init__()
        self.hosts, self._device, self._env = hosts, device, env

    def engine(self, host, listen=None, env=(), peers=False):
        env = {**self._env(), **dict(env)}
        return self.enter_context(Actor(host, Engine, listen or f"{host.ipv4}:0", self._device, peers, env=env))

    def engines(self, count):
        """In the order in which they relay."""
        return sorted((self.engine(host) for host in self.hosts[1 : count + 1]), key=lambda engine: engine.address())

    def gateway(self, engines):
        return self.enter_context(Actor(self.hosts[0], Keeper, [engine.address() for engine in engines])).address()

    def trainer(self, engines, wait=True):
        addresses = [engine if isinstance(engine, str) else engine.address() for engine in engines]
        trainer = self.enter_context(Actor(self.hosts[0], Trainer, addresses, self._device, env=self._env()))
        if wait:
            trainer.fleet("wait_ready", serving=False)
        return trainer


class ValueTests:
    """Makes `tests.conformance.transfers.TransferTests` ask for the transport, as its engines are on this host."""

    @contextlib.contextmanager
    def serving(self, specs, ranks):
        with super().serving(specs, ranks) as (address, fleet):
            for call in ("update_weights", "prepare"):
                setattr(fleet, call, functools.partial(getattr(fleet, call), transport=self.transport))
            yield address, fleet


class BetweenHostsTests:
    transport: str

    def update(self, trainer, seed, way="staged", **options):
        return trainer.update(seed, transport=self.transport, **WAYS[way], **options)

    def test_the_same_pairs_carry_weights_and_adapters_until_the_trainer_leaves(self, world):
        engines = world.engines(2)
        trainer = world.trainer(engines)
        for seed, (way, iterable) in enumerate([(way, iterable) for way in WAYS for iterable in (False, True)] * 2, 1):
            report = self.update(trainer, seed, way, iterable=iterable)
            assert (report.version, report.transport, report.wire_bytes) == (seed, self.transport, SIZE)
            assert all(engine.serves(seed) for engine in engines)
        for adapter in (1, 2):
            report, change = trainer.add_lora(adapter, transport=self.transport)
            expected = weights(seed)["0.weight"].sum(1) + torch.tensor(change)
            assert report.transport == self.transport
            assert all(torch.allclose(torch.tensor(engine.answer("policy")), expected, atol=0.05) for engine in engines)
        assert all(engine.served_only(*range(seed + 1)) for engine in engines)
        assert trainer.pairs_formed() == 1
        assert trainer.pairs() == 1 and sorted(engine.pairs() for engine in engines) == [1, 2]
        trainer.fleet("close")
        eventually(lambda: not any(actor.pairs() for actor in (trainer, *engines)), "the pairs to be destroyed")

    def test_a_joiner_gets_weights_and_an_adapter_from_a_peer_when_the_trainer_is_dead(self, world):
        first, joiner = engines = [world.engine(host, peers=True) for host in world.hosts[1:3]]
        with world.trainer([first]) as trainer:
            self.update(trainer, 1)
            trainer.add_lora(1, transport=self.transport)
        joiner.note_transports()
        world.gateway(engines)
        eventually(lambda: joiner.served_any(1), "the joiner to catch up")
        assert joiner.serves(1) and joiner.served_only(0, 1) and joiner.answer("policy") == first.answer("policy")
        assert joiner.transports() == {self.transport}
        eventually(lambda: not any(engine.pairs() for engine in engines), "the pairs to be destroyed")

    def test_a_joiner_whose_peer_dies_half_way_names_it_and_turns_to_another(self, world):
        lost, other, joiner = [world.engine(host, peers=True) for host in world.hosts[1:4]]
        with world.trainer([lost, other]) as trainer:
            self.update(trainer, 1)
        address = lost.address()
        lost.strike_while_serving_a_peer(signal.SIGKILL)
        world.gateway([lost, joiner])
        eventually(lambda: lost.state in "TZX", "the fault")
        began = time.monotonic()
        eventually(lambda: address in joiner.not_ready(), "the peer to be named")
        print(f"named {time.monotonic() - began:.2f} s after the fault")
        assert "had begun to write" in joiner.not_ready()
        world.gateway([other, joiner])
        eventually(lambda: not joiner.not_ready(), "the joiner to catch up")
        assert joiner.serves(1) and joiner.served_only(0, 1)

    def test_a_delta_sends_little(self, world):
        trainer = world.trainer(world.engines(2))
        assert self.update(trainer, 1, delta=True).wire_bytes == SIZE
        assert trainer.update_a_little(1, transport=self.transport, delta=True).wire_bytes < SIZE // 100

    def test_the_ranks_of_a_sharded_trainer_all_outlive_a_receiver(self, world, tmp_path):
        victim, survivor = engines = world.engines(2)
        ranks, address = [world.trainer(engines) for _ in range(3)], victim.address()
        for number, rank in enumerate(ranks):
            rank.start("join", tmp_path, number, len(ranks))
        for rank in ranks:
            rank.result()
        turns = [("staged", None), ("streamed", None), ("streamed", (victim.pid, signal.SIGKILL)), ("staged", None)]
        for seed, (way, fault) in enumerate(turns, 1):
            for rank in ranks:
                options = {"transport": self.transport, "min_replicas": 1, **WAYS[way]}
                rank.start("update", seed, fault if rank is ranks[1] else None, **options)
            assert [list(rank.result().dropped) for rank in ranks] == [[address] * (seed > 2)] * len(ranks)
            assert all(engine.serves(seed) for engine in engines[seed > 2 :])
        assert survivor.served_only(*range(seed + 1))

    def test_a_staged_update_arrives_while_the_engine_generates_and_commits_without_its_sender(self, world):
        [engine] = world.engines(1)
        trainer = world.trainer([engine])
        trainer.prepare(1, transport=self.transport)
        steps = engine.steps()
        eventually(lambda: engine.steps() > steps, "a step")
        assert engine.serves(0)
        trainer.abort_pairs()
        assert trainer.commit().version == 1
        assert engine.serves(1)
        self.update(trainer, 2)
        assert engine.serves(2)

    @pytest.mark.parametrize(
        ("way", "place"), [("staged", "first"), ("streamed", "first"), ("streamed", "relay"), ("staged", "last")]
    )
    def test_the_others_finish_the_update_in_which_a_receiver_is_killed(self, world, way, place):
        engines = world.engines(3)
        trainer = world.trainer(engines)
        self.update(trainer, 1, way)
        victim = engines.pop(("first", "relay", "last").index(place))
        address = victim.address()
        report = self.update(trainer, 2, way, fault=(victim.pid, signal.SIGKILL), min_replicas=2)
        print(f"finished {trainer.seconds_since_fault():.2f} s after the kill")
        assert list(report.dropped) == [address]
        assert all(engine.serves(2) for engine in engines)
        self.update(trainer, 3, way, min_replicas=2)
        assert all(engine.serves(3) and engine.served_only(0, 1, 2, 3) for engine in engines)

    @each_way
    def test_a_killed_receiver_is_named(self, world, way):
        victim, survivor = engines = world.engines(2)
        trainer, address = world.trainer(engines), victim.address()
        with pytest.raises(omnictl.Error, match=address) as caught:
            self.update(trainer, 1, way, fault=(victim.pid, signal.SIGKILL))
        print(f"named {trainer.seconds_since_fault():.2f} s after the kill")
        assert caught.value.reason == "UNREACHABLE"
        assert way == "streamed" or survivor.serves(0)
        self.update(trainer, 2, way, min_replicas=1)
        assert survivor.serves(2) and survivor.served_only(0, 1, 2)

    def test_a_frozen_relay_is_routed_around_and_joins_again(self, world):
        first, victim, last = engines = world.engines(3)
        trainer, address = world.trainer(engines), victim.address()
        self.update(trainer, 1, "streamed")
        report = self.update(trainer, 2, "streamed", fault=(victim.pid, signal.SIGSTOP), min_replicas=2)
        print(f"finished {trainer.seconds_since_fault():.2f} s after the freeze")
        assert list(report.dropped) == [address]
        victim.signal(signal.SIGCONT)
        eventually(trainer.idle, "the thawed replica to give up")
        assert first.serves(2) and last.serves(2)
        self.update(trainer, 3)
        assert all(engine.serves(3) and engine.served_only(0, 1, 2, 3) for engine in engines)

    def test_a_frozen_last_receiver_is_named_by_the_deadline(self, world):
        survivor, victim = engines = world.engines(2)
        trainer, address = world.trainer(engines), victim.address()
        with pytest.raises(omnictl.Error, match=address):
            self.update(trainer, 1, fault=(victim.pid, signal.SIGSTOP))
        print(f"named {trainer.seconds_since_fault():.2f} s after the freeze")
        assert survivor.serves(0) and survivor.served_only(0)

    def test_a_receiver_that_raises_is_left_behind(self, world):
        victim, survivor = engines = world.engines(2)
        trainer = world.trainer(engines)
        victim.refuse_writes()
        report = self.update(trainer, 1, "streamed", min_replicas=1)
        assert "a fault in the engine" in report.dropped[victim.address()]
        assert survivor.serves(1) and trainer.ready() == [False, True]
        self.update(trainer, 2, "streamed")
        assert all(engine.serves(2) and engine.served_only(0, 1, 2) for engine in engines)

    @pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
    def test_a_lost_rank_of_a_sharded_trainer_is_named_and_no_engine_serves_a_mix(self, world, tmp_path, fault):
        engines = world.engines(2)
        leader, lost = ranks = [world.trainer(engines) for _ in range(2)]
        for number, rank in enumerate(ranks):
            rank.start("join", tmp_path, number, len(ranks))
        for rank in ranks:
            rank.result()
        together(ranks, "update", 1, transport=self.transport)
        lost.start("update", 2, (lost.pid, signal.Signals[fault]), transport=self.transport)
        began = time.monotonic()
        with pytest.raises(omnictl.Error, match="rank 1"):
            self.update(leader, 2, timeout=4 if fault == "SIGSTOP" else 60)
        print(f"named after {time.monotonic() - began:.2f} s")
        assert all(engine.serves(1) and engine.served_only(0, 1) for engine in engines)

    @pytest.mark.parametrize(
        ("way", "fault"), [("staged", "SIGKILL"), ("streamed", "SIGKILL"), ("streamed", "SIGSTOP")]
    )
    def test_engines_outlive_their_sender(self, world, way, fault):
        engines = world.engines(2)
        lost, heir = world.trainer(engines), world.trainer(engines)
        lost.start("update", 1, (lost.pid, signal.Signals[fault]), transport=self.transport, **WAYS[way])
        eventually(lambda: lost.state in "TZX", "the fault")
        eventually(lambda: heir.idle() and not any(engine.pairs() for engine in engines), "the engines to give up")
        assert heir.ready() == [way == "staged"] * 2
        assert way == "streamed" or all(engine.serves(0) for engine in engines)
        self.update(heir, 2, way)
        assert all(engine.serves(2) and engine.served_only(0, 2) for engine in engines)
