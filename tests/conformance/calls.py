"""Collective RPC, health, and the end of an engine."""

import os
import signal

import grpc
import pytest

import omnictl
from omnictl.v1 import engine_service_pb2, engine_service_pb2_grpc
from tests.conformance.base import SharedEngine, healthy, in_background, listens, refusal
from tests.conformance.process import DEADLINE, eventually
from tests.conformance.subject import channel


def pids(subject):
    return {(worker.rank.stage, worker.rank.rank): worker.pid for worker in subject.status().workers}


def values(results):
    return {(result.stage, result.rank): result.value for result in results}


class CallTests(SharedEngine):
    def test_a_call_reaches_every_rank_or_the_chosen_ones(self, subject, fleet):
        every = pids(subject)
        assert values(fleet.call("pid")) == every
        stage, rank = max(every)
        assert values(fleet.call("pid", stages=[stage], ranks=[rank])) == {(stage, rank): every[stage, rank]}
        with refusal("INVALID_ARGUMENT"):
            fleet.call("pid", ranks=[99])

    def test_arguments_and_small_tensors_travel_as_values(self, subject, fleet):
        results = fleet.call("echo", args=(1, [2.5, None]), kwargs={"key": "value"})
        echoed = {"args": [1, [2.5, None]], "kwargs": {"key": "value"}}
        assert [result.value for result in results] == [echoed] * subject.workers
        assert [result.value for result in fleet.call("small_tensor")] == [[[0, 1, 2], [3, 4, 5]]] * subject.workers

    def test_an_error_on_one_rank_names_it_and_is_not_left_for_the_next_call(self, subject, fleet):
        every = pids(subject)
        last = max(every)
        with refusal("METHOD_FAILED", "told to fail", "rank"):
            fleet.call("fail_in", args=(every[last],))
        results = fleet.call("fail_in", args=(every[last],), check=False)
        failed = {(result.stage, result.rank): result.error is not None for result in results}
        assert failed == {rank: pid == every[last] for rank, pid in every.items()}
        assert values(fleet.call("pid")) == every
        subject.check("a")

    @pytest.mark.parametrize("method", ["__repr__", "os:getpid"])
    def test_an_unlisted_method_is_refused(self, subject, fleet, method):
        with refusal("UNKNOWN_METHOD", method):
            fleet.call(method)

    def test_calls_work_while_paused(self, subject, fleet):
        fleet.pause()
        assert values(fleet.call("pid")) == pids(subject)

    def test_health_answers_while_a_worker_is_stuck_and_the_call_times_out(self, subject, fleet, tmp_path):
        try:
            call = in_background(fleet.call, "block", args=(str(tmp_path),), timeout=3)
            eventually((tmp_path / "entered").exists, "the method to start")
            for worker in subject.status().workers:
                assert worker.alive and healthy(worker.address, "liveness")
            with pytest.raises(omnictl.Error) as caught:
                call.result(DEADLINE)
            # The replica answers 0.3 s ahead of the client's own deadline, which wins on a machine that stalls.
            assert caught.value.reason in ("OUTCOME_UNKNOWN", "TIMEOUT")
            eventually(lambda: not subject.status().ready, "the replica to stop being ready")
            assert healthy(subject.address, "liveness")
        finally:
            (tmp_path / "release").touch()
            eventually(subject.ready, "the replica to be ready again")
        assert values(fleet.call("pid")) == pids(subject)
        subject.check("a")


class ShutdownTests(SharedEngine):
    @pytest.mark.ends_engine
    def test_a_killed_worker_shows_and_our_servers_end_with_the_engine(self, subject):
        subject.check("a")
        workers = subject.status().workers
        victim = workers[-1]
        with channel(subject.address) as connection:
            stub = engine_service_pb2_grpc.EngineServiceStub(connection)
            watch = stub.WatchStatus(engine_service_pb2.WatchStatusRequest(), timeout=DEADLINE)
            assert next(watch).replicas[0].ready
            os.kill(victim.pid, signal.SIGKILL)
            shown = False
            try:
                for reply in watch:
                    status = reply.replicas[0]
                    if shown := any(worker.pid == victim.pid and not worker.alive for worker in status.workers):
                        assert not status.ready
                        break
            except grpc.RpcError as error:
                assert error.code() != grpc.StatusCode.DEADLINE_EXCEEDED, "the worker's death never showed"
        if not shown:  # The stream ended, which is right only if the worker took its front end along.
            eventually(lambda: not listens(subject.address), "the replica to end, as its stream did")

        subject.process.terminate()
        for address in [subject.address, *(worker.address for worker in workers)]:
            eventually(lambda address=address: not listens(address), f"{address} to close")
