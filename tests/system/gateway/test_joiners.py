"""A new or restarted replica serves nothing until it has the fleet's weights and adapters."""

import shutil
import socket

import pytest
import torch

import omnictl
from tests.helpers.toy import Toy, assert_holds, random_like
from tests.system.gateway.site import (
    LORA,
    assert_kept_out,
    assert_serves,
    eventually,
    head,
    lora,
    saved,
    status_of,
    waits_for,
    weights,
)


def test_it_waits_for_a_gateway_but_not_for_a_first_update(site):
    replica = site.replica(wait_for_gateway=True)
    assert_kept_out(replica)
    site.gateway(replica)
    site.connect(replica).wait_ready()
    assert_serves(replica, 0, weights(0))


@pytest.mark.parametrize("wait_for_gateway", [True, False])
def test_a_restart_on_the_same_address_is_not_ready_until_the_next_update(site, wait_for_gateway):
    (other, first), fleet = site.fleet()
    fleet.update_weights(weights(1), version=7)
    incarnation = status_of(fleet, first.address).message.header.incarnation
    second = site.restart(first, wait_for_gateway=wait_for_gateway)
    status = waits_for(fleet, second.address, "version 7 of the weights")
    assert (status.ready, status.version) == (False, 0) and status.message.header.incarnation != incarnation
    assert_kept_out(second)
    assert_serves(other, 7, weights(1))

    assert fleet.update_weights(weights(2)).version == 8
    assert_serves(second, 8, weights(2))


def test_it_waits_for_each_adapter_and_needs_no_weights_where_only_adapters_are_trained(site):
    (_, joiner), fleet = site.fleet()
    fleet.add_lora("reference", lora(1), config=LORA)
    fleet.add_lora("policy", lora(2), config=LORA)
    joiner = site.restart(joiner)
    waits_for(fleet, joiner.address, "version 1 of adapter 'policy'")
    assert fleet.add_lora("policy", lora(3), config=LORA).version == 2
    assert_kept_out(joiner)
    fleet.add_lora("reference", lora(1), config=LORA)
    assert_serves(joiner, 0, weights(0), "policy", lora(3))
    assert_serves(joiner, 0, weights(0), "reference", lora(1))


def test_files_are_loaded_without_the_trainer_even_by_a_new_gateway(site, tmp_path):
    other, joiner = site.replica(), site.replica()
    gateway = site.gateway(other, joiner)
    with site.connect(gateway) as fleet:
        fleet.update_weights(saved(tmp_path / "weights", weights(1)), version=7)
        fleet.add_lora("policy", saved(tmp_path / "adapter", lora(2)), config=LORA | {"lora_alpha": 8})
    gateway.close()
    joiner = site.restart(joiner)
    site.gateway(joiner, other)
    site.connect(joiner).wait_ready()
    doubled = lora(2) | {"head.lora_B.weight": 2 * lora(2)["head.lora_B.weight"]}
    assert_serves(joiner, 7, weights(1), "policy", doubled)


@pytest.mark.parametrize("folder", ["weights", "adapter"])
def test_overwritten_files_are_never_served_under_the_old_version(site, tmp_path, folder):
    (other, joiner), fleet = site.fleet()
    make = {"weights": weights, "adapter": lora}[folder]
    push = fleet.update_weights if folder == "weights" else lambda files: fleet.add_lora("policy", files)
    push(saved(tmp_path / "latest", make(1)))
    files = saved(tmp_path / "latest", make(2))
    other.close()  # so only the gateway's memory has the digest
    joiner = site.restart(joiner)
    status = waits_for(fleet, joiner.address, "no longer holds")
    assert (status.version, list(status.loras)) == (0, [])
    assert_kept_out(joiner)

    other = site.restart(other)
    waits_for(fleet, other.address, "no longer holds")
    assert push(files).version == 2
    wanted = (2, weights(2)) if folder == "weights" else (0, weights(0), "policy", lora(2))
    assert_serves(joiner, *wanted)


def test_files_that_come_late_are_loaded_then(site, tmp_path):
    (_, joiner), fleet = site.fleet()
    fleet.update_weights(saved(tmp_path / "weights", weights(1)))
    shutil.move(tmp_path / "weights", tmp_path / "unmounted")
    joiner = site.restart(joiner)
    waits_for(fleet, joiner.address, "could not be loaded")
    shutil.move(tmp_path / "unmounted", tmp_path / "weights")
    fleet.wait_ready()
    assert_serves(joiner, 1, weights(1))


def test_it_waits_only_for_tensors_that_the_fleet_was_sent(site):
    (_, joiner), fleet = site.fleet()
    fleet.update_weights(head(1), partial=True)
    joiner = site.restart(joiner)
    assert "body" not in waits_for(fleet, joiner.address, "head.bias").not_ready
    fleet.update_weights(head(2), partial=True)
    assert_serves(joiner, 2, weights(0) | head(2))


