"""A replica that is behind takes the fleet's weights and adapters from one that has them."""

import threading

import pytest
import torch

from omnictl.worker import peer, peer_offer
from tests.helpers.toy import Toy, ToyModel, assert_holds, random_like
from tests.system.gateway.site import (
    LORA,
    PATIENCE,
    assert_kept_out,
    assert_serves,
    eventually,
    head,
    healthy,
    lora,
    saved,
    status_of,
    waits_for,
    weights,
)

SPECS = {
    "rows": ((11, 6), torch.bfloat16, 0),
    "columns": ((9, 7), torch.bfloat16, 1),
    "whole": ((4,), torch.float32),
    "scalar": ((), torch.float32),
}


def caught_up(site, replica):
    replica = site.restart(replica, peers=True)
    eventually(lambda: healthy(replica.address))
    return replica


def test_weights_and_adapters_come_with_no_trainer_and_are_passed_on(site):
    first, second = site.replica(peers=True), site.replica(peers=True)
    gateway = site.gateway(first, second)
    with site.connect(gateway) as trainer:
        trainer.update_weights(weights(1), version=7)
        trainer.update_weights(head(2), partial=True)
        for name, seed in (("policy", 1), ("policy", 2), ("judge", 3), ("gone", 4)):
            trainer.add_lora(name, lora(seed), config=LORA)
        trainer.remove_lora("gone")
    second = caught_up(site, second)
    first = caught_up(site, first)
    fleet, held = site.connect(gateway), weights(1) | head(2)
    for replica in (first, second):
        assert_serves(replica, 8, held, "policy", lora(2))
        assert_serves(replica, 8, held, "judge", lora(3))
        listed = status_of(fleet, replica.address).message.loras
        assert [(adapter.name, adapter.version) for adapter in listed] == [("judge", 1), ("policy", 2)]
    assert fleet.verify(held).ok and fleet.verify(lora(2), lora="policy", config=LORA).ok
    assert fleet.update_weights(weights(3)).version == 9
    assert_serves(first, 9, weights(3), "policy", lora(2))


def test_a_plain_connection_heals_a_replica_that_was_changed_directly(site):
    odd, other = site.replica(peers=True), site.replica(peers=True)
    fleet = site.connect(odd, other)
    fleet.update_weights(head(1), partial=True)
    with site.connect(odd) as stranger:
        stranger.update_weights(weights(5))
    eventually(lambda: status_of(fleet, odd.address).version == 1 and healthy(odd.address))
    assert_serves(odd, 1, weights(0) | head(1))


def test_it_gets_what_a_rollback_brought_back_or_what_lost_files_held(site, tmp_path):
    (_, joiner), fleet = site.fleet(peers=True)
    fleet.update_weights(saved(tmp_path / "latest", weights(1)))
    fleet.update_weights(weights(2), keep_previous=True)
    fleet.rollback()
    saved(tmp_path / "latest", weights(3))
    assert_serves(caught_up(site, joiner), 3, weights(1))


def test_one_that_waits_for_weights_gets_those_that_no_update_wrote_too(site):
    first = site.enter_context(Toy(SPECS))
    tensors = random_like(SPECS, 1)
    first.models[0].load(tensors.items())
    site.connect(first).update_weights({"whole": tensors["whole"]}, partial=True)
    joiner = site.enter_context(Toy(SPECS, wait_for_weights=True))
    site.connect(site.gateway(first.address, joiner.address)).wait_ready()
    assert_holds(joiner.address, SPECS, tensors)


def test_the_ranks_may_share_the_model_in_another_way(site, monkeypatch):
    monkeypatch.setitem(peer.BUCKET_BYTES, "cpu", 32)
    first, tensors = site.enter_context(Toy(SPECS, ranks=2)), random_like(SPECS, 1)
    site.connect(first).update_weights(tensors)
    joiners = [site.enter_context(Toy(SPECS, ranks, wait_for_gateway=True)) for ranks in (1, 2, 3)]
    site.connect(site.gateway(*(toy.address for toy in (first, *joiners)))).wait_ready()
    for joiner in joiners:
        assert_holds(joiner.address, SPECS, tensors)


@pytest.mark.parametrize("repacks", [False, True])
def test_a_processed_layer_is_served_only_if_it_holds_what_was_sent(site, monkeypatch, repacks):
    def reload(model, tensors, layers, _options):
        model.load(tensors)
        if layers and repacks:
            model.module.t0.copy_(model.module.t0.flip(0))

    monkeypatch.setattr(ToyModel, "processed", lambda _model: {"t0": "layer"})
    monkeypatch.setattr(ToyModel, "reload", reload)
    first, tensors = site.enter_context(Toy(SPECS, ranks=2)), random_like(SPECS, 1)
    site.connect(first).update_weights(tensors)
    joiner = site.enter_context(Toy(SPECS, ranks=2, wait_for_gateway=True))
    fleet = site.connect(site.gateway(first.address, joiner.address))
    if repacks:
        waits_for(fleet, joiner.address, "has repacked rows")
        assert_holds(joiner.address, SPECS, {name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    else:
        fleet.wait_ready()
        assert_holds(joiner.address, SPECS, tensors)


def test_another_dtype_is_refused(site):
    first = site.enter_context(Toy(SPECS))
    site.connect(first).update_weights(random_like(SPECS, 1))
    joiner = site.enter_context(Toy(SPECS | {"rows": ((11, 6), torch.float32, 0)}, wait_for_gateway=True))
    waits_for(site.connect(site.gateway(first.address, joiner.address)), joiner.address, "rows in another dtype")


def test_a_replica_without_peers_gives_nothing_away(site):
    (_, joiner), fleet = site.fleet()
    fleet.update_weights(weights(1))
    joiner = site.restart(joiner, peers=True)
    waits_for(fleet, joiner.address, "could not be loaded from a peer")
    assert_kept_out(joiner)


def test_a_peer_that_is_updated_half_way_never_makes_a_mix(site, monkeypatch):
    pack, packs, half_way, go_on = peer_offer.PeerOffer.pack, iter(range(99)), threading.Event(), threading.Event()

    def slow_pack(offer, shards, size):
        if next(packs) == 4:  # after the trial, and after three buckets of which one has been written
            half_way.set()
            assert go_on.wait(PATIENCE)
        return pack(offer, shards, size)

    monkeypatch.setitem(peer.BUCKET_BYTES, "cpu", 16)
    monkeypatch.setattr(peer_offer.PeerOffer, "pack", slow_pack)
    (other, joiner), fleet = site.fleet(peers=True)
    fleet.update_weights(weights(1))
    joiner = site.restart(joiner, peers=True)
    assert half_way.wait(PATIENCE)
    site.connect(other).update_weights(weights(2))
    go_on.set()
    waits_for(fleet, joiner.address, "failed after it had begun to write")
    assert_kept_out(joiner)
    version = fleet.update_weights(weights(3)).version
    assert_serves(joiner, version, weights(3))
