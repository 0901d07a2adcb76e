"""Guarantees 1 to 6, through the public client."""

import contextlib
import os
import threading
import weakref

import pytest
import torch

import omnictl
from omnictl import transaction
from omnictl.deadline import Deadline
from tests.conformance.base import in_background, refusal
from tests.conformance.process import eventually
from tests.helpers.toy import Toy, assert_holds, random_like, toy_process

SPECS = {"a": ((8, 8), torch.float32, 0), "b": ((8, 8), torch.bfloat16, 1), "c": ((8,), torch.float32)}
OLD, NEW = random_like(SPECS, 0), random_like(SPECS, 1)


@contextlib.contextmanager
def fleet_of(count, **settings):
    """Replicas of two ranks, at version 1."""
    with contextlib.ExitStack() as stack:
        toys = [stack.enter_context(Toy(SPECS, 2, **settings)) for _ in range(count)]
        fleet = stack.enter_context(omnictl.connect(*(toy.address for toy in toys), timeout=60))
        fleet.update_weights(OLD)
        yield fleet, *toys


def states(fleet):
    return [(replica.ready, replica.version) for replica in fleet.status().replicas]


def fail():
    raise RuntimeError("told to fail")


@pytest.mark.parametrize(
    ("source", "reason", "words"),
    [
        ({**NEW, "c": 3}, "INVALID_ARGUMENT", "c is a int"),
        ({**NEW, "c": torch.empty(8, device="meta")}, "INVALID_ARGUMENT", "c has no memory"),
        ({**NEW, "c": NEW["c"].to_sparse()}, "INVALID_ARGUMENT", "dense"),
        ([*NEW.items(), ("c", NEW["c"])], "DUPLICATE_TENSOR", "c"),
        (list(NEW.values()), "INVALID_ARGUMENT", "pass the module itself"),
        (NEW["a"], "INVALID_ARGUMENT", "module"),
        (None, "INVALID_ARGUMENT", "module"),
        ({}, "MISSING_TENSOR", "no tensors"),
        (iter(()), "MISSING_TENSOR", "no tensors"),
    ],
)
def test_a_source_that_is_no_model_is_refused(source, reason, words):
    with fleet_of(1) as (fleet, toy):
        with refusal(reason, words):
            fleet.update_weights(source)
        assert states(fleet) == [(True, 1)]
        assert_holds(toy.address, SPECS, OLD)


def test_a_wrong_argument_is_named():
    wrong = {"version": "2", "in_flight": "wait", "transport": "rdma", "min_replicas": -1, "max_staging_bytes": 1}
    with fleet_of(1) as (fleet, _):
        for name, value in {**wrong, "timeout": "1", "engine_options": {"x": 1.5}}.items():
            with refusal("INVALID_ARGUMENT", name):
                fleet.update_weights(NEW, **{name: value})
        with refusal("INVALID_ARGUMENT", "the name comes first"):
            fleet.add_lora(NEW, "policy")
        assert fleet.update_weights(NEW).version == 2


def test_one_refusal_aborts_all():
    with fleet_of(1) as (_, toy), Toy({**SPECS, "c": ((9,), torch.float32)}) as other:
        with omnictl.connect(toy.address, other.address) as fleet, refusal("SHAPE_MISMATCH", other.address):
            fleet.update_weights(NEW)
        assert_holds(toy.address, SPECS, OLD)


def test_no_replica_resumes_before_all_have_applied():
    with fleet_of(2) as (fleet, fast, slow):
        seen = []

        def look():
            eventually(lambda: fleet.status().replicas[0].version == 2, "the other replica to apply it")
            seen.append(fast.replica.gate.request().done())

        slow.models[0].after = look
        fleet.update_weights(NEW)
        assert seen == [False]
        assert fast.replica.gate.enter().version == 2


