"""An update id names one content, on a plain connection and through a gateway."""

import pytest

from omnictl.v1 import weight_service_pb2 as pb
from tests.conformance.base import refusal
from tests.system.gateway.site import LORA, PATIENCE, assert_serves, head, lora, saved, states, waits_for, weights

FORMS = ["mapping", "generator", "stream", "delta", "path", "on engine"]


def send(fleet, form, tensors, folder, **options):
    if form in ("generator", "stream"):
        budget = 64 if form == "stream" else None
        return fleet.update_weights(iter(tensors.items()), max_staging_bytes=budget, **options)
    if form in ("path", "on engine"):
        files = saved(folder, tensors)
        return fleet.update_weights(files if form == "on engine" else files.path, **options)
    return fleet.update_weights(tensors, delta=form == "delta", **options)


@pytest.fixture
def replicas(site):
    return site.replica(), site.replica()


@pytest.mark.parametrize("form", FORMS)
def test_the_same_weights_apply_once_and_others_are_refused(connect, replicas, form, tmp_path):
    first, resumed = connect(*replicas), connect(*replicas)
    for fleet in (first, first, resumed):
        assert send(fleet, form, weights(1), tmp_path, update_id="step-1").version == 1
    last_differs = weights(1) | {"head.bias": weights(2)["head.bias"]}
    for fleet in (first, resumed):
        for tensors, options in [(last_differs, {}), (head(1), {"partial": True}), (weights(2), {"rewind": True})]:
            with refusal("UPDATE_ID_REUSED", "step-1"):
                send(fleet, form, tensors, tmp_path, update_id="step-1", **options)
    for replica in replicas:
        assert_serves(replica, 1, weights(1))
    assert send(resumed, form, weights(2), tmp_path, update_id="step-2").version == 2
    for replica in replicas:
        assert_serves(replica, 2, weights(2))


def test_a_writer_whose_lease_has_lapsed_is_not_told_of_anothers_success_under_its_id(site, tmp_path):
    replica = site.replica()
    channel = site.channel(replica.where())
    update = pb.Update(update_id="step-1", path=saved(tmp_path, weights(1)).path)
    channel.call("PrepareUpdate", pb.PrepareUpdateRequest(update=update, lease_id="late", lease_seconds=0.1), PATIENCE)
    site.connect(replica).update_weights(weights(2), update_id="step-1")
    with refusal("ABORTED", "step-1"):
        channel.call(
            "CommitUpdate", pb.CommitUpdateRequest(lease=pb.Lease(update_id="step-1", lease_id="late")), PATIENCE
        )
    assert_serves(replica, 1, weights(2))


@pytest.mark.parametrize("on_engine", [False, True])
def test_the_same_adapter_applies_once_and_others_are_refused(connect, replicas, on_engine, tmp_path):
    fleet = connect(*replicas)

    def add(name, seed, config=LORA):
        source = saved(tmp_path, lora(seed)) if on_engine else lora(seed)
        return fleet.add_lora(name, source, config=config, update_id="step-1")

    assert [add("policy", 1).version for _ in range(2)] == [1, 1]
    for other in [("policy", 2), ("judge", 1), ("policy", 1, LORA | {"lora_alpha": 8})]:
        with refusal("UPDATE_ID_REUSED", "step-1"):
            add(*other)
    for replica in replicas:
        assert_serves(replica, 0, weights(0), "policy", lora(1))

    fleet.remove_lora("policy")
    with refusal("UPDATE_ID_REUSED", "replaced"):
        add("policy", 1)


def test_an_id_serves_one_kind_of_update(connect, replicas):
    fleet = connect(*replicas)
    fleet.add_lora("policy", lora(1), config=LORA, update_id="adapter")
    fleet.update_weights(weights(1), update_id="weights", keep_previous=True)
    for call in (
        lambda: fleet.add_lora("judge", lora(1), config=LORA, update_id="weights"),
        lambda: fleet.update_weights(weights(2), update_id="adapter"),
        lambda: fleet.rollback(update_id="weights"),
    ):
        with refusal("UPDATE_ID_REUSED"):
            call()
    assert [fleet.rollback(update_id="back").version for _ in range(2)] == [2, 2]
    with refusal("UPDATE_ID_REUSED"):
        fleet.update_weights(weights(2), update_id="back")
    for replica in replicas:
        assert_serves(replica, 2, weights(0), "policy", lora(1))


@pytest.mark.parametrize("options", [{}, {"version": 1, "rewind": True}])
def test_a_resumed_run_is_not_told_that_the_engines_hold_an_earlier_step(connect, replicas, options):
    with connect(*replicas) as fleet:
        for step in (1, 2):
            fleet.update_weights(weights(step), update_id=f"step-{step}")
    with refusal("UPDATE_ID_REUSED", "step-1"):
        connect(*replicas).update_weights(weights(1), update_id="step-1", **options)
    for replica in replicas:
        assert_serves(replica, 2, weights(2))


@pytest.mark.parametrize("form", ["mapping", "stream", "on engine"])
def test_a_replica_that_has_forgotten_an_id_takes_only_its_content(site, connect, replicas, form, tmp_path):
    fleet = connect(*replicas)
    fleet.update_weights(weights(0), version=6)
    send(fleet, form, weights(1), tmp_path / "first", update_id="step-7")
    other, restarted = replicas[0], site.restart(replicas[1], wait_for_gateway=False, roots=[str(tmp_path / "second")])
    waits_for(fleet, restarted.address, "version 7")
    with refusal("UPDATE_ID_REUSED"):
        send(fleet, form, weights(2), tmp_path / "second", update_id="step-7")
    assert states(fleet) == [("serving", 7), ("not-ready", 0)]
    assert send(fleet, form, weights(1), tmp_path / "second", update_id="step-7").version == 7
    for replica in (other, restarted):
        assert_serves(replica, 7, weights(1))
