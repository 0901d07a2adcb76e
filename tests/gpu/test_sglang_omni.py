"""sglang-omni's `ModelWorker` and towers, in bf16, take Qwen3-Omni's thinker and an adapter by CUDA IPC and by NCCL."""

import importlib.util

import pytest
import torch

import omnictl
from tests.conformance.base import Fleet
from tests.conformance.families import assert_every_way_equals_a_cold_start
from tests.conformance.process import DEADLINE
from tests.engines.sglang.subject import NO_ADAPTERS, gpu_environment
from tests.engines.sglang_omni.subject import launched
from tests.gpu import families
from tests.system.network.hosts import nccl_host

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("sglang_omni")), reason="needs a GPU and sglang-omni"
)

ENGINE = {"dtype": "bfloat16", "attention_backend": "triton", "lora_backend": "triton", "sampling_backend": "pytorch"}
#: For bf16 against fp32.
TOLERANCE = 0.4


@pytest.mark.usefixtures("own_host")
@pytest.mark.parametrize("transport", ["cuda-ipc", "nccl"])
def test_the_thinker(tmp_path, transport):
    engine = {**ENGINE, "disable_radix_cache": True}
    with (
        launched(tmp_path, engine, {**gpu_environment(tmp_path), **nccl_host()}) as subject,
        omnictl.connect(subject.address, timeout=DEADLINE) as client,
    ):
        fleet, subject.tolerance = Fleet(client, "thinker", transport), TOLERANCE
        cold = {"a": subject.check("a")[:2]}
        assert fleet.update_weights(subject.module("b").cuda()).transport == transport
        cold["b"] = subject.check("b")[:2]
        assert_every_way_equals_a_cold_start(subject, fleet, lambda: subject.answer()[:2], cold, "cuda")
        assert fleet.add_lora("policy", subject.peft_model("a", "x").cuda()).transport == transport
        answer = subject.check("a", "x", "policy")
        assert subject.distance(answer, subject.expected("a")) > 2 * subject.distance(
            answer, subject.expected("a", "x")
        )


def test_the_thinker_in_fp8(tmp_path_factory):
    def start(weights):
        folder = tmp_path_factory.mktemp("omni")
        engine = {**ENGINE, **NO_ADAPTERS, "disable_radix_cache": True, "quantization": "fp8"}
        return launched(folder, engine, gpu_environment(folder), weights)

    families.assert_follows(start)
