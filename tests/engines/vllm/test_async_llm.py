"""`omnictl.attach` on an `AsyncLLM`, whose MoE is quantised by a method that repacks every layer."""

import asyncio
import threading
from unittest import mock

import pytest

import omnictl
from tests import models
from tests.conformance import (
    METHODS,
    AdapterTests,
    Completion,
    Refused,
    ServingTests,
    SleepTests,
    WeightTests,
    refusal,
)
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE, eventually
from tests.engines.vllm.host import Host
from tests.engines.vllm.subject import ADAPTERS, attached


async def read_one_output_and_stall(host):
    from vllm.sampling_params import RequestOutputKind

    host.stalled = host.stream(models.PROMPT, 16, output_kind=RequestOutputKind.DELTA)
    await anext(host.stalled)


async def wait_for_input_that_never_comes(host):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    async def silence():
        await asyncio.Event().wait()
        yield

    request = SamplingParams(output_kind=RequestOutputKind.DELTA)
    return [output async for output in host.llm.generate(silence(), request, "silent")]


async def attach_and_ask(host):
    await Host.attach(host)
    return (await host.generate(models.PROMPT, 4))[0]


def block_the_loop(host):
    host.go_on = threading.Event()
    host.loop.call_soon_threadsafe(host.go_on.wait, DEADLINE)


def go_on(host):
    host.go_on.set()


async def detach_on_the_loop(host):
    host.detach()


async def own_pause(host):
    await host.llm.pause_generation()


async def attach_where_requests_go_another_way(host):
    async def generate(llm, prompt, params, request_id):
        yield await llm.engine_core.add_request_async(prompt)

    with mock.patch.object(type(host.llm), "generate", generate):
        await Host.attach(host)


class TestRepackedAsyncLlm(WeightTests):
    test_requests = ServingTests.test_updates_under_a_stream_of_requests
    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them
    test_sleep = SleepTests.test_the_colocated_cycle

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        options = {
            **ADAPTERS,
            "quantization": "repack_online",
            "enable_sleep_mode": True,
            "worker_extension_cls": "tests.engines.vllm.extension.Mixed",
            "methods": (*METHODS, "own_rank"),
        }
        with attached(tmp_path_factory.mktemp("async"), "AsyncLLM", "moe", **options) as subject:
            subject.repacks, subject.replayed_share = True, 0.05
            yield subject

    def test_repacked_layers_are_processed_every_time(self, subject, fleet):
        tensors = subject.tensors("b")
        repacked = sum(tensor.nbytes for name, tensor in tensors.items() if "_proj" in name)
        for _ in range(3):
            assert fleet.update_weights(tensors).reloaded_bytes >= repacked
            subject.check("b")

    def test_whole_layers_can_come_in_separate_updates(self, subject, fleet):
        tensors = subject.tensors("b")
        experts = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
        with refusal("MISSING_TENSOR"):
            fleet.update_weights(dict(list(experts.items())[1:]), partial=True)
        fleet.update_weights(experts, partial=True)
        fleet.update_weights(tensors, partial=True)
        subject.check("b")

    def test_a_users_extension_with_ours_mixed_in_offers_its_methods(self, subject, fleet):
        assert [result.value for result in fleet.call("own_rank")] == [0]

    def test_any_path_names_an_adapter_and_never_reaches_the_disk_once_it_is_removed(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert subject.matches(subject.generate(subject.prompt, 4, "policy", path="/nowhere"), "a", "x")
        fleet.remove_lora("policy")
        with pytest.raises(Refused, match="policy"):
            subject.generate(subject.prompt, 4, "policy", path="/nowhere")
        subject.check("a")

    def test_all_samples_of_a_request_are_drained_or_aborted_together(self, subject, fleet):
        for mode, weights in [("drain", "b"), ("abort", "a")]:
            version = subject.status().header.version
            with fleet.prepare(subject.tensors(weights), in_flight=mode) as update:
                request = in_background(subject.process.run, Host.generate, [5, 6], 250, n=3, temperature=1)
                eventually(lambda: subject.status().running_requests, "the request to start")
                update.commit()
            samples = request.result(DEADLINE)
            assert len(samples) == 3
            assert {versions for _, _, versions in samples} <= {str(version), ""}
            assert mode == "abort" or all(len(tokens) == 250 for tokens, _, _ in samples)
            subject.check(weights)

    def test_a_caller_that_stops_reading_holds_up_no_update(self, subject, fleet):
        subject.process.run(read_one_output_and_stall)
        fleet.update_weights(subject.tensors("b"))
        subject.check("b")

    def test_a_request_that_waits_for_streamed_input_can_be_aborted(self, subject, fleet):
        request = in_background(subject.process.run, wait_for_input_that_never_comes)
        eventually(lambda: subject.status().running_requests, "the request to start")
        fleet.update_weights(subject.tensors("b"), in_flight="abort")
        assert request.result(DEADLINE) == []

    def test_vllms_own_pause_is_the_replicas_and_a_second_attach_is_refused(self, subject, fleet):
        subject.process.run(own_pause)
        assert subject.status().paused
        fleet.resume()
        with refusal("WRONG_STATE", subject.address):
            subject.process.run(Host.attach)
        subject.check("a")

    def test_a_client_that_blocks_the_engines_loop_is_told_the_way_out(self, subject, fleet):
        subject.process.run(block_the_loop)
        update = in_background(fleet.update_weights, subject.tensors("b"))
        eventually(lambda: "through asyncio.to_thread" in subject.process.tail(), "the warning")
        subject.process.run(go_on)
        update.result(DEADLINE)
        subject.check("b")

    @pytest.mark.ends_engine
    def test_closing_a_paused_replica_lets_its_kept_requests_end(self, subject):
        request = in_background(subject.generate, [5, 6], 250, None)
        eventually(lambda: subject.status().running_requests, "the request to start")
        with omnictl.connect(subject.address) as fleet:
            fleet.pause(in_flight="keep")
        subject.process.run(detach_on_the_loop)
        assert len(request.result(DEADLINE).tokens) == 250
        subject.check("a")
        with pytest.raises(Refused, match="omnictl was closed"):
            subject.answer("policy")

    @pytest.mark.ends_engine
    def test_a_release_whose_requests_would_miss_the_gate_is_refused(self, subject):
        subject.process.run(Host.detach)
        with refusal("UNIMPLEMENTED", "AsyncLLM.generate"):
            subject.process.run(attach_where_requests_go_another_way)

    @pytest.mark.ends_engine
    def test_a_request_right_after_attach_waits_for_the_workers(self, subject):
        subject.process.run(Host.detach)
        assert subject.matches(Completion(*subject.process.run(attach_and_ask)), "a")
