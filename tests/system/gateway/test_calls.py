"""A gateway answers every call for all of its replicas."""

import socket

import pytest
import torch

import omnictl
from omnictl.gateway.service import Service
from omnictl.rpc.server import PUBLIC_SERVICES
from omnictl.v1 import lora_service_pb2 as loras
from omnictl.v1 import weight_service_pb2 as pb
from tests.system.gateway.site import (
    LORA,
    PATIENCE,
    assert_serves,
    eventually,
    healthy,
    lora,
    saved,
    waits_for,
    weights,
)


def refused(reason, words=""):
    return pytest.raises(omnictl.Error, match=words or None, check=lambda error: error.reason == reason)


def test_no_call_is_missing():
    assert [
        method.name for service in PUBLIC_SERVICES for method in service.methods if not hasattr(Service, method.name)
    ] == []


def test_weights_and_adapters_reach_every_replica(site):
    replicas, fleet = site.fleet(3)
    for version, seed in enumerate((1, 2, 1), 1):
        report = fleet.update_weights(weights(seed))
        assert (report.version, report.transport) == (version, "shm")
        for replica in replicas:
            assert_serves(replica, version, weights(seed))
    assert fleet.verify(weights(1)).ok and not fleet.verify(weights(2)).ok
    assert set(fleet.describe()) == {replica.address for replica in replicas}

    fleet.add_lora("policy", lora(5), config=LORA)
    for replica in replicas:
        assert_serves(replica, 3, weights(1), "policy", lora(5))
    fleet.remove_lora("policy")
    assert [(replica.ready, list(replica.loras)) for replica in fleet.status().replicas] == [(True, [])] * 3
    with refused("UNKNOWN_ADAPTER"):
        fleet.remove_lora("policy")


def test_an_update_can_be_streamed(site):
    replicas, fleet = site.fleet()
    fleet.update_weights(iter(weights(1).items()), max_staging_bytes=64)
    for replica in replicas:
        assert_serves(replica, 1, weights(1))


def test_one_call_is_enough_for_files_and_applies_once(site, tmp_path):
    replicas = [site.replica(), site.replica()]
    channel = site.channel(site.gateway(*replicas).address)
    saved(tmp_path / "weights", weights(1))
    saved(tmp_path / "adapter", lora(2))
    update = pb.UpdateWeightsRequest(update=pb.Update(update_id="first", path=str(tmp_path / "weights")))
    for _ in range(2):
        reply = channel.call("UpdateWeights", update, PATIENCE)
        assert [(replica.version, replica.state) for replica in reply.replicas] == [(1, pb.UPDATE_STATE_COMMITTED)] * 2
    assert len(channel.call("GetUpdate", pb.GetUpdateRequest(update_id="first"), PATIENCE).replicas) == 2
    channel.call("AddLora", loras.AddLoraRequest(name="policy", path=str(tmp_path / "adapter")), PATIENCE)
    listed = channel.call("ListLoras", loras.ListLorasRequest(), PATIENCE).replicas
    assert [[lora.name for lora in entry.loras] for entry in listed] == [["policy"]] * 2
    for replica in replicas:
        assert_serves(replica, 1, weights(1), "policy", lora(2))


def test_one_refusal_aborts_all_unless_fewer_will_do(site, tmp_path):
    able, unable = site.replica(), site.replica(roots=[tmp_path / "elsewhere"])
    gateway = site.gateway(able, unable)
    fleet, files = site.connect(gateway), saved(tmp_path / "weights", weights(1))
    with refused("PATH_NOT_ALLOWED", unable.address):
        fleet.update_weights(files)
    for replica in (able, unable):
        assert_serves(replica, 0, weights(0))

    request = pb.UpdateWeightsRequest(update=pb.Update(path=str(tmp_path / "weights")), min_replicas=1)
    reply = site.channel(gateway.address).call("UpdateWeights", request, PATIENCE)
    assert {replica.header.replica: replica.failure.reason for replica in reply.replicas} == {
        able.address: "",
        unable.address: "PATH_NOT_ALLOWED",
    }
    assert_serves(able, 1, weights(1))
    with refused("NOT_READY"):
        unable.answer()
    waits_for(fleet, unable.address, "could not be loaded")
    fleet.update_weights(weights(2))
    assert_serves(unable, 2, weights(2))


def test_a_dead_replica_is_named_and_can_be_left_out(site):
    (alive, dead), fleet = site.fleet()
    fleet.update_weights(weights(1))
    dead.close()
    assert not waits_for(fleet, dead.address, "unreachable").ready
    with refused("UNREACHABLE", dead.address):
        fleet.update_weights(weights(2))
    assert_serves(alive, 1, weights(1))
    assert list(fleet.update_weights(weights(2), min_replicas=1).dropped) == [dead.address]
    assert_serves(alive, 2, weights(2))


def test_bad_updates_leave_the_fleet_serving(site):
    replicas, fleet = site.fleet()
    fleet.update_weights(weights(1), version=5)
    with refused("UNKNOWN_TENSOR", "tail"):
        fleet.update_weights(weights(2) | {"tail": torch.ones(1)})
    with refused("NOT_FINITE", "head.bias"):
        fleet.update_weights(weights(2) | {"head.bias": torch.full((3,), torch.nan)})
    with refused("STALE_VERSION"):
        fleet.update_weights(weights(2), version=5)
    for replica in replicas:
        assert_serves(replica, 5, weights(1))


