"""Updates and pauses while the engine answers requests."""

import itertools
import time

import pytest

import omnictl
from tests.conformance.base import SharedEngine, Traffic, assert_not_serving, in_background, refusal
from tests.conformance.process import DEADLINE, eventually
from tests.conformance.weights import small_budget


def wait_for_a_running_request(subject):
    eventually(lambda: subject.status().running_requests, "a request to start")


class ServingTests(SharedEngine):
    @pytest.mark.parametrize("mode", ["drain", "abort", "keep"])
    def test_updates_under_a_stream_of_requests(self, subject, fleet, mode):
        sources = {weights: subject.tensors(weights) for weights in "ab"}
        if mode in subject.lacks:
            with refusal("UNIMPLEMENTED"):
                fleet.update_weights(sources["b"], in_flight=mode)
            subject.check("a")
            return

        weights_of = {subject.status().header.version: "a"}
        deadline = time.monotonic() + DEADLINE
        with Traffic(subject.slow_answer) as traffic:
            for count, weights in enumerate(itertools.cycle("ba"), start=1):
                wait_for_a_running_request(subject)
                weights_of[fleet.update_weights(sources[weights], in_flight=mode).version] = weights
                # Even where kept requests go on with their old cache, a new request never meets it.
                subject.check(weights)
                if count >= 3 and (mode != "abort" or traffic.aborted):
                    break
                assert time.monotonic() < deadline, "no update aborted a request"
        subject.check(weights)

        assert mode == "abort" or (traffic.answers and not traffic.aborted)
        if mode != "keep":
            for answer in traffic.answers:
                possible = weights_of[subject.label(answer)] if subject.labels else "ab"
                assert any(subject.matches(answer, weights) for weights in possible)

    def test_requests_wait_through_a_pause_and_an_update_does_not_lift_it(self, subject, fleet):
        fleet.pause()
        fleet.pause()
        request = in_background(subject.answer)
        eventually(lambda: subject.status().waiting_requests == 1, "the request to reach the gate")
        fleet.update_weights(subject.tensors("b"))
        status = subject.status()
        assert status.paused and status.ready and status.waiting_requests == 1
        assert not request.done()
        fleet.resume()
        assert subject.matches(request.result(DEADLINE), "b")
        fleet.resume()
        subject.check("b")

    def test_a_pause_lets_admitted_requests_finish(self, subject, fleet):
        with Traffic(subject.slow_answer) as traffic:
            wait_for_a_running_request(subject)
            fleet.pause()
            running = subject.status().running_requests
            fleet.resume()
        assert running == 0
        assert not traffic.aborted
        assert all(subject.matches(answer, "a") for answer in traffic.answers)

    def test_a_half_written_model_never_serves(self, subject, fleet):
        tensors = subject.tensors("b")

        def failing():
            yield from list(tensors.items())[:-1]
            raise OSError("the trainer's disk failed")

        with pytest.raises((OSError, omnictl.Error), match="disk failed"):
            fleet.update_weights(failing(), max_staging_bytes=small_budget(tensors))
        eventually(lambda: not subject.status().active_update_id, "the update to end")
        assert subject.status().doubtful_count
        assert_not_serving(subject)
        fleet.update_weights(tensors)
        subject.check("b")
