"""What a new user gets wrong first. Each gets a message that says what to do, and the engine goes on serving."""

import socket
import sys
from pathlib import Path

import pytest
import torch

import omnictl
from tests import models
from tests.conformance import EngineProcess, SharedEngine, eventually, free_port, refusal
from tests.engines.vllm.host import Host, HostProcess, warm
from tests.engines.vllm.subject import IN_PROCESS, Attached, attached, launch


def other_model(**sizes):
    from transformers import AutoModelForCausalLM

    config = models.config("llama")
    config.update(sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def attach_to_a_newer_vllm(host):
    import vllm

    vllm.__version__ = "99.1.0"
    return Host.attach(host)


class TestEngineWithoutFlags(SharedEngine):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        with attached(tmp_path_factory.mktemp("plain"), "LLM", env=IN_PROCESS) as subject:
            yield subject

    def test_adapters_and_sleep_name_the_flag_that_they_need(self, subject, fleet):
        with refusal("UNIMPLEMENTED", "--enable-lora"):
            fleet.add_lora("policy", subject.peft_model("a", "x"))
        with refusal("UNKNOWN_ADAPTER", "policy", "it has none"):
            subject.process.run(Host.generate, models.PROMPT, 4, "policy")
        with refusal("UNIMPLEMENTED", "--enable-sleep-mode"):
            fleet.sleep()
        subject.check("a")

    @pytest.mark.parametrize(
        ("source", "reason", "word"),
        [
            (lambda: other_model(intermediate_size=128), "SHAPE_MISMATCH", "mlp."),
            (lambda: other_model(vocab_size=300), "SHAPE_MISMATCH", "embed_tokens"),
            (lambda: other_model(num_hidden_layers=3), "UNKNOWN_TENSOR", "layers.2"),
            (lambda: other_model(num_hidden_layers=1), "MISSING_TENSOR", "layers.1"),
            (lambda: str(models.checkpoint("moe", "b")), "UNKNOWN_TENSOR", "experts"),
            (lambda: omnictl.OnEngine(str(models.checkpoint("moe", "b"))), "UNKNOWN_TENSOR", "experts"),
        ],
        ids=["narrower", "more-tokens", "deeper", "shallower", "folder", "on-engine"],
    )
    def test_another_model_is_refused_by_tensor(self, subject, fleet, source, reason, word):
        with refusal(reason, word):
            fleet.update_weights(source())
        subject.check("a")

    @pytest.mark.ends_engine
    def test_a_release_newer_than_the_tested_ones_runs_with_one_warning(self, subject):
        subject.process.run(Host.detach)
        with omnictl.connect(subject.process.run(attach_to_a_newer_vllm)) as fleet:
            fleet.update_weights(subject.tensors("a"))
        assert subject.process.tail(100_000).count("99.1.0 has all that omnictl looks for") == 1

    @pytest.mark.ends_engine
    def test_an_attach_that_fails_can_be_repeated(self, subject):
        subject.process.run(Host.detach)
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            with pytest.raises(omnictl.Error, match=address):
                subject.process.run(Host.attach, listen=address)
        with refusal("INVALID_ARGUMENT", "nowhere:method"):
            subject.process.run(Host.attach, methods=["nowhere:method"])
        subject.check("a")
        with omnictl.connect(subject.process.run(Host.attach)) as fleet:
            fleet.update_weights(subject.tensors("b"))
        subject.check("b")


def attach_to_a_vllm_without_a_hook(host):
    from vllm.v1.engine.core import EngineCore

    del EngineCore.set_weight_version
    return Host.attach(host)


def test_an_engine_that_omnictl_cannot_control_is_refused_with_the_way_out(tmp_path):
    with HostProcess(tmp_path / "vllm.log", IN_PROCESS) as process:
        process.build("LLM", models.checkpoint("llama", "a"), worker_extension_cls="")
        with refusal("INVALID_ARGUMENT", 'worker_extension_cls="omnictl_vllm.WorkerExtension"'):
            process.run(Host.attach)
        with refusal("UNIMPLEMENTED", "0.32 to", "set_weight_version"):
            process.run(attach_to_a_vllm_without_a_hook)
        Attached("", process).check("a")


def copy_a_weight_as_a_first_pass_would(host):
    def copy(worker):
        attention = worker.get_model().model.layers[0].self_attn
        attention.transposed = attention.o_proj.weight.detach().t().contiguous()

    host.llm.collective_rpc(copy)


def test_a_model_that_has_copied_a_weight_since_it_was_loaded_is_refused_by_name(tmp_path):
    with HostProcess(tmp_path / "vllm.log", IN_PROCESS) as process:
        process.build("LLM", models.checkpoint("llama", "a")).run(copy_a_weight_as_a_first_pass_would)
        with refusal("UNIMPLEMENTED", "layers.0.self_attn.transposed", "first forward pass"):
            process.run(Host.attach)


def last_words(process):
    with process:
        eventually(lambda: not process.alive, "the command to fail", seconds=480, interval=0.1)
    assert process._process.returncode != 0
    return process.tail(100_000)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--listen 7700 -- vllm serve", "HOST:PORT"),
        ("--listen 0.0.0.0:{free} -- vllm serve", "OMNICTL_TOKEN"),
        ("--listen 127.0.0.1:{taken} -- vllm serve", "127.0.0.1:{taken}"),
        ("--listen 127.0.0.1:{free} -- vlm serve", "vllm serve MODEL"),
        ("--listen 127.0.0.1:{free} -- python -m vllm.entrypoints.openai.api_server --model", "vllm serve MODEL"),
    ],
)
def test_a_bad_launch_ends_before_vllm_has_started(tmp_path, words, advice):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = {"taken": taken.getsockname()[1], "free": free_port()}
        argv = [Path(sys.prefix, "bin", "omnictl"), "launch", *words.format(**ports).split(), tmp_path / "no-model"]
        [line] = last_words(EngineProcess([*argv, "--host", "127.0.0.1"], tmp_path / "log")).splitlines()
    assert line.startswith("omnictl: ") and advice.format(**ports) in line


def test_a_server_whose_workers_cannot_start_ends_and_says_why(tmp_path):
    process, _, _ = launch(
        tmp_path, models.checkpoint("llama", "a"), ours=["--method", "nowhere:method"], env=warm().env
    )
    assert "omnictl cannot start: stage 0 rank 0: method 'nowhere:method' cannot be imported" in last_words(process)