def test_a_second_writer_is_refused(site):
    replicas = [site.replica(), site.replica()]
    gateway = site.gateway(*replicas)
    with site.connect(gateway).prepare(weights(1)) as update:
        with refused("BUSY"):
            site.connect(gateway).update_weights(weights(2))
        update.commit()
    for replica in replicas:
        assert_serves(replica, 1, weights(1))


def test_an_update_outlives_a_restart_of_the_gateway(site):
    replicas = [site.replica(), site.replica()]
    gateway = site.gateway(*replicas)
    fleet = site.connect(gateway)
    with fleet.prepare(weights(1)) as update:
        gateway.close()
        site.gateway(*replicas, listen=gateway.address)
        fleet.wait_ready()
        assert update.commit().version == 1
    for replica in replicas:
        assert_serves(replica, 1, weights(1))


def test_a_commit_that_comes_twice_has_one_answer_though_a_replica_has_gone(site, tmp_path):
    replicas = [site.replica(), site.replica()]
    channel = site.channel(site.gateway(*replicas).address)
    update = pb.Update(update_id="twice", path=saved(tmp_path, weights(1)).path)
    channel.call("PrepareUpdate", pb.PrepareUpdateRequest(update=update, lease_id="lease"), PATIENCE)
    commit = pb.CommitUpdateRequest(lease=pb.Lease(update_id="twice", lease_id="lease"), hold=True)
    first = channel.call("CommitUpdate", commit, PATIENCE)
    assert [status.state for status in first.replicas] == [pb.UPDATE_STATE_HELD] * 2
    replicas[1].close()
    assert channel.call("CommitUpdate", commit, PATIENCE) == first


def test_pause_and_the_colocated_cycle(site):
    replicas, fleet = site.fleet()
    fleet.pause()
    assert [replica.message.paused for replica in fleet.status().replicas] == [True, True]
    fleet.resume()
    for version in (1, 2):
        fleet.sleep(level=2)
        fleet.wake(tags=["weights"])
        assert not any(replica.ready for replica in fleet.status().replicas)
        fleet.update_weights(weights(version))
        fleet.wake()
        for replica in replicas:
            assert_serves(replica, version, weights(version))


def test_collective_rpc_has_a_result_for_each_replica(site):
    replicas = [site.replica(methods=["_get_name"]) for _ in range(2)]
    fleet = site.connect(site.gateway(*replicas))
    assert {result.replica: result.value for result in fleet.call("_get_name")} == {
        replica.address: "Policy" for replica in replicas
    }
    replicas[1].close()
    assert [result.error and result.error.reason for result in fleet.call("_get_name", check=False)] == [
        None,
        "UNREACHABLE",
    ]


def test_watch_shows_a_replica_die(site):
    replicas, fleet = site.fleet()
    statuses = fleet.watch()
    assert [replica.ready for replica in next(statuses).replicas] == [True, True]
    replicas[0].close()
    assert [replica.ready for replica in next(statuses).replicas] == [False, True]


def test_a_replica_with_two_addresses_counts_once(site):
    replica = site.replica()
    fleet = site.connect(site.gateway(replica, replica.address.replace("127.0.0.1", "localhost")))
    fleet.update_weights(weights(1))
    assert len(fleet.status().replicas) == 1
    assert_serves(replica, 1, weights(1))


def test_the_token_guards_both_hops(site):
    replica = site.replica(token="s3cret")
    gateway = site.gateway(replica, token="s3cret")
    with refused("UNAUTHENTICATED"):
        site.connect(gateway).status()
    assert healthy(gateway.address)
    site.connect(gateway, token="s3cret").update_weights(weights(1))
    assert_serves(replica, 1, weights(1))
    assert "token" in site.connect(site.gateway(replica)).status().replicas[0].not_ready


def test_a_name_that_does_not_resolve_yet_is_waited_for(site, monkeypatch):
    replica, resolve, known = site.replica(), socket.getaddrinfo, []

    def lookup(host, *args, **kwargs):
        if not known:
            raise socket.gaierror("no such name")
        return resolve("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    fleet = site.connect(site.gateway(f"dns://rollout:{replica.address.rpartition(':')[2]}"))
    with refused("NOT_READY", "has 0"):
        fleet.update_weights(weights(1))
    with pytest.raises(omnictl.Error):
        fleet.wait_ready(timeout=0.2)
    known.append(True)
    fleet.wait_ready()
    assert eventually(lambda: fleet.status().replicas)[0].address == replica.address


@pytest.mark.parametrize("targets", [[], ["127.0.0.1:0"], ["no-port"], ["dns://no-port"], ["ray://head:10001"]])
def test_bad_addresses_are_refused(site, targets):
    with refused("INVALID_ARGUMENT"):
        site.gateway(*targets)


def test_a_ray_name_needs_ray():
    with refused("WRONG_STATE", "ray.init"):
        omnictl.connect("ray://rollout")


def test_an_unchanged_manifest_is_sent_once(site, monkeypatch):
    plans, plan = [], Service.PlanUpdate
    monkeypatch.setattr(Service, "PlanUpdate", lambda *args: plans.append(1) or plan(*args))
    (_, dead), fleet = site.fleet()
    fleet.update_weights(weights(1))
    fleet.update_weights(weights(2))
    assert len(plans) == 1
    dead.close()
    waits_for(fleet, dead.address, "unreachable")
    fleet.update_weights(weights(3), min_replicas=1)
    before = len(plans)
    fleet.update_weights(weights(4), min_replicas=1)
    assert len(plans) == before
