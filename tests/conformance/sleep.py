"""Sleep is a checked state, and what it discards never serves."""

import pytest

from tests.conformance.adapters import add
from tests.conformance.base import SharedEngine, Traffic, assert_not_serving, refusal
from tests.conformance.serving import wait_for_a_running_request
from tests.conformance.subject import Refused


def sleep(subject, fleet, **options) -> bool:
    """Puts the engine to sleep. On one that cannot, checks the refusal and returns False."""
    if "sleep" not in subject.lacks:
        fleet.sleep(**options)
        return True
    with refusal("UNIMPLEMENTED"):
        fleet.sleep(**options)
    subject.check("a")
    return False


class SleepTests(SharedEngine):
    def test_level_one_keeps_the_updated_weights_and_the_adapters(self, subject, fleet):
        adapted = add(subject, fleet, "policy", "x")
        if not sleep(subject, fleet, level=1):
            return
        fleet.sleep(level=1)
        assert_not_serving(subject)
        with refusal("ASLEEP"):
            fleet.update_weights(subject.tensors("b"))
        fleet.wake()
        fleet.wake()
        subject.check("a")

        version = fleet.update_weights(subject.tensors("b")).version
        fleet.sleep(level=1)
        fleet.wake()
        assert subject.status().header.version == version
        subject.check("b")
        if adapted:
            subject.check("b", "x", "policy")

    def test_the_colocated_cycle(self, subject, fleet):
        adapted = add(subject, fleet, "policy", "x")
        for weights in "ba":
            if not sleep(subject, fleet, level=2):
                return
            fleet.wake(tags=["weights"])
            assert_not_serving(subject)
            subject.send_other_components(fleet.client)
            fleet.update_weights(subject.tensors(weights))
            assert set(subject.status().asleep) == set(subject.status().sleep_tags) - {"weights"}
            fleet.wake()
            subject.check(weights)
            if adapted:
                subject.check(weights, "x", "policy")

    def test_discarded_weights_never_serve_until_all_are_sent_again(self, subject, fleet):
        if not sleep(subject, fleet, level=2):
            return
        fleet.wake()
        assert_not_serving(subject)
        subject.send_other_components(fleet.client)
        tensors = subject.tensors("b")
        name = next(name for name in tensors if "norm" in name)
        frozen = {name: tensors.pop(name)}
        fleet.update_weights(tensors, partial=True)
        assert_not_serving(subject)
        assert [found.removeprefix(f"{subject.component}.") for found in subject.status().doubtful] == [name]
        fleet.update_weights(frozen, partial=True)
        subject.check("b")

    @pytest.mark.parametrize("tag", ["weights", "kv_cache"])
    def test_each_tag_sleeps_alone(self, subject, fleet, tag):
        if tag in subject.status().sleep_tags:
            fleet.sleep(level=1, tags=[tag])
            assert list(subject.status().asleep) == [tag]
            assert_not_serving(subject)
            fleet.wake(tags=[tag])
        else:
            assert tag == "kv_cache" or "sleep" in subject.lacks
            with refusal("UNIMPLEMENTED"):
                fleet.sleep(level=1, tags=[tag])
        subject.check("a")

    def test_sleep_waits_for_requests_and_waking_does_not_lift_a_pause(self, subject, fleet):
        def request():
            try:
                return subject.slow_answer()
            except Refused as refused:
                assert refused.status == 503
                return None

        with Traffic(request, threads=1) as traffic:
            wait_for_a_running_request(subject)
            if not sleep(subject, fleet, level=1):
                return
        assert not traffic.aborted
        assert all(answer is None or subject.matches(answer, "a") for answer in traffic.answers)
        fleet.pause()
        fleet.wake()
        assert subject.status().paused
        fleet.resume()
        subject.check("a")