def test_a_late_refusal_leaves_the_replica_not_ready_until_all_is_written_again():
    def diverged():
        yield from list(NEW.items())[:2]
        yield "c", torch.full((8,), torch.nan)

    with fleet_of(1) as (fleet, toy):
        with refusal("NOT_FINITE", "c"):
            fleet.update_weights(diverged(), max_staging_bytes=64)
        assert states(fleet) == [(False, 1)]
        with refusal("NOT_READY"):
            toy.replica.gate.enter()
        for name, tensor in NEW.items():
            assert not fleet.status().replicas[0].ready
            fleet.update_weights({name: tensor}, partial=True)
        assert fleet.status().replicas[0].ready
        assert_holds(toy.address, SPECS, NEW)


def test_a_failure_on_one_rank_names_it():
    with fleet_of(1) as (fleet, toy):
        toy.models[1].after = fail
        with refusal("WRITE_FAILED", "rank 1", "told to fail"):
            fleet.update_weights(NEW)
        assert states(fleet) == [(False, 1)]


@pytest.mark.parametrize("kind", [dict, lambda tensors: iter(tensors.items())])
def test_a_failed_write_is_undone_on_every_rank_where_the_weights_were_kept(kind):
    with fleet_of(1) as (fleet, toy):
        failures = [fail]
        toy.models[1].after = lambda: failures and failures.pop()()
        with refusal("WRITE_FAILED", "previous weights are back"):
            fleet.update_weights(kind(NEW), keep_previous=True, max_staging_bytes=64)
        assert states(fleet) == [(True, 1)]
        assert_holds(toy.address, SPECS, OLD)
        [replica] = fleet.status().replicas
        with omnictl.connect(*(worker.address for worker in replica.message.workers)) as workers:
            ids = {replica.message.header.update_id for replica in workers.status().replicas}
        assert ids == {replica.message.header.update_id}


def test_rollback_makes_a_new_version_once():
    with fleet_of(2) as (fleet, *toys):
        with refusal("WRONG_STATE", "keep_previous"):
            fleet.rollback()
        fleet.update_weights({"a": NEW["a"]}, partial=True, keep_previous=True)
        assert fleet.rollback().version == 3
        for toy in toys:
            assert_holds(toy.address, SPECS, OLD)
        with refusal("WRONG_STATE"):
            fleet.rollback()
        fleet.update_weights(NEW, keep_previous=True)
        fleet.update_weights(OLD)
        with refusal("WRONG_STATE"):
            fleet.rollback()


@pytest.mark.parametrize("budget", [None, 64])
def test_a_retried_update_applies_once(budget):
    with fleet_of(2) as (fleet, first, second):
        with omnictl.connect(first.address) as alone:
            alone.update_weights(NEW, update_id="step-7", version=7)
        first.models[0].after = fail
        for _ in range(2):
            assert fleet.update_weights(NEW, update_id="step-7", max_staging_bytes=budget).version == 7
        assert states(fleet) == [(True, 7)] * 2
        assert_holds(second.address, SPECS, NEW)


def test_a_prepared_update_keeps_no_tensor_alive_after_its_block():
    with fleet_of(1) as (fleet, _):
        source = {name: tensor.clone() for name, tensor in NEW.items()}
        watched = [weakref.ref(tensor) for tensor in source.values()]
        with fleet.prepare(source) as update:
            update.commit()
        del source
        assert update.commit().version == 2
        assert not any(reference() is not None for reference in watched)


def test_a_second_writer_is_refused_while_the_lease_is_held():
    with fleet_of(1) as (fleet, toy), omnictl.connect(toy.address) as other:
        with fleet.prepare(NEW) as update:
            for client in (fleet, other):
                with refusal("BUSY"):
                    client.update_weights(OLD)
            update.commit()
        assert other.update_weights(OLD).version == 3


