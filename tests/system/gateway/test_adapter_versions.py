"""Adapters have versions of their own, as the weights have, and their updates do not get in each other's way."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from omnictl import telemetry
from omnictl.cli import main
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest
from tests.conformance.base import in_background, refusal
from tests.system.gateway.site import LORA, PATIENCE, assert_serves, eventually, lora, saved, status_of, weights


@pytest.fixture(params=["one replica", "two replicas", "gateway"])
def servers(request, site):
    """The replicas, and what to connect to."""
    replicas = [site.replica() for _ in range(1 if request.param == "one replica" else 2)]
    return replicas, [site.gateway(*replicas)] if request.param == "gateway" else replicas


def assert_all_serve(replicas, **seeds):
    for replica in replicas:
        for name, seed in seeds.items():
            assert_serves(replica, 0, weights(0), name, lora(seed))


def gauge(name, replica):
    series = telemetry.recorded().get(name, {})
    return {dict(key)["adapter"]: value for key, (value, _) in series.items() if ("replica", replica.address) in key}


@pytest.mark.parametrize("connections", [1, 2])
def test_an_adapter_that_waits_for_its_requests_holds_up_no_other(site, servers, connections):
    replicas, targets = servers
    first = site.connect(*targets)
    second = first if connections == 1 else site.connect(*targets)
    first.add_lora("slow", lora(1), config=LORA)
    second.add_lora("quick", lora(2), config=LORA)
    with replicas[-1].busy("slow"):
        pending = first.start_add_lora("slow", lora(3), config=LORA)
        eventually(lambda: status_of(second, replicas[-1].address).message.active_update_id)
        assert second.add_lora("quick", lora(4), config=LORA).version == 2
        second.add_lora("passing", lora(5), config=LORA)
        second.remove_lora("passing")
        assert_all_serve(replicas, quick=4)
        assert not pending.done()
    assert pending.result().version == 2
    assert_all_serve(replicas, slow=3, quick=4)
    first.update_weights(weights(0))
    assert [replica.lora_versions for replica in first.status().replicas] == [{"quick": 2, "slow": 2}] * len(replicas)


@pytest.mark.parametrize("connections", [1, 3])
def test_three_trainers_replace_their_adapters_at_once(site, servers, connections):
    replicas, targets = servers
    fleets = [site.connect(*targets) for _ in range(connections)] * 3

    def train(index):
        seeds = range(10 * index, 10 * index + 6)
        return [fleets[index].add_lora(f"a{index}", lora(seed), config=LORA).version for seed in seeds]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(train, range(3))) == [[1, 2, 3, 4, 5, 6]] * 3
    for fleet in fleets:
        fleet.wait_ready()
    assert_all_serve(replicas, a0=5, a1=15, a2=25)


def test_adapters_are_committed_in_one_order_on_every_replica(site, tmp_path):
    replicas, fleet = site.fleet()
    channels, lease = [site.channel(replica.address) for replica in replicas], pb.Lease(update_id="a", lease_id="a")
    update = pb.Update(update_id="a", path=saved(tmp_path, lora(1)).path, lora=pb.LoraTarget(name="a"))
    for channel in channels:
        channel.call("PrepareUpdate", pb.PrepareUpdateRequest(update=update, lease_id="a", lease_seconds=60), PATIENCE)
        channel.call("DrainUpdate", pb.DrainUpdateRequest(lease=lease, take_turn=True), PATIENCE)
    with refusal("TIMEOUT"):
        fleet.add_lora("b", lora(2), config=LORA, timeout=1)
    pending = fleet.start_add_lora("b", lora(2), config=LORA)
    for channel in channels:
        channel.call("AbortUpdate", pb.AbortUpdateRequest(lease=lease), PATIENCE)
    assert pending.result().version == 1
    assert_all_serve(replicas, b=2)


def test_the_weights_wait_for_the_adapters_that_were_started_before_them(site):
    replica = site.replica()
    fleet = site.connect(replica)
    fleet.add_lora("a", lora(1), config=LORA)
    with replica.busy("a"):
        for name in "ab":
            fleet.start_add_lora(name, lora(2), config=LORA)
        sending = in_background(lambda: fleet.update_weights(weights(1)))
    sending.result(PATIENCE)
    assert fleet.history()[-1].kind == "weights"
    assert_serves(replica, 1, weights(1), "a", lora(2))


def test_a_rollback_returns_to_the_adapter_that_was_kept_as_a_new_version(site, servers):
    replicas, targets = servers
    fleet = site.connect(*targets)
    fleet.add_lora("policy", lora(1), config=LORA, version=10)
    fleet.add_lora("policy", lora(2), config=LORA, keep_previous=True)
    assert_all_serve(replicas, policy=2)
    for _ in range(2):
        assert fleet.rollback(lora="policy", update_id="back").version == 12
    assert_all_serve(replicas, policy=1)
    assert fleet.verify(lora(1), lora="policy", config=LORA).ok
    assert [(past.kind, past.adapter) for past in fleet.history()][-1] == ("rollback", "policy")
    with refusal("WRONG_STATE", "keep_previous"):
        fleet.rollback(lora="policy")

    fleet.add_lora("policy", lora(3), config=LORA, keep_previous=True)
    fleet.remove_lora("policy")
    assert not any(replica._server._engine.adapters.by_id for replica in replicas)


def test_verify_finds_other_values_another_scale_and_a_replica_without_the_adapter(site, tmp_path):
    replicas = [site.replica(), site.replica()]
    fleet, alone = site.connect(*replicas), site.connect(replicas[0])
    with refusal("UNKNOWN_ADAPTER"):
        fleet.verify(lora(1), lora="policy", config=LORA)
    alone.add_lora("policy", saved(tmp_path / "policy", lora(1)))
    assert alone.verify(tmp_path / "policy", lora="policy").ok
    assert alone.verify(lora(1), lora="policy", config=LORA | {"lora_dropout": 0.1}).ok
    changed = lora(1)
    changed["head.lora_B.weight"][0, 0] += 1
    assert alone.verify(changed, lora="policy", config=LORA).mismatched == ["head.lora_B.weight"]
    assert not alone.verify(lora(1), lora="policy", config=LORA | {"lora_alpha": 5}).ok
    assert fleet.verify(lora(1), lora="policy", config=LORA).mismatched == sorted(lora(1))


def test_a_removal_that_arrives_late_leaves_a_later_adapter(site):
    replica = site.replica()
    fleet = site.connect(replica)
    removal = RemoveLoraRequest(name="policy", update_ids=[fleet.add_lora("policy", lora(1), config=LORA).update_id])
    site.channel(replica.address).call("RemoveLora", removal, PATIENCE)
    fleet.add_lora("policy", lora(2), config=LORA)
    with refusal("UNKNOWN_ADAPTER", "has been replaced"):
        site.channel(replica.address).call("RemoveLora", removal, PATIENCE)
    assert_all_serve([replica], policy=2)


def test_a_replica_that_misses_an_adapter_shows_its_lag(site, capsys):
    replicas, fleet = site.fleet()
    for name in ("policy", "critic"):
        fleet.add_lora(name, lora(1), config=LORA)
    with replicas[1].busy("policy"):  # it also keeps the replica from catching up
        fleet.add_lora("policy", lora(2), config=LORA, version=4, min_replicas=1, grace=0)
        lags = {"critic": 0, "policy": 3}
        assert eventually(lambda: status_of(fleet, replicas[1].address).lora_lags == lags)
        assert status_of(fleet, replicas[0].address).lora_lags == {"critic": 0, "policy": 0}
        eventually(lambda: gauge("adapter_lag", replicas[1]) == lags)
        main(["status", "--to", replicas[1].address])
        assert "critic,policy (3 behind)" in capsys.readouterr().out
    fleet.remove_lora("critic")
    eventually(lambda: gauge("adapter_version", replicas[0]) == {"policy": 4})


def test_names_and_ids_stay_text_in_logs_errors_and_commands(site, caplog, capsys):
    name, replica = 'a"\nERROR forged \x1b[2J%s', site.replica()
    fleet = site.connect(replica)
    with caplog.at_level(logging.INFO, "omnictl"):
        fleet.add_lora(name, lora(1), config=LORA, update_id=name)
        with refusal("STALE_VERSION"):
            fleet.add_lora(name, lora(2), config=LORA, update_id=name + "2", version=0)
        eventually(lambda: len(caplog.messages) >= 2)
    with pytest.raises(Exception, match="forged") as unknown:
        replica.answer("other")
    for words in (["status"], ["history"], ["lora", "list"]):
        main([*words, "--to", replica.address])
    shown = capsys.readouterr().out.splitlines()
    assert len(shown) == 2 + 3 + 2
    assert all(line.isprintable() for line in [*caplog.messages, str(unknown.value), *shown])
    main(["lora", "list", "--json", "--to", replica.address])
    assert json.loads(capsys.readouterr().out)["loras"][0]["name"] == name
