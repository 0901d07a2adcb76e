"""What crosses the wire, as the kernel counts it."""

import pytest
import torch

import omnictl
from tests.system.network.hosts import Actor, together
from tests.system.network.spread import Owner, Spread, layers, size_of

SPECS = layers(4, 512)
SIZE = size_of(SPECS)


def traffic(hosts, action):
    """What each host receives and sends meanwhile."""
    before = [host.traffic() for host in hosts]
    action()
    return [
        (host.traffic()[0] - got, host.traffic()[1] - sent) for host, (got, sent) in zip(hosts, before, strict=True)
    ]


def test_each_of_four_ranks_gets_its_slices_and_one_model_leaves_a_sharded_trainer(world, tmp_path):
    home, *far = world.hosts
    replicas = [Spread(world, tmp_path, hosts, SPECS) for hosts in (far[:4], far[4:8])]
    owners = [world.enter_context(Actor(home, Owner, SPECS, tmp_path, rank, 2, SIZE // 8)) for rank in range(2)]
    together(owners, "connect", [replica.address for replica in replicas])
    for seed, budget in enumerate((None, None, SIZE // 4), 1):
        counts = traffic(world.hosts, lambda: together(owners, "update", seed, max_staging_bytes=budget))  # noqa: B023
        assert all(replica.holds(seed) for replica in replicas)
        assert SIZE < counts[0][1] < 1.1 * SIZE
        assert all(SIZE / 4 < received < 1.1 * size_of(SPECS, 0, 4) for received, _ in counts[1:])


@pytest.mark.parametrize("iterable", [False, True])
def test_what_every_rank_reads_leaves_the_trainer_once(world, tmp_path, iterable):
    specs = {**SPECS, **{f"router{index}": ((512, 1024), torch.float32) for index in range(4)}}
    home, *far = world.hosts
    replicas = [Spread(world, tmp_path, hosts, specs) for hosts in (far[:2], far[2:4])]
    owner = world.enter_context(Actor(home, Owner, specs))
    owner.connect([replica.address for replica in replicas])
    for seed in (1, 2):
        counts = traffic(world.hosts[:5], lambda: owner.update(seed, iterable))  # noqa: B023
        assert all(replica.holds(seed) for replica in replicas)
        assert counts[0][1] < 1.1 * size_of(specs)
        assert all(received < 1.1 * size_of(specs, 0, 2) for received, _ in counts[1:])


def test_replicas_that_share_the_model_in_different_ways_take_one_update(world, tmp_path):
    home, *far = world.hosts
    replicas = [Spread(world, tmp_path, hosts, SPECS) for hosts in (far[:1], far[1:3], far[3:6])]
    owner = world.enter_context(Actor(home, Owner, SPECS, bucket=SIZE // 7))
    owner.connect([replica.address for replica in replicas])
    for seed, (iterable, budget) in enumerate([(False, None), (True, None), (False, SIZE // 3), (True, SIZE // 3)]):
        owner.update(seed, iterable, max_staging_bytes=budget)
        assert all(replica.holds(seed) for replica in replicas)


def test_an_engine_on_two_hosts_may_listen_on_every_interface_but_not_on_loopback(world, tmp_path):
    """The hosts' names resolve nowhere."""
    home, *far = world.hosts
    with pytest.raises(omnictl.Error, match=r"rank 1: .* give --listen this host's IP address"):
        Spread(world, tmp_path, far[:2], SPECS, listen="127.0.0.1:0")
    replica = Spread(world, tmp_path, far[:2], SPECS, listen="0.0.0.0:0")
    owner = world.enter_context(Actor(home, Owner, SPECS))
    owner.connect([f"{far[0].ipv4}:{replica.address.rpartition(':')[2]}"])
    owner.update(1)
    assert replica.holds(1)
