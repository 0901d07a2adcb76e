"""What a shim uses for the engine's own routes: control in process, and writes that the engine makes itself."""

import logging

import pytest
import torch

import omnictl
from tests.conformance.base import in_background, refusal
from tests.helpers.toy import Toy, ToyEngine, assert_holds, random_like
from tests.system.gateway.site import eventually

SPECS = {"a": ((4, 6), torch.float32, 0), "b": ((5,), torch.float32)}


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(ToyEngine, "sleep_tags", ("weights", "kv_cache"))
    monkeypatch.setattr(ToyEngine, "sleep", lambda *_: None)
    monkeypatch.setattr(ToyEngine, "wake", lambda *_: None)
    with Toy(SPECS, ranks=2) as toy, omnictl.connect(toy.address, timeout=60) as toy.fleet:
        yield toy


def reload(toy, seed):
    """As the engine's own route would."""
    for model in toy.models:
        model.load(random_like(SPECS, seed).items())


def test_a_write_drains_holds_requests_and_keeps_its_label(toy, caplog):
    replica, finished = toy.replica, []
    for model in toy.models:
        model.after = lambda: finished.append(True)
    with replica.gate.enter() as running:
        beginning = in_background(replica.begin_write)
        eventually(lambda: replica.status().active_update_id)
        waiting = replica.gate.request()
        assert not beginning.done()
    write = beginning.result(60)
    write.renew()
    reload(toy, 1)
    assert not waiting.done()
    with caplog.at_level(logging.INFO, "omnictl"):
        assert write.commit("step\n7") == 1
    with waiting.result(60) as ticket:
        assert (running.version, running.update_id) == (0, "")
        assert (ticket.version, ticket.update_id, ticket.label) == (1, write.update_id, "step\n7")
    assert len(finished) == 2 and replica.status().label == "step\n7"
    [line] = caplog.messages
    assert repr("step\n7") in line
    [past] = toy.fleet.history()
    assert (past.kind, past.version, past.label, past.outcome) == ("engine", 1, "step\n7", "applied")
    assert toy.fleet.verify(random_like(SPECS, 1)).ok
    with refusal("WRONG_STATE"):
        write.renew()


def test_a_label_is_the_version_only_if_it_is_a_higher_number(toy):
    labels = ["7", "7", "3", None, "9" * 30, "²", 40]
    assert [toy.replica.begin_write().commit(label) for label in labels] == [7, 8, 9, 10, 11, 12, 40]
    assert toy.fleet.update_weights(random_like(SPECS, 1)).version == 41
    assert toy.replica.status().label == ""


def test_a_pause_and_the_requests_that_it_kept_outlast_a_write(toy):
    replica = toy.replica
    with replica.gate.enter(abort=lambda: pytest.fail("a kept request was aborted")):
        replica.pause("keep")
        replica.begin_write(timeout=5).commit()
        waiting = replica.gate.request()
        assert replica.status().paused and not waiting.done()
        replica.resume()
    assert waiting.result(60).version == 1


@pytest.mark.parametrize("ending", ["failure", "lapse"])
def test_a_write_that_breaks_off_leaves_all_weights_in_doubt(toy, ending):
    replica = toy.replica
    write = replica.begin_write(lease=0.1 if ending == "lapse" else 60)
    reload(toy, seed=9)
    if ending == "failure":
        assert write.fail(RuntimeError("the group is gone"))
    eventually(lambda: not write.open)
    assert replica.status().doubtful == sorted(SPECS)
    with refusal("NOT_READY"):
        replica.gate.enter()
    with refusal("ABORTED" if ending == "lapse" else "WRITE_FAILED"):
        write.commit()
    assert not replica.begin_write().fail("a wrong path")
    assert replica.not_ready
    replica.begin_write().commit()
    assert not replica.not_ready


def test_a_write_that_fails_at_once_or_cannot_drain_changes_nothing(toy):
    replica = toy.replica
    assert not replica.begin_write().fail("a wrong path")
    with replica.gate.enter(), refusal("TIMEOUT"):
        replica.begin_write(timeout=0.1)
    assert replica.gate.enter().version == 0
    assert [past.outcome for past in toy.fleet.history()] == ["WRITE_FAILED", "TIMEOUT"]


def test_a_write_ends_the_doubt_of_a_deep_sleep_while_the_cache_sleeps(toy):
    replica = toy.replica
    replica.sleep(2)
    with refusal("ASLEEP"):
        replica.begin_write()
    replica.wake(["weights"])
    replica.begin_write().commit()
    replica.wake()
    assert replica.status().ready


def test_a_write_is_a_first_update():
    with Toy(SPECS, wait_for_weights=True) as toy:
        toy.replica.begin_write().commit()
        assert toy.replica.status().ready


def test_neither_a_delta_nor_a_rollback_builds_on_weights_that_the_engine_has_replaced(toy):
    tensors = random_like(SPECS, 1)
    for _ in range(2):
        toy.fleet.update_weights(tensors, delta=True, keep_previous=True)
    write = toy.replica.begin_write()
    reload(toy, 2)
    write.commit()
    with refusal("WRONG_STATE"):
        toy.fleet.rollback()
    tensors["a"][0, 0] += 1
    toy.fleet.update_weights(tensors, delta=True)
    assert_holds(toy.address, SPECS, tensors)


def test_a_replica_that_the_engine_has_written_is_the_odd_one_in_its_fleet(toy):
    with Toy(SPECS) as other, omnictl.connect(toy.address, other.address, timeout=60) as fleet:
        fleet.update_weights(random_like(SPECS, 1))
        toy.replica.begin_write().commit()
        eventually(lambda: "does not hold its fleet's version 1" in toy.replica.not_ready)
        assert not other.replica.not_ready
