"""Weights arrive whole from every kind of source, or not at all."""

import itertools

import pytest
import torch

import omnictl
from omnictl.v1 import engine_service_pb2, weight_service_pb2, weight_service_pb2_grpc
from tests.conformance.base import SharedEngine, healthy, refusal
from tests.conformance.process import DEADLINE
from tests.conformance.subject import channel

SOURCES = {
    "mapping": lambda subject, weights: subject.tensors(weights),
    "module": lambda subject, weights: subject.module(weights),
    "iterable": lambda subject, weights: reversed(subject.tensors(weights).items()),
    "fp32": lambda subject, weights: {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in subject.tensors(weights).items()
    },
    "caller's files": lambda subject, weights: str(subject.checkpoint(weights)),
    "engine's files": lambda subject, weights: omnictl.OnEngine(str(subject.checkpoint(weights))),
}


def small_budget(tensors) -> int:
    """A staging budget that makes an update a stream of many buckets."""
    return sum(tensor.nbytes for tensor in tensors.values()) // 8


def last_matrix(tensors) -> str:
    return [name for name, tensor in tensors.items() if tensor.ndim == 2 and tensor.is_floating_point()][-1]


def digests(subject):
    request = weight_service_pb2.DescribeWeightsRequest(component=subject.component, digests=True)
    with channel(subject.address) as connection:
        pages = weight_service_pb2_grpc.WeightServiceStub(connection).DescribeWeights(request, timeout=DEADLINE)
        return {weight.spec.name: weight for page in pages for weight in page.weights}


