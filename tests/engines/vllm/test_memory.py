"""What an update costs a worker, where that is hardest: at two ranks, in a MoE whose every layer is repacked, that has
a post-load hook of its own, and whose checkpoint packs the experts that the trainer sends one by one.
"""

import functools
import re
import subprocess
from concurrent.futures import wait
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import omnictl
from tests import models
from tests.conformance import refusal
from tests.conformance.base import assert_not_serving, in_background
from tests.conformance.process import DEADLINE
from tests.engines.vllm import architectures
from tests.engines.vllm.host import Host, warm
from tests.engines.vllm.subject import attached
from tests.trainers.sharded.push import torchrun_command

BUDGET = 8 << 20
METHODS = ["tests.engines.vllm.extension:run_out_of_memory", "tests.engines.vllm.extension:return_freed_memory"]


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    options = {"quantization": "repack", "hf_overrides": {"architectures": ["HookedMoe"]}, "tensor_parallel_size": 2}
    model = architectures.wide_moe("a", packed=True)
    with attached(tmp_path_factory.mktemp("vllm"), "LLM", model=model, methods=METHODS, **options) as subject:
        yield subject


@pytest.fixture
def fleet(subject):
    """Of a new replica, to which the next update is the first."""
    subject.process.run(Host.detach)
    subject.address = subject.process.run(Host.attach, methods=METHODS)
    with omnictl.connect(subject.address, timeout=DEADLINE) as fleet:
        fleet.call("return_freed_memory")
        yield fleet


def assert_serves(subject, weights):
    reference = AutoModelForCausalLM.from_pretrained(architectures.wide_moe(weights))
    prompt = models.PROMPT[:8]
    tokens, logprobs, _ = subject.generate(prompt, 2, None)
    assert models.logprob_error(reference, prompt, tokens, logprobs) <= subject.tolerance


def private_bytes(pid):
    """Without mapped files, such as code that runs for the first time and the sender's staging memory."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def within_a_layer(subject, update):
    """Calls `update`, and watches how much each worker's memory grows meanwhile."""
    before = {worker.pid: private_bytes(worker.pid) for worker in subject.status().workers}
    running, growth = in_background(update), 0
    while not wait([running], timeout=0.002).done:
        growth = max(growth, *(private_bytes(pid) - start for pid, start in before.items()))
    running.result()
    # The engine's processing copies a rank's half of a layer a few times. Its half of the model is twice this limit.
    assert growth <= 3 * architectures.WIDE_LAYER_BYTES


def test_a_stream_never_piles_up(subject, fleet):
    for weights in "ba":
        tensors = architectures.tensors(architectures.wide_moe(weights))
        in_order = sorted(tensors.items(), key=lambda item: item[0])
        within_a_layer(subject, functools.partial(fleet.update_weights, iter(in_order), max_staging_bytes=BUDGET))
        assert_serves(subject, weights)


def test_a_sharded_trainers_first_update_is_never_put_together(subject, fleet):
    file = architectures.wide_moe("b") / "model.safetensors"
    command = torchrun_command(
        2, "tests.engines.vllm.sharded_trainer", subject.address, file, str(BUDGET), python=warm()
    )
    within_a_layer(subject, functools.partial(subprocess.run, command, check=True, timeout=4 * DEADLINE))
    assert_serves(subject, "b")


def test_a_rank_that_runs_out_of_memory_leaves_no_other_waiting_in_a_collective(subject, fleet):
    tensors = architectures.tensors(architectures.wide_moe("a"))
    fleet.call("run_out_of_memory", ranks=[1])
    with refusal("WRITE_FAILED", "rank 0: another rank has failed", "rank 1: MemoryError"):
        fleet.update_weights(tensors)
    assert_not_serving(subject)
    fleet.update_weights(tensors)
    assert_serves(subject, "a")
