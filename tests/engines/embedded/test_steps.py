"""No write happens inside a step, and no way of opening steps deadlocks."""

import concurrent.futures
import threading

import pytest

import omnictl
from tests.conformance import Traffic, eventually, refusal
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.engines.embedded.pair import Pair, add_adapter, updating, wait_for, weights


@pytest.fixture
def served(serve):
    module = Pair()
    module.server, fleet = serve(module, methods=["read", "read_in_a_step"])
    return module, module.server, fleet


@pytest.mark.parametrize("mode", ["drain", "abort", "keep"])
def test_a_commit_waits_for_an_open_step_and_a_nested_step_does_not_wait_for_it(served, mode):
    module, server, fleet = served
    add_adapter(fleet, "plus ten", 10)
    with fleet.prepare(weights(1), in_flight=mode) as update:
        with server.step() as version:
            commit = in_background(update.commit)
            wait_for(server, updating)
            with server.step("plus ten") as nested:
                assert (nested, module.read()) == (0, [10, 0])
            assert (version, module.read()) == (0, [0, 0])
        commit.result(DEADLINE)
    with server.step() as version:
        assert (version, module.read()) == (1, [1, 1])


def test_steps_that_always_overlap_see_whole_versions_and_starve_no_update(served):
    module, server, fleet = served

    def request():
        with server.step() as version:
            return version, module.read()

    with Traffic(request, threads=4) as traffic:
        for value in range(1, 7):
            fleet.update_weights(weights(value), in_flight=("drain", "keep")[value % 2])
            traffic.wait_for_a_new_request()
    assert all(values == [version, version] for version, values in traffic.answers)


def test_steps_run_at_once_with_different_adapters(served):
    module, server, fleet = served
    add_adapter(fleet, "one", 1)
    add_adapter(fleet, "two", 2)
    together = threading.Barrier(3, timeout=DEADLINE)

    def request(adapter):
        with server.step(adapter):
            together.wait()
            value = module.read()[0]
            together.wait()
        return value

    requests = [in_background(request, adapter) for adapter in (None, "one", "two")]
    assert [request.result(DEADLINE) for request in requests] == [0, 1, 2]


def test_drain_waits_for_every_step_of_a_request(served):
    module, server, fleet = served
    with server.request():
        commit = in_background(fleet.update_weights, weights(1))
        wait_for(server, updating)
        assert module.read_in_a_step() == [0, 0]
    commit.result(DEADLINE)
    assert module.read_in_a_step() == [1, 1]


def test_keep_writes_between_two_steps_of_a_request(served):
    module, server, fleet = served
    with server.request():
        with server.step() as version:
            assert (version, module.read()) == (0, [0, 0])
        fleet.update_weights(weights(1), in_flight="keep")
        with server.step() as version:
            assert (version, module.read()) == (1, [1, 1])


def test_abort_ends_a_request_at_its_next_step(served):
    module, server, fleet = served

    def step_raises():
        try:
            assert module.read_in_a_step() == [0, 0]
        except omnictl.Error as error:
            return error.reason

    with server.request():
        commit = in_background(fleet.update_weights, weights(1), in_flight="abort")
        assert eventually(step_raises, "the abort") == "ABORTED"
    commit.result(DEADLINE)
    assert module.read_in_a_step() == [1, 1]


def test_a_request_keeps_its_adapter_through_a_swap(served):
    module, server, fleet = served
    add_adapter(fleet, "policy", 1)
    with server.request("policy"):
        add_adapter(fleet, "policy", 2, in_flight="keep")
        assert module.read_in_a_step() == [1, 0]
    assert module.read_in_a_step("policy") == [2, 0]


def test_a_step_that_raises_holds_nothing(served):
    module, server, fleet = served
    with pytest.raises(ZeroDivisionError), server.step():
        raise ZeroDivisionError
    with refusal("UNKNOWN_ADAPTER", "absent"), server.step(), server.step("absent"):
        pass
    fleet.update_weights(weights(1))
    assert module.read_in_a_step() == [1, 1]


def test_an_update_from_inside_a_step_times_out_and_changes_nothing(served):
    module, server, fleet = served
    with server.step(), pytest.raises(omnictl.Error) as caught:
        fleet.update_weights(weights(1), timeout=1)
    assert caught.value.reason in ("TIMEOUT", "OUTCOME_UNKNOWN")
    wait_for(server, lambda status: status.ready and not status.active_update_id)
    assert module.read_in_a_step() == [0, 0]


def test_a_listed_method_runs_between_steps_and_may_open_one(served):
    module, server, fleet = served
    add_adapter(fleet, "one", 1)
    with server.step():
        call = in_background(fleet.call, "read")
        module.first.weight.data.fill_(5)
        with pytest.raises(concurrent.futures.TimeoutError):
            call.result(0.3)
        module.second.weight.data.fill_(5)
    assert call.result(DEADLINE)[0].value == [5, 5]
    assert fleet.call("read_in_a_step", args=("one",))[0].value == [6, 5]


def test_closing_ends_waiting_steps(served):
    module, server, fleet = served
    admitted = threading.Event()

    def kept():
        with server.request():
            admitted.set()
            while True:
                module.read_in_a_step()

    requests = [in_background(kept)]
    assert admitted.wait(DEADLINE)
    fleet.pause(in_flight="keep")
    requests.append(in_background(module.read_in_a_step))
    wait_for(server, lambda status: status.waiting_requests == 1)
    server.close()
    for request in [*requests, in_background(module.read_in_a_step)]:
        with refusal("NOT_READY"):
            request.result(DEADLINE)


def test_only_a_module_can_be_served():
    with refusal("INVALID_ARGUMENT", "dict"):
        omnictl.serve(weights(0), listen="127.0.0.1:0")