class WeightTests(SharedEngine):
    def test_status_tells_what_the_engine_is_and_can_do(self, subject, fleet):
        status = subject.status()
        needs = {
            "lora": engine_service_pb2.CAPABILITY_LORA,
            "sleep": engine_service_pb2.CAPABILITY_SLEEP,
            "abort": engine_service_pb2.CAPABILITY_IN_FLIGHT_ABORT,
            "keep": engine_service_pb2.CAPABILITY_IN_FLIGHT_KEEP,
        }
        assert {name for name, capability in needs.items() if capability not in status.capabilities} == subject.lacks
        assert status.engine and status.engine_version and status.model
        assert status.ready and healthy(subject.address)
        assert len({(worker.rank.stage, worker.rank.rank) for worker in status.workers}) == subject.workers
        assert all(worker.alive and healthy(worker.address, "liveness") for worker in status.workers)

    def test_the_judge_tells_the_weights_apart(self, subject, fleet):
        assert not subject.matches(subject.check("a"), "b")

    @pytest.mark.parametrize("source", SOURCES)
    def test_each_update_equals_a_cold_load(self, subject, fleet, source):
        # Each request repeats the one before it, so a stale prefix or encoder cache shows here too.
        subject.check("a")
        for weights in "ba":
            fleet.update_weights(SOURCES[source](subject, weights))
            subject.check(weights)

    @pytest.mark.parametrize("source", ["mapping", "iterable"])
    def test_a_streamed_update_equals_a_cold_load(self, subject, fleet, source):
        budget = small_budget(subject.tensors("a"))
        for weights in "ba":
            fleet.update_weights(SOURCES[source](subject, weights), max_staging_bytes=budget)
            subject.check(weights)

    def test_a_prepared_update_changes_nothing_until_its_commit(self, subject, fleet):
        with fleet.prepare(subject.tensors("b")):
            subject.check("a")
        subject.check("a")
        with fleet.prepare(subject.tensors("b")) as update:
            subject.check("a")
            update.commit()
        subject.check("b")

    def test_the_trainer_may_overwrite_its_tensors_afterwards(self, subject, fleet):
        tensors = subject.tensors("b")
        fleet.update_weights(tensors)
        for tensor in tensors.values():
            tensor.zero_()
        subject.check("b")

    def test_later_updates_are_replayed(self, subject, fleet):
        fleet.update_weights(subject.tensors("a"))
        report = fleet.update_weights(subject.tensors("b"))
        assert report.replayed_bytes / (report.replayed_bytes + report.reloaded_bytes) >= subject.replayed_share
        subject.check("b")

    def test_part_of_a_fused_layer_leaves_the_rest_alone(self, subject, fleet):
        old, new = subject.tensors("a"), subject.tensors("b")
        part = {name: tensor for name, tensor in new.items() if subject.fused_part in name}
        assert part
        if subject.repacks:
            with refusal("MISSING_TENSOR"):
                fleet.update_weights(part, partial=True)
            subject.check("a")
            return
        fleet.update_weights(part, partial=True)
        assert fleet.verify({**old, **part}).ok
        fleet.update_weights({name: tensor for name, tensor in new.items() if name not in part}, partial=True)
        subject.check("b")

    @pytest.mark.parametrize(
        "reason",
        ["UNKNOWN_TENSOR", "MISSING_TENSOR", "DUPLICATE_TENSOR", "SHAPE_MISMATCH", "DTYPE_MISMATCH", "NOT_FINITE"],
    )
    def test_a_bad_tensor_is_refused_by_name_and_nothing_is_written(self, subject, fleet, reason):
        source = subject.tensors("b")
        name = last_matrix(source)
        tensor = source[name]
        if reason == "UNKNOWN_TENSOR":
            name = name.replace("weight", "wieght")
            source[name] = tensor.clone()
        elif reason == "MISSING_TENSOR":
            del source[name]
        elif reason == "DUPLICATE_TENSOR":
            source = iter([*source.items(), (name, tensor)])
        elif reason == "SHAPE_MISMATCH":
            source[name] = torch.cat([tensor, tensor])
        elif reason == "DTYPE_MISMATCH":
            source[name] = tensor.to(torch.int32)
        else:
            tensor[-1, -1] = torch.nan
        before = subject.status().header
        with refusal(reason, name):
            fleet.update_weights(source)
        assert subject.status().header == before
        subject.check("a")

    def test_a_stream_is_refused_before_any_write_for_what_its_staged_buckets_hold(self, subject, fleet):
        tensors = subject.tensors("b")
        budget = 3 * small_budget(tensors)
        # The first buckets fill the budget together, so this tensor is in a later one of those.
        ends = itertools.accumulate(tensor.nbytes for tensor in tensors.values())
        name = [name for name, end in zip(tensors, ends, strict=True) if end < budget / 2][-1]
        tensors[name].view(-1)[-1] = torch.inf
        with refusal("NOT_FINITE", name):
            fleet.update_weights(iter(tensors.items()), max_staging_bytes=budget)
        assert subject.status().ready
        subject.check("a")

    def test_a_bad_request_is_refused_and_nothing_is_written(self, subject, fleet, tmp_path):
        with refusal("BAD_CHECKPOINT", str(tmp_path)):
            fleet.update_weights(omnictl.OnEngine(str(tmp_path)))
        with refusal("INVALID_ARGUMENT", "no_such_option"):
            fleet.update_weights(subject.tensors("b"), engine_options={"no_such_option": True})
        with refusal("UNKNOWN_COMPONENT", "no_such_component"):
            fleet.update_weights(subject.tensors("b"), component="no_such_component")
        subject.check("a")

    def test_verify_names_what_differs(self, subject, fleet):
        tensors = subject.tensors("b")
        assert not fleet.verify(tensors).ok
        fleet.update_weights(tensors)
        assert fleet.verify(tensors).ok
        assert fleet.verify(subject.module("b")).ok
        name = last_matrix(tensors)
        tensors[name][-1, -1] += 1
        result = fleet.verify(tensors)
        assert not result.ok
        assert [found.removeprefix(f"{subject.component}.") for found in result.mismatched] == [name]

    def test_digests_compare_a_replica_at_two_times(self, subject, fleet):
        seen = []
        for weights in "aba":
            fleet.update_weights(subject.tensors(weights))
            seen.append(digests(subject))
        first, other, again = seen
        assert first == again
        assert all(weight.ranks and weight.written for weight in first.values())
        old, new = subject.tensors("a"), subject.tensors("b")
        changed = {name for name in first if first[name].digest != other[name].digest}
        assert {name.removeprefix(f"{subject.component}.") for name in changed} == {
            name for name in old if not torch.equal(old[name], new[name])
        }

    def test_versions_rise_and_label_the_answers(self, subject, fleet):
        def serves(weights, version):
            answer = subject.check(weights)
            assert subject.status().header.version == version
            assert not subject.labels or subject.label(answer) == version

        start = subject.status().header.version
        serves("a", start)
        assert fleet.update_weights(subject.tensors("b")).version == start + 1
        serves("b", start + 1)
        fleet.update_weights(subject.tensors("a"), version=start + 10)
        serves("a", start + 10)
        with refusal("STALE_VERSION"):
            fleet.update_weights(subject.tensors("b"), version=start + 10)
        serves("a", start + 10)
        fleet.update_weights(subject.tensors("b"), version=start + 1, rewind=True)
        serves("b", start + 1)
        # The same number now names other weights, so no cache may be keyed by it alone.
        fleet.update_weights(subject.tensors("a"), version=start + 1, rewind=True)
        serves("a", start + 1)

    def test_rollback_returns_to_the_kept_weights(self, subject, fleet):
        fleet.update_weights(subject.tensors("a"))
        fleet.update_weights(subject.tensors("b"), keep_previous=True)
        subject.check("b")
        fleet.rollback()
        subject.check("a")
