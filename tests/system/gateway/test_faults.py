"""A replica in a process of its own freezes and thaws behind a gateway."""

import signal

from tests.system.gateway.site import (
    LORA,
    Replica,
    assert_serves,
    eventually,
    lora,
    saved,
    status_of,
    waits_for,
    weights,
)
from tests.system.network.hosts import Actor, Host


def test_a_frozen_replica_is_left_out_and_catches_up_when_it_thaws(site, tmp_path):
    steady, frozen = site.replica(), site.enter_context(Actor(Host(), Replica))
    address, gateway = frozen.where(), site.gateway(steady, frozen)
    fleet = site.connect(gateway)
    fleet.update_weights(weights(1), version=7)
    fleet.add_lora("gone", lora(1), config=LORA)

    frozen.signal(signal.SIGSTOP)
    waits_for(fleet, address, address)
    fleet.remove_lora("gone")
    # A rewind, so that the frozen one comes back with the higher version.
    report = fleet.update_weights(saved(tmp_path / "weights", weights(2)), version=3, rewind=True, min_replicas=1)
    assert list(report.dropped) == [address]
    assert_serves(steady, 3, weights(2))

    frozen.signal(signal.SIGCONT)
    eventually(lambda: (it := status_of(fleet, address)).ready and it.version == 3 and not it.loras)
    for replica in (steady, frozen):
        assert_serves(replica, 3, weights(2))
    assert not status_of(fleet, steady.address).loras


def test_a_stream_goes_on_without_a_replica_that_freezes_in_it(site):
    steady, frozen = site.replica(), site.enter_context(Actor(Host(), Replica))
    address, fleet = frozen.where(), site.connect(site.gateway(steady, frozen))
    with fleet.prepare(iter(weights(1).items()), max_staging_bytes=64, min_replicas=1) as update:
        frozen.signal(signal.SIGSTOP)
        assert list(update.commit().dropped) == [address]
    assert_serves(steady, 1, weights(1))

    frozen.signal(signal.SIGCONT)
    waits_for(fleet, address, "version 1")
    fleet.update_weights(weights(2))
    assert_serves(frozen, 2, weights(2))
