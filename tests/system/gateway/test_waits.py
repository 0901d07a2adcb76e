"""Nothing that waits stops a healthy replica, on a plain connection and through a gateway."""

import functools
import signal

import pytest
import torch

import omnictl
from omnictl.gateway import server as gateways
from omnictl.settings import Settings
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import weight_service_pb2 as pb
from omnictl_torch.server import Server
from tests.conformance.base import in_background, refusal
from tests.system.gateway.site import (
    LORA,
    PATIENCE,
    Policy,
    Replica,
    assert_kept_out,
    assert_serves,
    eventually,
    lora,
    saved,
    states,
    status_of,
    weights,
)
from tests.system.network.hosts import Actor, Host

SENDS = {
    "mapping": lambda fleet, seed, **options: fleet.update_weights(weights(seed), **options),
    "stream": lambda fleet, seed, **options: fleet.update_weights(
        iter(weights(seed).items()), max_staging_bytes=64, **options
    ),
    "adapter": lambda fleet, seed, **options: fleet.add_lora("policy", lora(seed), config=LORA, **options),
}


@pytest.fixture
def trio(site, connect):
    """A fleet whose weights and adapter are at version 1, and its replicas."""
    replicas = [site.replica() for _ in range(3)]
    fleet = connect(*replicas)
    for kind in ("mapping", "adapter"):
        SENDS[kind](fleet, 1)
    return fleet, *replicas


def assert_has(replica, kind, seed):
    if kind == "adapter":
        assert_serves(replica, 1, weights(1), "policy", lora(seed))
    else:
        assert_serves(replica, seed, weights(seed), "policy", lora(1))


@pytest.mark.parametrize("kind", SENDS)
def test_with_min_replicas_an_endless_request_costs_only_its_own_replica(trio, kind):
    fleet, stuck, *healthy = trio
    with stuck.busy("policy"):
        # The second update has the default grace, which a replica that is out of service already does not get.
        for seed, grace in ((2, 1), (3, None)):
            report = SENDS[kind](fleet, seed, min_replicas=2, grace=grace)
            assert list(report.dropped) == [stuck.address] and "grace" in report.dropped[stuck.address]
            assert_kept_out(stuck)
            for replica in healthy:
                assert_has(replica, kind, seed)
    SENDS[kind](fleet, 4)
    assert_has(stuck, kind, 4)


@pytest.mark.parametrize("kind", ["mapping", "stream"])
def test_a_new_connection_gets_past_a_replica_that_is_stuck_in_one_step(trio, connect, kind):
    _, stuck, *healthy = trio
    with stuck.busy(in_one_step=True):
        report = SENDS[kind](connect(stuck, *healthy), 2, min_replicas=2, grace=1, timeout=10)
    assert list(report.dropped) == [stuck.address]
    for replica in healthy:
        assert_has(replica, kind, 2)


def test_a_new_connection_streams_past_a_replica_that_is_gone(trio, connect):
    _, gone, *healthy = trio
    gone.close()
    assert list(SENDS["stream"](connect(gone, *healthy), 2, min_replicas=2).dropped) == [gone.address]
    for replica in healthy:
        assert_has(replica, "stream", 2)


@pytest.mark.parametrize("kind", ["stream", "adapter"])
def test_a_drain_that_fails_leaves_every_replica_ready_and_as_it_was(trio, kind):
    fleet, *replicas = trio
    with replicas[1].busy("policy"), refusal("TIMEOUT", replicas[1].address):
        SENDS[kind](fleet, 2, timeout=4)
    assert states(fleet) == [("serving", 1)] * 3
    for replica in replicas:
        assert_has(replica, kind, 1)


@pytest.mark.parametrize("kind", ["mapping", "adapter"])
def test_grace_lets_a_request_end_before_abort_applies(site, trio, kind):
    fleet, replica, *_ = trio
    with replica.busy("policy") as request:
        update = in_background(SENDS[kind], fleet, 2, in_flight="abort", grace=PATIENCE)
        active = eventually(lambda: status_of(fleet, replica.address).message.active_update_id)
        get = functools.partial(site.channel(replica.address).call, "GetUpdate", pb.GetUpdateRequest(update_id=active))
        eventually(lambda: get(PATIENCE).replicas[0].state == pb.UPDATE_STATE_COMMITTING)
    assert request.exception() is None and update.result(PATIENCE).version == 2

    with replica.busy("policy") as request:
        SENDS[kind](fleet, 3, in_flight="abort", grace=0.2)
        assert request.exception(PATIENCE).reason == "ABORTED"
    assert_has(replica, kind, 3)


