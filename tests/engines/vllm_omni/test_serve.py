"""`omnictl launch -- vllm serve --omni` with an autoregressive stage, asked over HTTP."""

import json

import pytest

from omnictl_vllm import launch
from tests import models
from tests.conformance import AdapterTests, ServingTests, ShutdownTests, eventually, refusal
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.engines.vllm_omni.subject import AUTOREGRESSIVE, ServedWriter, served

SERVE = ["vllm", "serve", "model", "--omni"]


class TestAutoregressiveServer(ShutdownTests):
    """What HTTP adds. test_stages.py has more for such a stage."""

    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them
    test_removed = AdapterTests.test_a_removed_or_unknown_name_is_refused
    test_removed_in_a_pause = AdapterTests.test_a_waiting_request_whose_adapter_is_removed_is_refused
    test_not_ready = ServingTests.test_a_half_written_model_never_serves

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        options = {**AUTOREGRESSIVE, "enable_lora": True, "max_lora_rank": models.MAX_RANK, "max_loras": 2}
        options["kv_cache_memory_bytes"] = 320 << 10  # A token takes 1 KiB.
        flags = [
            f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items()
        ]
        with served(ServedWriter, tmp_path_factory.mktemp("omni"), models.checkpoint("llama", "a"), *flags) as subject:
            yield subject

    def test_a_drain_waits_for_preempted_requests(self, subject, fleet):
        """All three start, and the KV cache cannot hold them to their end. vLLM's own "wait" would leave one behind."""
        prompts = [models.PROMPT[start : start + 24] for start in range(3)]
        fleet.pause()
        requests = [in_background(subject.generate, prompt, 100, None) for prompt in prompts]
        eventually(lambda: subject.status().waiting_requests == len(prompts), "the requests to reach the gate")
        fleet.resume()
        fleet.update_weights(subject.tensors("b"))
        for prompt, request in zip(prompts, requests, strict=True):
            tokens, logprobs, _ = request.result(DEADLINE)
            assert len(tokens) == 100
            assert models.logprob_error(subject.expected("a"), prompt, tokens, logprobs) <= subject.tolerance
        subject.check("b")


def test_lora_flags_join_the_users_own_additional_config():
    argv, _ = launch([*SERVE, "--enable-lora", "--max_lora_rank=16", "--additional-config", '{"theirs": 1}'], {})
    assert "--enable-lora" not in argv
    moved = json.loads(argv[argv.index("--additional-config") + 1])
    assert moved == {"theirs": 1, "omnictl": {"enable_lora": True, "max_lora_rank": 16}}
    with refusal("INVALID_ARGUMENT", "--max-loras"):
        launch([*SERVE, "--max-loras", "many"], {})


def test_a_users_list_of_plugins_gains_ours_and_none_is_made():
    assert launch(SERVE, {"VLLM_PLUGINS": "theirs"})[1] == {"VLLM_PLUGINS": "theirs,omnictl"}
    assert launch(SERVE, {})[1] == {}