def test_a_lapsed_lease_aborts_a_prepared_update(monkeypatch):
    with fleet_of(1) as (fleet, toy):
        monkeypatch.setattr(transaction, "LEASE_SECONDS", 2)
        monkeypatch.setattr(transaction.Transaction, "renew", lambda _: None)
        with fleet.prepare(NEW) as update:
            eventually(lambda: not fleet.status().replicas[0].message.active_update_id, "the lease to lapse")
            with refusal("ABORTED", "lease"):
                update.commit()
        assert states(fleet) == [(True, 1)]
        assert_holds(toy.address, SPECS, OLD)


def test_a_request_that_never_ends_times_the_update_out_untouched():
    with fleet_of(1) as (fleet, toy), toy.replica.gate.enter():
        with refusal("TIMEOUT"):
            fleet.update_weights(NEW, timeout=1)
        eventually(lambda: fleet.status().replicas[0].state == "serving", "the gate to open")
        assert_holds(toy.address, SPECS, OLD)


def test_a_call_that_outlives_its_deadline_has_an_unknown_outcome_and_the_replica_waits_for_it():
    """Called past gRPC, whose own deadline could come first."""
    with fleet_of(1) as (fleet, toy):
        returned = threading.Event()
        with refusal("OUTCOME_UNKNOWN", "still running"):
            toy.replica._machine.on_engine("the call", lambda: returned.wait(60), Deadline(1), writes=lambda: True)
        assert states(fleet) == [(False, 1)]
        returned.set()
        eventually(lambda: states(fleet) == [(True, 1)], "the replica to be ready again")


def test_an_update_leaves_a_pause_in_place():
    with fleet_of(1) as (fleet, toy):
        fleet.pause()
        request = in_background(toy.replica.gate.enter)
        fleet.update_weights(NEW)
        assert fleet.status().replicas[0].state == "paused" and not request.done()
        fleet.resume()
        assert request.result(60).version == 2


def test_with_min_replicas_the_others_go_on_and_the_dropped_one_stops_serving():
    with fleet_of(3) as (fleet, *toys), omnictl.connect(toys[2].address) as other:
        with other.prepare(OLD):
            with refusal("BUSY", toys[2].address):
                fleet.update_weights(NEW)
            report = fleet.update_weights(NEW, min_replicas=2, max_staging_bytes=64)
        assert list(report.dropped) == [toys[2].address]
        assert states(fleet) == [(True, 2), (True, 2), (False, 1)]
        fleet.update_weights(OLD)
        assert states(fleet) == [(True, 3)] * 3


def test_a_restarted_replica_takes_the_next_update():
    with fleet_of(2) as (fleet, _, gone):
        gone.replica.close()
        with refusal("UNREACHABLE", gone.address):
            fleet.update_weights(NEW)
        assert [replica.state for replica in fleet.status().replicas] == ["serving", "unreachable"]
        with Toy(SPECS, 2, listen=gone.address) as again:
            fleet.wait_ready(serving=False)
            assert fleet.update_weights(NEW).version == 2
        with Toy(SPECS, 1, listen=gone.address) as again:
            fleet.wait_ready(serving=False)
            assert fleet.update_weights(OLD).version == 3
            assert_holds(again.address, SPECS, OLD)


def test_a_replica_that_waits_for_weights_is_ready_after_its_first_update():
    with Toy(SPECS, wait_for_weights=True) as toy, omnictl.connect(toy.address) as fleet:
        with refusal("NOT_READY", "first update"):
            fleet.wait_ready(timeout=1)
        fleet.wait_ready(serving=False)
        fleet.update_weights(NEW)
        fleet.wait_ready()


def test_verify_reads_the_live_memory():
    with fleet_of(1) as (fleet, toy):
        toy.models[1].module.t1[0, 0] += 1
        assert fleet.verify(OLD).mismatched == ["b"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_at_once_and_the_parent_goes_on():
    with toy_process(SPECS) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(OLD)
        if not (child := os.fork()):
            try:
                fleet.update_weights(NEW)
            except omnictl.Error as error:
                os._exit(error.reason != "FORKED")
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        fleet.update_weights(NEW)
        assert_holds(toy.address, SPECS, NEW)
