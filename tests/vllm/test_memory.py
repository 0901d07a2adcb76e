"""What an update costs a worker, where that is hardest: at two ranks, in a MoE whose every layer is repacked, that has
a post-load hook of its own, and whose checkpoint packs the experts that the trainer sends one by one.
"""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import omnictl
from tests import models
from tests.conformance import refusal
from tests.conformance.base import assert_not_serving
from tests.conformance.process import DEADLINE
from tests.sharded.push import torchrun_command
from tests.vllm import architectures
from tests.vllm.host import Host
from tests.vllm.subject import attached

BUDGET = 8 << 20
METHODS = ["tests.vllm.extension:run_out_of_memory"]


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    options = {"quantization": "repack", "hf_overrides": {"architectures": ["HookedMoe"]}, "tensor_parallel_size": 2}
    # malloc then hands freed memory back at once, so that a process's peak is what it held at one time.
    env = {"MALLOC_MMAP_THRESHOLD_": str(1 << 16)}
    model = architectures.wide_moe("a", packed=True)
    with attached(tmp_path_factory.mktemp("vllm"), "LLM", model=model, env=env, methods=METHODS, **options) as subject:
        yield subject


@pytest.fixture
def fleet(subject):
    """Of a new replica, to which the next update is the first."""
    subject.process.run(Host.detach)
    subject.address = subject.process.run(Host.attach, methods=METHODS)
    with omnictl.connect(subject.address, timeout=DEADLINE) as fleet:
        yield fleet


def assert_serves(subject, weights):
    reference = AutoModelForCausalLM.from_pretrained(architectures.wide_moe(weights))
    prompt = models.PROMPT[:8]
    tokens, logprobs, _ = subject.generate(prompt, 2, None)
    assert models.logprob_error(reference, prompt, tokens, logprobs) <= subject.tolerance


def peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) << 10


@contextlib.contextmanager
def within_the_budget_and_a_layer(subject):
    workers = [Path(f"/proc/{worker.pid}") for worker in subject.status().workers]
    for worker in workers:
        (worker / "clear_refs").write_text("5")  # resets the peak
    before = list(map(peak, workers))
    yield
    # A layer is held as it was sent and as the engine has processed it, and a rank has half of it.
    limit = BUDGET + architectures.WIDE_LAYER_BYTES + (12 << 20)
    assert limit < architectures.WIDE_LAYERS * architectures.WIDE_LAYER_BYTES / 4
    growth = [peak(worker) - start for worker, start in zip(workers, before, strict=True)]
    print(growth, limit)
    assert max(growth) <= limit


def test_a_stream_never_piles_up(subject, fleet):
    for weights in "ba":
        tensors = architectures.tensors(architectures.wide_moe(weights))
        in_order = sorted(tensors.items(), key=lambda item: item[0])
        with within_the_budget_and_a_layer(subject):
            fleet.update_weights(iter(in_order), max_staging_bytes=BUDGET)
        assert_serves(subject, weights)


def test_a_sharded_trainers_first_update_is_never_put_together(subject, fleet):
    file = architectures.wide_moe("b") / "model.safetensors"
    with within_the_budget_and_a_layer(subject):
        command = torchrun_command(2, "tests.vllm.sharded_trainer", subject.address, file, str(BUDGET))
        subprocess.run(command, check=True, timeout=4 * DEADLINE)
    assert_serves(subject, "b")


def test_a_rank_that_runs_out_of_memory_leaves_no_other_waiting_in_a_collective(subject, fleet):
    tensors = architectures.tensors(architectures.wide_moe("a"))
    fleet.call("run_out_of_memory", ranks=[1])
    with refusal("OUT_OF_MEMORY", "rank 1"):
        fleet.update_weights(tensors)
    assert_not_serving(subject)
    fleet.update_weights(tensors)
    assert_serves(subject, "a")
