"""An operator sees what became of each update, with the reason that its caller saw."""

import logging
import time

import pytest
import torch

import omnictl
from omnictl import history, telemetry
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import Failure
from tests.conformance.base import refusal
from tests.system.gateway.site import LORA, PATIENCE, eventually, head, lora, saved, weights

NAN = weights(2) | {"head.bias": torch.full((3,), torch.nan)}
MISTAKES = {
    "NOT_FINITE": lambda fleet: fleet.update_weights(NAN),
    "MISSING_TENSOR": lambda fleet: fleet.update_weights(head(2), update_id="mistake"),
    "STALE_VERSION": lambda fleet: fleet.update_weights(weights(2), version=1),
    "UPDATE_ID_REUSED": lambda fleet: fleet.update_weights(weights(2), update_id="first"),
    "BAD_CHECKPOINT": lambda fleet: fleet.update_weights(omnictl.OnEngine("/nowhere/at/all")),
    "INVALID_ARGUMENT": lambda fleet: fleet.update_weights(None),
    "LIMIT_EXCEEDED": lambda fleet: fleet.update_weights(weights(2), update_id="long" * 100),
    "WRONG_STATE": lambda fleet: fleet.rollback(),
}


@pytest.fixture
def counted(monkeypatch):
    """The replica and the reason of each failure that is counted."""
    counts, record = [], telemetry.record

    def recording(name, value, replica, **attributes):
        if name == "failures":
            counts.append((replica, attributes["reason"]))
        record(name, value, replica, **attributes)

    monkeypatch.setattr(telemetry, "record", recording)
    return counts


def outcomes(fleet):
    return [(entry.outcome, len(entry.replicas)) for entry in fleet.history()]


def test_every_update_is_listed_once_oldest_first_and_logged_on_each_replica(site, connect, caplog):
    caplog.set_level(logging.INFO, "omnictl")
    replicas, began = (site.replica(), site.replica()), time.time()
    fleet = connect(*replicas)
    assert fleet.history() == []
    for _ in range(2):
        fleet.update_weights(weights(1), update_id="one\n", version=7, keep_previous=True)
    fleet.add_lora("policy", lora(1), config=LORA, update_id="two", version=3)
    fleet.rollback(update_id="three")

    entries = connect(*replicas).history()
    assert [(entry.update_id, entry.kind, entry.adapter, entry.version, entry.outcome) for entry in entries] == [
        ("one\n", "weights", "", 7, "applied"),
        ("two", "adapter", "policy", 3, "applied"),
        ("three", "rollback", "", 8, "applied"),
    ]
    for entry in entries:
        assert entry.replicas == sorted(replica.address for replica in replicas)
        assert began < entry.time < entry.time + entry.seconds < time.time()
    lines = [line for line in caplog.messages if line.startswith(f"omnictl {replicas[0].address}: update")]
    assert len(lines) == 3 and "'one\\n' made version 7 of weights" in lines[0]


def test_a_refusal_is_listed_logged_and_counted_once_with_its_callers_reason(site, connect, counted, caplog):
    replicas = site.replica(), site.replica()
    fleet = connect(*replicas)
    fleet.update_weights(weights(1), update_id="first")
    for reason, mistake in MISTAKES.items():
        with refusal(reason):
            mistake(fleet)
        eventually(lambda reason=reason: all((replica.address, reason) in counted for replica in replicas))
    assert outcomes(fleet) == [("applied", 2), *((reason, 2) for reason in MISTAKES)]
    assert len(counted) == 2 * len(MISTAKES) == sum("was not applied" in line for line in caplog.messages)
    missing = fleet.history()[2]
    assert (missing.update_id, missing.version) == ("mistake", None) and "body.bias" in missing.message


def test_a_dropped_replica_has_an_entry_of_its_own_until_it_has_caught_up(site, connect, counted, monkeypatch):
    monkeypatch.setattr(history, "_WRITER_SECONDS", 1)
    healthy, stuck = site.replica(), site.replica()
    fleet = connect(healthy, stuck)
    with stuck.busy():
        fleet.update_weights(weights(1), update_id="step", min_replicas=1, grace=0)
        assert eventually(lambda: counted) == [(stuck.address, "ABORTED")]
    assert sorted(outcomes(fleet)) == [("ABORTED", 1), ("applied", 1)]
    fleet.update_weights(weights(1), update_id="step")
    assert sorted(outcomes(fleet)) == [("ABORTED", 1), ("applied", 2)]


@pytest.mark.parametrize("through_gateway", [False, True])
def test_a_generated_clients_updates_are_listed_too(site, through_gateway, counted, tmp_path):
    replica = site.replica()
    server = site.gateway(replica) if through_gateway else replica
    channel, update = site.channel(server.address), pb.Update(path=saved(tmp_path, weights(1)).path, version=4)
    channel.call("UpdateWeights", pb.UpdateWeightsRequest(update=update), PATIENCE)
    with refusal("STALE_VERSION"):
        channel.call("UpdateWeights", pb.UpdateWeightsRequest(update=update), PATIENCE)
    eventually(lambda: counted)
    made_up = pb.UpdateEntry(time=time.time(), failure=Failure(reason="MADE_UP", message="x" * 10**6))
    channel.call("ReportFailure", pb.ReportFailureRequest(update=made_up), PATIENCE)
    eventually(lambda: len(counted) == 2)
    fleet = site.connect(server)
    assert outcomes(fleet) == [("applied", 1), ("STALE_VERSION", 1), ("INTERNAL", 1)]
    assert len(fleet.history()[-1].message) == 2000