def test_a_partial_update_does_not_pass_it_off_as_up_to_date(site):
    (_, joiner), fleet = site.fleet()
    fleet.update_weights(weights(1))
    joiner = site.restart(joiner)
    waits_for(fleet, joiner.address, "version 1")
    fleet.update_weights(head(2), partial=True)
    assert "head" not in waits_for(fleet, joiner.address, "body.bias").not_ready
    assert_kept_out(joiner)


def test_versions_go_on_rising_when_every_replica_has_restarted(site):
    [replica], fleet = site.fleet(1)
    fleet.update_weights(weights(1), version=7)
    replica = site.restart(replica)
    waits_for(fleet, replica.address, "version 7")
    with pytest.raises(omnictl.Error, match="the fleet's 7"):
        fleet.update_weights(weights(2), version=3)
    assert fleet.update_weights(weights(2)).version == 8
    assert_serves(replica, 8, weights(2))


def test_a_rewind_is_the_fleets_version(site, tmp_path):
    (other, joiner), fleet = site.fleet()
    fleet.update_weights(weights(1), version=7)
    fleet.update_weights(saved(tmp_path / "weights", weights(2)), version=3, rewind=True)
    joiner = site.restart(joiner)
    site.connect(joiner).wait_ready()
    for replica in (other, joiner):
        assert_serves(replica, 3, weights(2))


@pytest.mark.parametrize("first", ["both", "stale", "fresh"])
def test_a_new_gateway_knows_a_replica_that_missed_a_rewind_and_a_removal(site, monkeypatch, first):
    fresh, stale = site.replica(), site.replica()
    found = [stale, fresh]
    monkeypatch.setattr("omnictl.gateway.discovery._finder", lambda *_: lambda: [replica.address for replica in found])
    gateway = site.gateway(stale, fresh)
    fleet = site.connect(gateway)
    fleet.update_weights(weights(1), version=7)
    for name in ("gone", "again", "again"):
        fleet.add_lora(name, lora(1), config=LORA)
    found = [fresh]
    fleet.update_weights(weights(2), version=3, rewind=True)
    fleet.remove_lora("gone")
    fleet.remove_lora("again")
    fleet.add_lora("again", lora(2), config=LORA)
    gateway.close()

    found = {"both": [stale, fresh], "stale": [stale], "fresh": [fresh]}[first]
    fleet = site.connect(site.gateway(stale, fresh))
    assert len(fleet.status().replicas) == len(found)
    found = [stale, fresh]
    assert "version 1 of adapter 'again'" in waits_for(fleet, stale.address, "version 3 of the weights").not_ready
    assert "gone" not in status_of(fleet, stale.address).loras
    assert_kept_out(stale)
    assert_serves(fresh, 3, weights(2), "again", lora(2))
    assert status_of(fleet, fresh.address).loras == ["again"]


def test_files_have_one_digest_however_the_ranks_share_them(site, tmp_path):
    specs = {
        "rows": ((5, 6), torch.bfloat16, 0),
        "columns": ((3, 7), torch.bfloat16, 1),
        "whole": ((4,), torch.float32),
    }
    tensors = {name: tensor.float() for name, tensor in random_like(specs, 1).items()}
    first = site.enter_context(Toy(specs, ranks=2))
    site.connect(first).update_weights(random_like(specs, 2))
    site.connect(first).update_weights(saved(tmp_path / "weights", tensors))
    joiners = [site.enter_context(Toy(specs, ranks, wait_for_gateway=True)) for ranks in (1, 3)]
    site.connect(site.gateway(*(replica.address for replica in (first, *joiners)))).wait_ready()
    for joiner in joiners:
        assert_holds(joiner.address, specs, tensors)


def test_a_rollback_reaches_the_fleet_but_never_a_joiners_own_first_weights(site):
    (other, joiner), fleet = site.fleet()
    fleet.update_weights(weights(1))
    fleet.update_weights(weights(2), keep_previous=True)
    assert fleet.rollback().version == 3
    for replica in (other, joiner):
        assert_serves(replica, 3, weights(1))

    joiner = site.restart(joiner)
    waits_for(fleet, joiner.address, "version 3")
    fleet.update_weights(weights(2), keep_previous=True)
    with pytest.raises(omnictl.Error, match=joiner.address):
        fleet.rollback()
    for replica in (other, joiner):
        assert_serves(replica, 4, weights(2))


def test_replicas_come_and_go_with_their_dns_records(site, monkeypatch, tmp_path):
    first = site.replica()
    port = int(first.address.rpartition(":")[2])
    second, hosts = site.replica(f"127.0.0.2:{port}", wait_for_gateway=True), ["127.0.0.1"]
    records = lambda *_, **__: [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port)) for host in hosts]  # noqa: E731
    monkeypatch.setattr(socket, "getaddrinfo", records)
    fleet = site.connect(site.gateway(f"dns://rollout:{port}"))
    fleet.update_weights(saved(tmp_path / "weights", weights(1)))
    assert_kept_out(second)

    hosts.append("127.0.0.2")
    site.connect(second).wait_ready()
    assert_serves(second, 1, weights(1))
    first.close()
    del hosts[0]
    eventually(lambda: len(fleet.status().replicas) == 1)
    assert fleet.update_weights(weights(2)).replicas == [second.address]
