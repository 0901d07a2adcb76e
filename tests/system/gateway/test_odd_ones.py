"""Only the fleet's own updates say what the fleet holds, on a plain connection and through a gateway."""

import pytest

from omnictl.ledger import Ledger
from omnictl.members import Members
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest
from tests.conformance.base import refusal
from tests.system.gateway.site import (
    LORA,
    PATIENCE,
    assert_kept_out,
    assert_serves,
    eventually,
    head,
    lora,
    saved,
    states,
    status_of,
    waits_for,
    weights,
)


def restarted(site, fleet, replica):
    """With default flags, as an engine comes back after a crash."""
    replica = site.restart(replica, wait_for_gateway=False)
    fleet.wait_ready(serving=False)
    return replica


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_part_never_serves_on_a_restarted_replicas_base(site, connect, size, streamed):
    replicas = [site.replica() for _ in range(size)]
    fleet = connect(*replicas)
    fleet.update_weights(weights(1), version=5)
    odd = restarted(site, fleet, replicas.pop())
    part = iter(head(2).items()) if streamed else head(2)
    assert fleet.update_weights(part, partial=True, max_staging_bytes=64 if streamed else None).version == 6
    assert_kept_out(odd)
    for replica in replicas:
        assert_serves(replica, 6, weights(1) | head(2))
    assert fleet.update_weights(weights(3)).version == 7
    assert_serves(odd, 7, weights(3))


def test_an_adapter_never_serves_on_a_restarted_replicas_base(site, connect):
    other, odd = site.replica(), site.replica()
    fleet = connect(other, odd)
    fleet.update_weights(weights(1), version=5)
    odd = restarted(site, fleet, odd)
    fleet.add_lora("policy", lora(1), config=LORA)
    assert_kept_out(odd)
    assert_serves(other, 5, weights(1), "policy", lora(1))

    other = restarted(site, fleet, other)
    with refusal("NOT_READY", "send the weights"):
        fleet.add_lora("policy", lora(2), config=LORA)
    fleet.update_weights(weights(2))
    fleet.add_lora("policy", lora(2), config=LORA)
    for replica in (other, odd):
        assert_serves(replica, 6, weights(2), "policy", lora(2))


@pytest.mark.parametrize("place", [0, 1])
def test_a_new_trainer_finds_the_replica_that_has_restarted(site, connect, place):
    replicas = [site.replica(), site.replica()]
    with connect(*replicas) as fleet:
        fleet.update_weights(weights(1), version=5)
    replicas[place] = site.restart(replicas[place], wait_for_gateway=False)
    fleet = connect(*replicas)
    fleet.wait_ready(serving=False)
    assert fleet.update_weights(head(2), partial=True).version == 6
    assert_kept_out(replicas[place])
    assert_serves(replicas[1 - place], 6, weights(1) | head(2))


@pytest.mark.parametrize("form", ["mapping", "generator"])
def test_a_delta_becomes_whole_tensors_for_a_restarted_replica(site, connect, form):
    other, odd = site.replica(), site.replica()
    fleet = connect(other, odd)

    def send(tensors):
        return fleet.update_weights(tensors if form == "mapping" else iter(tensors.items()), delta=True)

    for tensors in (weights(1), weights(1) | head(2)):
        send(tensors)
    odd = restarted(site, fleet, odd)
    for version in (3, 4):
        send(weights(1) | head(version))
        for replica in (other, odd):
            assert_serves(replica, version, weights(1) | head(version))


