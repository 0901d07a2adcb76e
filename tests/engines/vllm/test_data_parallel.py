"""`vllm serve` with a MoE's experts cut across two data-parallel ranks. It publishes its cache's keys."""

import json

import omnictl
from tests import models
from tests.conformance import Traffic, eventually
from tests.conformance.base import assert_not_serving, listens
from tests.conformance.process import DEADLINE
from tests.conformance.subject import http_ok
from tests.engines.vllm.host import warm
from tests.engines.vllm.subject import Served, launch


def test_one_gate_serves_both_ranks_from_the_first_update_on(tmp_path):
    events = {"enable_kv_cache_events": True, "publisher": "null"}
    flags = (
        "--data-parallel-size",
        2,
        "--enable-expert-parallel",
        "--load-format",
        "dummy",
        "--kv-events-config",
        json.dumps(events),
    )
    process, address, url = launch(
        tmp_path, models.checkpoint("moe", "a"), flags, ["--wait-for-weights"], env=warm().env
    )
    subject = Served(address, process, "moe", url)
    with process:
        process.wait_until(lambda: http_ok(f"{url}/v1/models") and len(subject.status().workers) == 2)
        assert_not_serving(subject)
        with omnictl.connect(address, timeout=DEADLINE) as fleet:
            weights_of = {fleet.update_weights(subject.tensors("a")).version: "a"}
            with Traffic(subject.answer, threads=3) as traffic:
                for weights in "ba":
                    traffic.wait_for_a_new_request()
                    weights_of[fleet.update_weights(subject.tensors(weights)).version] = weights
                traffic.wait_for_a_new_request()
            assert all(subject.matches(answer, weights_of[subject.label(answer)]) for answer in traffic.answers)

            with Traffic(subject.slow_answer):
                eventually(lambda: subject.status().running_requests, "a request to start")
                fleet.update_weights(subject.tensors("b"), in_flight="keep")
                subject.check("b")
            assert fleet.verify(subject.tensors("b")).ok
        process.terminate()
        assert not process.alive
        eventually(lambda: not listens(address), "the replica to end with its engine")
