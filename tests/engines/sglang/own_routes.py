"""SGLang's own control routes, called in the order in which slime calls them."""

import base64
import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.conformance import Refused, SharedEngine, Traffic, free_port, http
from tests.conformance.base import assert_not_serving
from tests.conformance.subject import open_url

ADMIN = {"Authorization": "Bearer secret"}


def post(subject, route, **body):
    return http(f"{subject.url}/{route}", body, ADMIN)


def send_tensors(subject, tensors, **fields):
    """SGLang's own protocol is pickle."""
    payloads = [base64.b64encode(pickle.dumps(list(tensors.items()))).decode()] * subject.workers
    return post(subject, "update_weights_from_tensor", serialized_named_tensors=payloads, **fields)


def halves(tensors):
    names = list(tensors)
    return [{name: tensors[name] for name in part} for part in (names[::2], names[1::2])]


@contextlib.contextmanager
def own_group(subject):
    """Yields a function that sends tensors over a gloo group of the trainer's own."""
    from sglang.srt.utils import init_custom_process_group

    port, size, name = free_port(), subject.workers + 1, "trainer"
    fields = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
    with ThreadPoolExecutor(1) as pool:
        joined = pool.submit(post, subject, "init_weights_update_group", group_name=name, backend="gloo", **fields)
        group = init_custom_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=size, rank=0, group_name=name)
        joined.result()

        def send(tensors, **fields):
            shapes = [list(tensor.shape) for tensor in tensors.values()]
            fields |= {"names": list(tensors), "dtypes": ["float32"] * len(tensors), "shapes": shapes}
            received = pool.submit(post, subject, "update_weights_from_distributed", group_name=name, **fields)
            for tensor in tensors.values():
                group.broadcast(tensor, 0).wait()
            received.result()

        yield send
        post(subject, "destroy_weights_update_group", group_name=name)
        dist.destroy_process_group(group)


class OwnRouteTests(SharedEngine):
    def test_slimes_order_under_requests_gives_no_mixed_answer(self, subject, fleet, monkeypatch):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        start = fleet.update_weights(subject.tensors("a")).version
        weights_of = {str(start): "a", "step-b": "b", "step-a": "a"}
        with own_group(subject) as broadcast, Traffic(subject.slow_answer) as traffic:
            for weights, send in (
                ("b", broadcast),
                ("a", lambda *args, **kwargs: send_tensors(subject, *args, **kwargs)),
            ):
                traffic.wait_for_a_new_request()
                post(subject, "pause_generation")
                open_url(f"{subject.url}/flush_cache?timeout=60", headers=ADMIN).close()
                post(subject, "begin_weight_update")
                for bucket in halves(subject.tensors(weights)):
                    send(bucket, weight_version=f"step-{weights}")
                post(subject, "end_weight_update")
                post(subject, "continue_generation")
            traffic.wait_for_a_new_request()
        assert {answer.version for answer in traffic.answers} == set(weights_of)
        assert all(subject.matches(answer, weights_of[answer.version]) for answer in traffic.answers)
        assert [(past.version - start, past.label) for past in fleet.history()[-2:]] == [(1, "step-b"), (2, "step-a")]

    def test_its_own_sleep_and_reload_pass_the_replica(self, subject, fleet):
        post(subject, "release_memory_occupation")
        post(subject, "resume_memory_occupation", tags=["weights"])
        post(subject, "resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        assert_not_serving(subject)
        post(subject, "update_weights_from_disk", model_path=str(subject.checkpoint("b")))
        assert subject.label(subject.check("b")) == subject.status().header.version

    def test_a_write_that_fails_half_way_serves_nothing_and_one_that_fails_at_once_does_no_harm(self, subject, fleet):
        with pytest.raises(Refused):
            post(subject, "update_weights_from_disk", model_path="/no/such/folder")
        subject.check("a")
        first, second = halves(subject.tensors("b"))
        post(subject, "begin_weight_update")
        send_tensors(subject, first)
        with pytest.raises(Refused):
            post(subject, "update_weights_from_tensor", serialized_named_tensors=[])
        with pytest.raises(Refused, match="an earlier part failed"):
            send_tensors(subject, second)
        with pytest.raises(Refused, match="send all of it again"):
            post(subject, "end_weight_update")
        assert_not_serving(subject)
