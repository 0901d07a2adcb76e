"""`omnictl.attach` on the synchronous `LLM`, with an unquantised MoE."""

import threading

import pytest
from safetensors.torch import save_file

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
from tests.conformance.adapters import adapter_tensors
from tests.conformance.base import assert_not_serving, in_background
from tests.conformance.experts import assert_pefts_numbers
from tests.conformance.process import DEADLINE, eventually
from tests.conformance.serving import wait_for_a_running_request
from tests.engines.vllm.host import Host, as_prompt, greedy, named, samples
from tests.engines.vllm.subject import ADAPTERS, Attached, attached


def generate_across_a_closed_gate(host, adapters):
    """Adds a batch's first request, waits until an update has closed the gate, and adds the others."""
    host.go_on = threading.Event()
    for adapter in adapters:
        host.llm.enqueue(as_prompt(models.PROMPT), greedy(4), lora_request=named(adapter), use_tqdm=False)
        assert host.go_on.wait(DEADLINE)
    return [samples(output)[0] for output in host.llm.wait_for_completion(use_tqdm=False)]


def generate_with_an_outputs_adapter(host):
    adapter = named("policy")
    for _ in range(2):
        [output] = host.llm.generate(as_prompt(models.PROMPT), greedy(1), lora_request=adapter, use_tqdm=False)
        adapter = output.lora_request


def beam_search(host, tokens):
    from vllm.sampling_params import BeamSearchParams

    [output] = host.llm.beam_search([as_prompt(models.PROMPT)], BeamSearchParams(2, tokens, ignore_eos=True))
    return [beam.tokens for beam in output.sequences]


def go_on(host):
    host.go_on.set()


def adapters_held(worker):
    return [len(worker.list_loras()), len(worker._omnictl_model._adapters._held)]


def save_parameters(worker, folder):
    """Saves the parameters as the kernels hold them: fused, and under the names that they have without LoRA layers."""
    held = worker.get_model().requires_grad_(False).named_parameters()  # vLLM copies into them with autograd on.
    save_file({name.replace(".base_layer", ""): tensor.data for name, tensor in held}, f"{folder}/model.safetensors")


def own_call(host, method, *args):
    return getattr(host.llm, method)(*args)


def reload_kernel_format(host, folder):
    host.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder, "is_checkpoint_format": False})