def test_calls_that_time_out_during_a_long_step_leave_the_replica_ready(trio):
    fleet, replica, *_ = trio
    with replica.busy(in_one_step=True):
        for call in (
            lambda: fleet.verify(weights(1), timeout=2),
            lambda: fleet.update_weights(weights(2), in_flight="keep", timeout=2),
            lambda: fleet.add_lora("judge", lora(2), config=LORA, timeout=2),
        ):
            with refusal("TIMEOUT"):
                call()
            assert [replica.ready for replica in fleet.status().replicas] == [True] * 3
    fleet.wait_ready()
    assert fleet.verify(weights(1)).ok and status_of(fleet, replica.address).loras == ["policy"]


@pytest.mark.parametrize("first", [("head.b", torch.ones(3)), ("body.weight", torch.full((6, 4), torch.nan))])
def test_a_stream_that_is_refused_at_its_first_tensor_leaves_the_replicas_ready(trio, first):
    fleet, *replicas = trio
    with pytest.raises(omnictl.Error, match=first[0]):
        fleet.update_weights(iter([first, *list(weights(2).items())[1:]]), max_staging_bytes=64)
    for replica in replicas:
        assert_has(replica, "mapping", 1)


def test_a_writer_waits_for_a_dead_writers_lease(site, trio, tmp_path):
    fleet, *replicas = trio
    update = pb.Update(update_id="dead", path=saved(tmp_path, weights(9)).path)
    for replica in replicas:
        channel = site.channel(replica.address)
        channel.call("PrepareUpdate", pb.PrepareUpdateRequest(update=update, lease_seconds=2), PATIENCE)
        channel.call("DrainUpdate", pb.DrainUpdateRequest(lease=pb.Lease(update_id="dead")), PATIENCE)
    assert fleet.update_weights(weights(2)).version == 2
    assert_has(replicas[0], "mapping", 2)


def test_wait_ready_says_that_a_fleet_was_left_paused(connect, trio):
    fleet, *replicas = trio
    fleet.pause()
    successor = connect(*replicas)
    with refusal("NOT_READY", "paused", "resume()"):
        successor.wait_ready(timeout=2)
    successor.resume()
    successor.wait_ready()


def test_every_call_names_the_replica_that_is_frozen(site, connect):
    steady, frozen = site.replica(), site.enter_context(Actor(Host(), Replica))
    address, fleet = frozen.where(), connect(steady, frozen)
    others = [connect(steady, frozen) for _ in range(2)]
    for connection in (fleet, *others):
        connection.update_weights(weights(1))
    frozen.signal(signal.SIGSTOP)
    calls = [
        in_background(fleet.update_weights, weights(2), timeout=5),
        in_background(others[0].verify, weights(1), timeout=5),
        in_background(others[1].resume, timeout=5),
        in_background(others[1].wait_ready, timeout=5),
    ]
    for call in calls:
        assert address in call.exception(PATIENCE).message
    assert_serves(steady, 3, weights(1))


def test_a_connection_that_has_no_name_stays_open_for_its_block(site):
    replica = site.replica()
    with omnictl.connect(replica.address).prepare(weights(1)) as update:
        update.commit()
    assert next(omnictl.connect(replica.address).watch()).replicas[0].version == 1


@pytest.mark.parametrize("way", ["plain", "gateway", "gateway in this process"])
def test_requests_that_wait_at_a_paused_gate_cannot_crowd_out_the_resume(site, monkeypatch, way):
    waiting = 70
    monkeypatch.setattr("omnictl.rpc.server.CONCURRENT_CALLS", waiting)

    def ask():
        with replica.step() as version:
            return version

    replica = site.enter_context(Server(Policy(), Settings(listen="127.0.0.1:0"), requests={"ask": ask}))
    if way == "gateway in this process":
        site.callback((channel := gateways.embed(replica.address, None, None)).close)
    else:
        channel = site.channel(replica.address if way == "plain" else site.gateway(replica.address).address)
    channel.call("Pause", engines.PauseRequest(), PATIENCE)
    calls = [
        channel.start("CollectiveRpc", engines.CollectiveRpcRequest(method="ask"), PATIENCE) for _ in range(waiting)
    ]
    observer = site.connect(replica)
    eventually(lambda: observer.status().replicas[0].message.waiting_requests == waiting)
    channel.call("Resume", engines.ResumeRequest(), PATIENCE)
    assert [call.result().results[0].value.json for call in calls] == ["0"] * waiting
