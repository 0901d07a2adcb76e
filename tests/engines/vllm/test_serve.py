"""`omnictl launch -- vllm serve`, at two ranks, on a tied Llama."""

import copy
import json
import re
import socket
import urllib.parse
import urllib.request

import pytest
import torch
from peft import LoraConfig

import omnictl
from tests import models
from tests.conformance import Conformance, HttpTests, Refused, Traffic, eventually, free_port, http, refusal
from tests.conformance.adapters import adapter_tensors
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.conformance.serving import wait_for_a_running_request
from tests.conformance.subject import last_headers, open_url
from tests.engines.vllm.preemption import push_under_preemption
from tests.engines.vllm.subject import start

KIND = "tied"


def preemptions(subject):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{subject.url}/metrics") as reply:
        return float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", reply.read().decode(), re.MULTILINE)[1])


def complete(subject, **body):
    defaults = {"model": "base", "prompt": subject.prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return http(f"{subject.url}/v1/completions", {**defaults, "logprobs": 0, "return_token_ids": True, **body})


def listed(subject):
    return [model["id"] for model in http(f"{subject.url}/v1/models")["data"]]


class TestServe(Conformance, HttpTests):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        flags = (
            *("--num-gpu-blocks-override", 12),
            "--enable-lora-embedding-modules",
            *("--weight-transfer-config", '{"backend": "nccl"}'),
            *("--worker-extension-cls", "tests.engines.vllm.extension.Own"),
            *("--lora-modules", f"own={models.adapter_folder(KIND, 'y')}"),
        )
        folder = tmp_path_factory.mktemp("serve")
        with start(folder, KIND, ranks=2, flags=flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as subject:
            subject.slow_tokens = 20  # Each step waits for gloo.
            yield subject

    def test_every_answer_belongs_to_one_version_though_requests_are_preempted(self, subject, fleet):
        sources = {weights: subject.tensors(weights) for weights in "ab"}
        references = {weights: subject.expected(weights) for weights in "ab"}
        # Three requests fit the eleven free blocks until each needs a fourth one.
        sizes = {"prompt_tokens": 94, "new_tokens": 12, "threads": 4}
        push_under_preemption(subject, fleet, sources, references, lambda: preemptions(subject), **sizes)

    def test_a_streams_headers_say_what_made_it(self, subject, fleet):
        version = fleet.update_weights(subject.tensors("b")).version
        body = {"model": "base", "messages": [{"role": "user", "content": "t5"}], "max_tokens": 2, "stream": True}
        with open_url(f"{subject.url}/v1/chat/completions", body) as reply:
            assert reply.read().endswith(b"[DONE]\n\n")
        assert last_headers()["omnictl-version"] == str(version)

    def test_vllms_own_routes_reload_under_requests_and_keep_our_adapters(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        weights_of = {subject.status().header.version: "a"}
        with Traffic(subject.answer) as traffic:
            for weights in "ba":
                traffic.wait_for_a_new_request()
                reload = {"method": "reload_weights", "kwargs": {"weights_path": str(subject.checkpoint(weights))}}
                http(f"{subject.url}/collective_rpc", reload)
                weights_of[subject.status().header.version] = weights
                subject.check(weights, "x", "policy")
        assert all(subject.matches(answer, weights_of[subject.label(answer)]) for answer in traffic.answers)
        for there, back, asked in (("pause?mode=keep", "resume", "is_paused"), ("sleep", "wake_up", "is_sleeping")):
            http(f"{subject.url}/{there}", {})
            assert http(f"{subject.url}/{asked}") == {asked: True}
            assert subject.status().paused or subject.status().asleep
            http(f"{subject.url}/{back}", {})
            subject.check("a")

    def test_vllms_own_sender_gives_no_mixed_answer(self, subject, fleet, monkeypatch):
        from torch_cpu_vllm import nccl
        from vllm.distributed.weight_transfer.base import ModuleSource
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        nccl.install(monkeypatch.setattr)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        trainer, client = copy.deepcopy(subject.module("a")), HTTPVLLMWeightSyncClient(subject.url)
        group = NCCLTrainerInitInfo(
            master_address="127.0.0.1", master_port=free_port(), world_size=3, rank=0, packed=False
        )
        sender = WeightTransferTrainerFactory.trainer_init(group, client=client, source=ModuleSource(trainer))
        first = subject.status().header.version
        with Traffic(subject.answer) as traffic:
            for weights in "bab":
                traffic.wait_for_a_new_request()
                trainer.load_state_dict(subject.module(weights).state_dict())
                sender.send_weights()
            traffic.wait_for_a_new_request()
        assert subject.label(subject.check("b")) == first + 3
        assert fleet.verify(trainer).ok
        assert all(subject.matches(answer, "ab"[(subject.label(answer) - first) % 2]) for answer in traffic.answers)

    def test_a_beam_search_is_one_request_to_a_drain_and_to_an_abort(self, subject, fleet):
        def search():
            reply = complete(subject, use_beam_search=True, n=2, max_tokens=subject.slow_tokens)
            return [(choice["token_ids"], choice["finish_reason"]) for choice in reply["choices"]]

        undisturbed, source = search(), subject.tensors("b")
        disturbed = in_background(search)
        wait_for_a_running_request(subject)
        fleet.update_weights(source)
        assert disturbed.result(DEADLINE) == undisturbed

        aborted = in_background(search)
        wait_for_a_running_request(subject)
        fleet.pause(in_flight="abort")
        if refused := aborted.exception(DEADLINE):  # the abort fell between two tokens
            assert refused.status == 503
        else:
            assert {reason for _, reason in aborted.result()} == {"abort"}

    def test_a_tied_head_is_updated_whether_or_not_it_is_sent(self, subject, fleet):
        fleet.update_weights(subject.module("b").state_dict())
        subject.check("b")
        assert "lm_head.weight" not in subject.tensors("a")
        fleet.update_weights(subject.tensors("a"))
        subject.check("a")

    def test_the_openai_routes_list_and_serve_an_adapter_by_name(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert listed(subject) == ["base", "own", "policy"]
        reply = complete(subject, model="policy")
        [choice] = reply["choices"]
        answer = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        assert reply["model"] == "policy"
        assert models.logprob_error(subject.expected("a", "x"), subject.prompt, *answer) <= subject.tolerance
        fleet.remove_lora("policy")
        assert listed(subject) == ["base", "own"]

    def test_vllms_own_adapter_outlives_updates_sleep_and_one_of_ours_with_its_name(self, subject, fleet):
        subject.check("a", "y", "own")
        fleet.sleep(level=2)
        fleet.wake()
        fleet.update_weights(subject.tensors("a"))
        subject.check("a", "y", "own")
        fleet.add_lora("own", subject.peft_model("a", "x"))
        subject.check("a", "x", "own")
        fleet.remove_lora("own")
        subject.check("a", "y", "own")

    def test_an_adapter_on_the_embedding_and_the_head_gives_pefts_numbers(self, subject, fleet):
        config = LoraConfig(r=4, lora_alpha=8, target_modules=["embed_tokens", "lm_head", "k_proj"])
        adapted = models.with_adapter(subject.module("a"), config, seed=2)
        fleet.add_lora("policy", adapted)
        for _ in range(2):
            answer = subject.answer("policy")
            assert subject.distance(answer, adapted) <= subject.tolerance
            assert not subject.matches(answer, "a")
            # At two ranks, the head's adapter needs a table of vLLM's that this discards.
            fleet.sleep(level=2)
            fleet.wake()
            fleet.update_weights(subject.tensors("a"))

    def test_a_client_that_is_given_the_http_port_is_told_which_port_to_use(self, subject, fleet):
        with refusal("INVALID_ARGUMENT", "HTTP port"):
            omnictl.connect(subject.url)
        with refusal("UNREACHABLE", "HTTP port"), omnictl.connect(subject.url.removeprefix("http://")) as mistaken:
            mistaken.update_weights(subject.tensors("b"))
        subject.check("a")

    def test_too_high_a_rank_is_refused_with_the_flag_to_raise(self, subject, fleet):
        config = LoraConfig(r=2 * models.MAX_RANK, target_modules=["o_proj"])
        with refusal("BAD_ADAPTER", "o_proj", "--max-lora-rank"):
            fleet.add_lora("policy", models.with_adapter(subject.module("a"), config, seed=2))
        subject.check("a")

    def test_an_adapter_that_is_too_narrow_is_refused_though_vllm_would_pad_it(self, subject, fleet):
        tensors, config = adapter_tensors(subject, "x")
        name = next(name for name in tensors if "down_proj.lora_A" in name)
        with refusal("BAD_ADAPTER", "down_proj"):
            fleet.add_lora("policy", {**tensors, name: torch.ones(models.MAX_RANK, 8)}, config=config)

    def test_requests_that_end_early_hold_up_nothing(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert len(complete(subject, model="policy", n=3, temperature=1)["choices"]) == 3
        stop = models.text(subject.answer("policy").tokens[1:2])
        assert complete(subject, model="policy", max_tokens=100, stop=[stop])["choices"][0]["finish_reason"] == "stop"

        fleet.pause()
        with self.open_stream(subject):
            eventually(lambda: subject.status().waiting_requests == 1, "the request to reach the gate")
        eventually(lambda: subject.status().waiting_requests == 0, "the gate to notice the disconnect")
        fleet.resume()
        with self.open_stream(subject) as connection:
            while b"data:" not in connection.recv(4096):
                pass
        fleet.remove_lora("policy")
        fleet.update_weights(subject.tensors("b"))
        assert subject.status().running_requests == 0
        subject.check("b")

    @staticmethod
    def open_stream(subject):
        body = json.dumps({"model": "policy", "prompt": [5, 6], "max_tokens": 200, "ignore_eos": True, "stream": True})
        url = urllib.parse.urlsplit(subject.url)
        connection = socket.create_connection((url.hostname, url.port), timeout=120)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    def test_a_streamed_request_gets_its_503_before_the_stream_begins(self, subject, fleet):
        fleet.sleep()
        with pytest.raises(Refused, match="asleep") as caught:
            complete(subject, stream=True)
        assert caught.value.status == 503
        assert listed(subject) == ["base", "own"]

    def test_a_sleep_of_the_workers_alone_is_refused_with_the_call_to_use(self, subject, fleet):
        with pytest.raises(Refused, match="call sleep on the engine itself"):
            http(f"{subject.url}/collective_rpc", {"method": "sleep"})
        version = subject.status().header.version
        assert subject.label(subject.check("a")) == version
        assert http(f"{subject.url}/weight_info") == {"weight_version": str(version)}

    def test_the_users_own_worker_extension_stays(self, subject, fleet):
        assert http(f"{subject.url}/collective_rpc", {"method": "own_rank"})["results"] == ["0", "1"]
