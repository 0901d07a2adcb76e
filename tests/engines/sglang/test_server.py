"""SGLang's HTTP server under `omnictl launch`, at two ranks with the overlap scheduler."""

import contextlib
import http.client
import json
from urllib.parse import urlsplit

import pytest
from peft import LoraConfig

from tests import conformance, models
from tests.conformance import Conformance, HttpTests, Refused, Traffic, eventually, refusal
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.engines.sglang.own_routes import OwnRouteTests
from tests.engines.sglang.subject import completion, sampling, server


@contextlib.contextmanager
def streaming(subject, begins=b'data: {"text"', **fields):
    """A long request that has begun to answer. Leaving the block drops its connection."""
    connection = http.client.HTTPConnection(urlsplit(subject.url).netloc, timeout=DEADLINE)
    body = json.dumps({**subject.body(800, stream=True), **fields})
    connection.request("POST", "/generate", body, {"Content-Type": "application/json"})
    with contextlib.closing(connection), connection.getresponse() as response:
        assert response.readline().startswith(begins)
        yield response


def last_event(response):
    return json.loads([line for line in response if line.startswith(b"data: {")][-1][5:])


def status_of(url, body=None):
    try:
        conformance.http(url, body)
    except Refused as refused:
        return refused.status
    return 200


class TestServer(Conformance, HttpTests, OwnRouteTests):
    @staticmethod
    def launch(folder):
        return server(
            folder,
            program=("python", "-m", "sglang.launch_server"),
            tp_size=2,
            admin_api_key="secret",
            lora_paths=[f"own={models.adapter_folder('llama', 'x')}"],
            custom_weight_loader=["tests.engines.sglang.methods.load_negated"],
        )

    def test_the_overlap_scheduler_is_on(self, subject, fleet):
        assert [result.value["overlap"] for result in fleet.call("settings")] == [True, True]

    def test_every_route_shows_our_version(self, subject, fleet):
        version = str(fleet.update_weights(subject.tensors("b")).version)
        assert conformance.http(f"{subject.url}/model_info")["weight_version"] == version
        reply = conformance.http(f"{subject.url}/v1/completions", {"model": "base", "prompt": "t5", "max_tokens": 1})
        assert reply["metadata"]["weight_version"] == version

    def test_an_update_flushes_the_radix_cache_and_does_not_turn_it_off(self, subject, fleet):
        subject.check("a")
        fleet.update_weights(subject.tensors("b"))
        assert subject.post()["meta_info"]["cached_tokens"] == 0
        assert subject.post()["meta_info"]["cached_tokens"] > 0

    def test_a_kept_request_spans_versions_and_no_new_one_meets_its_cache(self, subject, fleet):
        old = subject.status().header.version
        with streaming(subject, sampling_params=sampling(200)) as response:
            fleet.pause(in_flight="keep")
            new = fleet.update_weights(subject.tensors("b"), in_flight="keep").version
            fleet.resume()
            kept = last_event(response)
        assert completion(kept).version == f"{old},{new}"
        assert len(kept["output_ids"]) == 200
        reply = subject.post()  # The kept request has just put this very prompt into the radix tree.
        assert reply["meta_info"]["cached_tokens"] == 0
        assert subject.matches(completion(reply), "b")

    def test_requests_that_a_pause_kept_can_be_aborted(self, subject, fleet):
        with streaming(subject) as response:
            fleet.pause(in_flight="keep")
            fleet.update_weights(subject.tensors("b"), in_flight="abort")
            assert last_event(response)["meta_info"]["finish_reason"]["type"] == "abort"
        fleet.resume()
        subject.check("b")

    @pytest.mark.parametrize("mode", ["drain", "abort"])
    def test_batches_and_samples_belong_to_one_version(self, subject, fleet, mode):
        def request():
            return subject.post(input_ids=[subject.prompt] * 2, sampling_params=sampling(8, n=3))

        weights_of = {str(subject.status().header.version): "a"}
        with Traffic(request) as traffic:
            for weights in "baba":
                eventually(lambda: subject.status().running_requests, "a request to start")
                weights_of[str(fleet.update_weights(subject.tensors(weights), in_flight=mode).version)] = weights
        for replies in traffic.answers:
            whole = [answer for answer in map(completion, replies) if len(answer.tokens) == 8]
            assert len(replies) == 6 and (mode == "abort" or len(whole) == 6)
            assert len({answer.version for answer in whole}) <= 1
            assert all(subject.matches(answer, weights_of[answer.version]) for answer in whole)

    def test_one_batch_mixes_our_adapters_with_sglangs_own_and_the_base(self, subject, fleet):
        for adapter in "xy":
            fleet.add_lora(f"policy-{adapter}", subject.peft_model("a", adapter))
        adapters = {"policy-x": "x", "own": "x", None: None, "policy-y": "y"}
        replies = subject.post(input_ids=[subject.prompt] * 4, lora_path=list(adapters))
        for reply, adapter in zip(replies, adapters.values(), strict=True):
            assert subject.matches(completion(reply), "a", adapter)
        body = subject.body(input_ids=[subject.prompt] * 2, lora_path=["policy-x", "absent"])
        assert status_of(f"{subject.url}/generate", body) == 404
        assert subject.status().running_requests == 0

    def test_the_openai_routes_list_and_take_an_adapter(self, subject, fleet):
        def listed():
            # The first is the base, which SGLang renames when it reloads from disk.
            return {model["id"] for model in conformance.http(f"{subject.url}/v1/models")["data"][1:]}

        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert listed() == {"own", "policy"}
        body = {"model": "base:policy", "prompt": subject.prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1}
        [choice] = conformance.http(f"{subject.url}/v1/completions", body)["choices"]
        expected = subject.check("a", "x", "policy").logprobs
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=subject.tolerance)
        fleet.remove_lora("policy")
        assert listed() == {"own"}
        for stream in (False, True):
            assert status_of(f"{subject.url}/v1/completions", {**body, "stream": stream}) == 404
        with streaming(subject, lora_path="policy", begins=b'data: {"error":{"message":"the engine has no adapter'):
            pass

    def test_an_adapter_on_the_embedding_and_the_head_leaves_nothing_in_its_slot(self, subject, fleet):
        for targets in (["embed_tokens", "lm_head"], ["embed_tokens"], ["lm_head", "k_proj"]):
            model = models.with_adapter(subject.module("a"), LoraConfig(r=4, target_modules=targets), seed=3)
            fleet.add_lora("policy", model)
            answer = subject.answer("policy")
            assert subject.distance(answer, model) <= subject.tolerance
            assert not subject.matches(answer, "a")

    def test_a_sleep_that_fails_on_one_rank_is_undone_by_a_wake(self, subject, fleet):
        fleet.call("run_out_of_host_memory", ranks=[1])
        with refusal("OUT_OF_MEMORY", "rank 1", "no room on the host"):
            fleet.sleep()
        fleet.wake()
        subject.check("a")

    def test_an_adapter_is_freed_after_a_disconnect_and_after_three_samples(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        for reply in subject.post(sampling_params=sampling(4, n=3), lora_path="policy"):
            assert subject.matches(completion(reply), "a", "x")
        with streaming(subject, lora_path="policy"):
            fleet.remove_lora("policy")
        eventually(lambda: all(held.value == 1 for held in fleet.call("adapters_held")), "only SGLang's own to be left")
        assert subject.status().running_requests == 0
        subject.check("a")

    def test_a_request_that_sglang_rejects_holds_up_nothing(self, subject, fleet):
        assert status_of(f"{subject.url}/generate", subject.body(input_ids=[5] * 5000)) == 400
        assert subject.status().running_requests == 0

    def test_an_adapter_id_from_a_client_is_ignored(self, subject, fleet):
        assert subject.matches(completion(subject.post(lora_id="omnictl-999999")), "a")

    def test_health_and_streams_answer_503_while_asleep_and_health_200_while_paused(self, subject, fleet):
        health = [f"{subject.url}{path}" for path in ("/health", "/health_generate", "/ready")]
        chat = {"model": "base", "messages": [{"role": "user", "content": "t5"}], "stream": True}
        fleet.sleep()
        assert [status_of(url) for url in health] == [503] * 3
        assert status_of(f"{subject.url}/generate", subject.body(stream=True)) == 503
        assert status_of(f"{subject.url}/v1/chat/completions", chat) == 503
        assert status_of(f"{subject.url}/model_info") == 200
        fleet.wake()
        fleet.pause(in_flight="keep")
        assert [status_of(url) for url in health] == [200] * 3
        fleet.resume()
        assert in_background(status_of, health[1]).result(DEADLINE) == 200

    @pytest.mark.parametrize(("route", "body"), [("weights_checker", {"action": "reset_tensors"})])
    def test_sglangs_own_control_routes_point_to_ours(self, subject, fleet, route, body):
        with pytest.raises(Refused, match="omnictl controls this engine"):
            conformance.http(f"{subject.url}/{route}", body, {"Authorization": "Bearer secret"})
        assert subject.label(subject.check("a")) == subject.status().header.version

    def test_engine_options_reach_sglang(self, subject, fleet):
        with refusal("INVALID_ARGUMENT", "load_format", "--custom-weight-loader"):
            fleet.update_weights(subject.tensors("b"), engine_options={"load_format": "direct"})
        subject.check("a")
        negated = {name: -tensor for name, tensor in subject.tensors("b").items()}
        report = fleet.update_weights(
            negated, engine_options={"load_format": "tests.engines.sglang.methods.load_negated"}
        )
        assert report.replayed_bytes == 0
        subject.check("b")
        fleet.update_weights(subject.tensors("a"), engine_options={"load_format": "auto", "recapture_cuda_graph": True})
        subject.check("a")