CHANGES = {
    "weights": lambda operator, folder: operator.update_weights(weights(9), version=50),
    "a part": lambda operator, folder: operator.update_weights(head(9), partial=True),
    "files": lambda operator, folder: operator.update_weights(saved(folder, weights(9))),
    "a rollback": lambda operator, folder: operator.rollback(),
    "its adapter": lambda operator, folder: operator.add_lora("policy", saved(folder, lora(9))),
    "a removal": lambda operator, folder: operator.remove_lora("policy"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replica_that_is_changed_directly_is_alone_not_ready_and_is_healed(site, connect, change, tmp_path):
    odd, other = site.replica(), site.replica()
    fleet = connect(odd, other)
    fleet.add_lora("policy", lora(1), config=LORA)
    fleet.update_weights(weights(1), keep_previous=True)
    CHANGES[change](site.connect(odd), tmp_path)
    waits_for(fleet, odd.address, "again")
    assert_kept_out(odd)
    assert_serves(other, 1, weights(1), "policy", lora(1))

    assert fleet.update_weights(weights(2)).version == 2
    fleet.add_lora("policy", lora(2), config=LORA)
    for replica in (odd, other):
        assert_serves(replica, 2, weights(2), "policy", lora(2))


def test_an_adapter_for_one_replica_takes_out_no_other(site, connect):
    odd, other = site.replica(), site.replica()
    fleet = connect(odd, other)
    fleet.update_weights(weights(1))
    site.connect(odd).add_lora("trial", lora(9), config=LORA)
    fleet.update_weights(weights(2))
    assert [(replica.ready, replica.loras) for replica in fleet.status().replicas] == [(True, [])] * 2
    assert_serves(other, 2, weights(2))


def test_a_replica_that_is_changed_directly_loads_the_fleets_files_again(site, connect, tmp_path):
    odd, other = site.replica(), site.replica()
    fleet = connect(odd, other)
    fleet.update_weights(saved(tmp_path / "fleet", weights(1)))
    site.connect(odd).update_weights(saved(tmp_path / "trial", weights(9)))
    eventually(lambda: states(fleet) == [("serving", 1)] * 2)
    for replica in (odd, other):
        assert_serves(replica, 1, weights(1))


def test_a_replica_from_another_run_does_not_set_the_fleets_version(site, connect):
    other, odd = site.replica(), site.replica()
    fleet = connect(other, odd)
    fleet.update_weights(weights(1), update_id="step-1")
    odd = site.restart(odd, wait_for_gateway=False)
    with site.connect(odd) as earlier_run:
        earlier_run.update_weights(weights(9), version=900, update_id="step-2")
    waits_for(fleet, odd.address, "version 1 of the weights")
    assert status_of(fleet, other.address).ready
    assert fleet.update_weights(weights(2), update_id="step-2").version == 2
    for replica in (other, odd):
        assert_serves(replica, 2, weights(2))


def test_a_new_keeper_does_not_take_another_runs_update_for_the_fleets_of_the_same_id(site, connect):
    other, odd = site.replica(), site.replica()
    with site.connect(other, odd) as trainer:
        trainer.update_weights(weights(1), update_id="step-1")
    odd = site.restart(odd, wait_for_gateway=False)
    with site.connect(odd) as earlier_run:
        earlier_run.update_weights(weights(9), update_id="step-1")
    fleet = connect(other, odd)
    fleet.add_lora("policy", lora(2), config=LORA)
    assert_serves(other, 1, weights(1), "policy", lora(2))
    waits_for(fleet, odd.address, "version 1 of the weights")


def test_a_second_trainer_that_updates_the_whole_fleet_is_followed(site, connect):
    replicas = site.replica(), site.replica()
    first, second = connect(*replicas), connect(*replicas)
    first.update_weights(weights(1))
    second.update_weights(weights(2))
    first.wait_ready()
    assert first.update_weights(head(3), partial=True).version == 3
    for replica in replicas:
        assert_serves(replica, 3, weights(2) | head(3))


def test_a_removal_stands_though_no_survey_has_seen_it(site, connect, monkeypatch):
    replica = site.replica()
    fleet = connect(replica)
    fleet.update_weights(weights(1))
    fleet.add_lora("gone", lora(1), config=LORA)
    with monkeypatch.context() as patch:
        patch.setattr(Members, "_align", lambda *_: [])
        patch.setattr(Ledger, "learn", lambda *_: None)
        fleet.remove_lora("gone")
        replica.close()
    replica = restarted(site, fleet, replica)
    fleet.update_weights(weights(2))
    assert_serves(replica, 2, weights(2))
    assert not status_of(fleet, replica.address).loras


def test_a_new_trainer_completes_a_removal_that_reached_one_replica(site):
    reached, missed = site.replica(), site.replica()
    with site.connect(reached, missed) as fleet:
        fleet.add_lora("gone", lora(1), config=LORA)
    site.channel(reached.address).call("RemoveLora", RemoveLoraRequest(name="gone", replicas=2), PATIENCE)
    fleet = site.connect(reached, missed)
    fleet.update_weights(weights(1))
    assert [(replica.ready, replica.loras) for replica in fleet.status().replicas] == [(True, [])] * 2


def test_a_removal_from_one_replica_during_an_update_is_not_the_fleets(site, connect):
    odd, other = site.replica(peers=True), site.replica(peers=True)
    fleet = connect(odd, other)
    fleet.add_lora("policy", lora(1), config=LORA)
    with fleet.prepare(weights(1)) as update:
        site.connect(odd).remove_lora("policy")
        update.commit()
    fleet.wait_ready()
    for replica in (odd, other):
        assert_serves(replica, 1, weights(1), "policy", lora(1))