class TestLlm(ServingTests):
    test_streams = WeightTests.test_a_streamed_update_equals_a_cold_load
    test_replay = WeightTests.test_later_updates_are_replayed
    test_removed = AdapterTests.test_a_running_request_keeps_a_removed_adapter
    test_sleep = SleepTests.test_the_colocated_cycle

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        options = {**ADAPTERS, "enable_sleep_mode": True}
        options["methods"] = (
            *METHODS,
            "tests.engines.vllm.test_llm:adapters_held",
            "tests.engines.vllm.test_llm:save_parameters",
        )
        with attached(tmp_path_factory.mktemp("llm"), "LLM", "moe", **options) as subject:
            yield subject

    @pytest.mark.parametrize("targets", [models.ATTENTION + models.MLP, "all-linear"], ids=["usual", "all-linear"])
    def test_pefts_default_recipe_adapts_the_experts(self, subject, fleet, tmp_path, targets):
        fleet.update_weights(subject.tensors("a"))
        assert_pefts_numbers(subject, fleet, tmp_path, models.model("moe", "a"), target_modules=targets)

    def test_a_drain_that_begins_in_the_middle_of_a_batch_waits_for_all_of_it(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        batch = in_background(subject.process.run, generate_across_a_closed_gate, [None, "policy", None])
        eventually(lambda: subject.status().running_requests, "the batch to start")
        update = in_background(fleet.update_weights, subject.tensors("b"))
        updating = omnictl.v1.engine_service_pb2.REPLICA_STATE_UPDATING
        eventually(lambda: subject.status().state == updating, "the gate to close")
        subject.process.run(go_on)
        for answer, adapter in zip(batch.result(DEADLINE), [None, "x", None], strict=True):
            assert subject.matches(Completion(*answer), "a", adapter)
        update.result(DEADLINE)
        subject.check("b")

    def test_a_drain_waits_for_all_of_a_beam_search(self, subject, fleet):
        undisturbed, source = subject.process.run(beam_search, subject.slow_tokens), subject.tensors("b")
        disturbed = in_background(subject.process.run, beam_search, subject.slow_tokens)
        wait_for_a_running_request(subject)
        fleet.update_weights(source)
        assert disturbed.result(DEADLINE) == undisturbed
        subject.check("b")

    def test_two_hundred_swaps_leave_one_adapter_in_the_worker(self, subject, fleet):
        sources = [adapter_tensors(subject, adapter) for adapter in "xy"]
        for tensors, config in sources * 100:
            fleet.add_lora("policy", tensors, config=config)
        subject.check("a", "y", "policy")
        eventually(lambda: fleet.call("adapters_held")[0].value == [1, 1], "the old adapters to be freed")

    def test_an_adapter_for_a_layer_without_lora_is_refused(self, subject, fleet):
        from peft import LoraConfig

        adapted = models.with_adapter(subject.module("a"), LoraConfig(r=4, target_modules=["lm_head"]), seed=2)
        with refusal("BAD_ADAPTER", "lm_head"):
            fleet.add_lora("policy", adapted)

    def test_vllms_own_controls_pass_the_replica(self, subject, fleet):
        subject.process.run(own_call, "sleep", 2)
        assert subject.process.run(own_call, "wake_up")
        assert_not_serving(subject)
        path = {"weights_path": str(subject.checkpoint("b"))}
        subject.process.run(own_call, "collective_rpc", "reload_weights", None, (), path)
        assert subject.label(subject.check("b")) == fleet.history()[-1].version
        with refusal("USE_REPLICA", "call sleep on the engine"):
            subject.process.run(own_call, "collective_rpc", "sleep")

    def test_vllms_own_reload_of_kernel_format_weights_gets_a_version_and_clears_the_cache(
        self, subject, fleet, tmp_path
    ):
        fleet.update_weights(subject.tensors("b"))
        fleet.call("save_parameters", args=(str(tmp_path),))
        version = fleet.update_weights(subject.tensors("a")).version
        subject.check("a")
        subject.process.run(reload_kernel_format, str(tmp_path))
        assert subject.label(subject.check("b")) == version + 1

    def test_an_adapter_request_copied_from_an_output_is_refused_and_never_gets_the_base(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        with refusal("UNKNOWN_ADAPTER", "policy@", "it has policy"):
            subject.process.run(generate_with_an_outputs_adapter)

    @pytest.mark.ends_engine
    def test_a_detached_engine_serves_the_last_weights_and_can_be_attached_again(self, subject):
        subject.check("a")
        with omnictl.connect(subject.address) as fleet:
            fleet.add_lora("policy", subject.peft_model("a", "x"))
            fleet.update_weights(subject.tensors("b"))
            subject.check("b", "x", "policy")
            fleet.sleep()
        subject.process.run(Host.detach)
        subject.process.run(own_call, "wake_up")
        in_background(subject.check, "b").result(DEADLINE)
        with pytest.raises(Refused, match="omnictl was closed"):
            subject.answer("policy")

        again = Attached(subject.process.run(Host.attach), subject.process, subject.kind)
        with omnictl.connect(again.address) as fleet:
            fleet.update_weights(subject.tensors("a"))
            fleet.add_lora("policy", subject.peft_model("a", "y"))
        again.check("a", "y", "policy")

    @pytest.mark.ends_engine
    def test_a_new_replicas_adapter_never_meets_the_cache_of_an_earlier_ones(self, subject):
        for adapter in "xy":
            subject.process.run(Host.detach)
            again = Attached(subject.process.run(Host.attach), subject.process, subject.kind)
            with omnictl.connect(again.address) as fleet:
                fleet.add_lora("policy", subject.peft_model("a", adapter))
            again.check("a", adapter, "policy")

    @pytest.mark.ends_engine
    def test_a_replica_that_closes_without_its_weights_leaves_nothing_served_until_they_come(self, subject):
        subject.process.run(Host.detach)
        with omnictl.connect(subject.process.run(Host.attach)) as fleet:
            fleet.sleep(level=2)
            fleet.wake()
        subject.process.run(Host.detach)
        with pytest.raises(Refused, match="attach and send the weights"):
            subject.answer()
        again = Attached(subject.process.run(Host.attach), subject.process, subject.kind)
        assert_not_serving(again)
        with omnictl.connect(again.address) as fleet:
            fleet.update_weights(subject.tensors("b"))
        again.check("b")
        subject.process.run(Host.detach)
        subject.check("b")
