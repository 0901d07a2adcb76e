"""vLLM-Omni's diffusion worker, with its own kernels and allocator, takes weights over CUDA IPC."""

import functools
import importlib.util

import pytest
import torch

from tests.conformance import SharedEngine
from tests.conformance.base import assert_not_serving, in_background
from tests.vllm_omni import checkpoints
from tests.vllm_omni.host import STEPS, Host
from tests.vllm_omni.processes import HostProcess
from tests.vllm_omni.subject import AttachedPainter, attached

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or importlib.util.find_spec("vllm_omni") is None, reason="needs a GPU and vLLM-Omni"
)

DEVICE, TRANSPORT = "cuda", "cuda-ipc"
ENV = {"DIFFUSION_ATTENTION_BACKEND": "TORCH_SDPA"}  # It takes fp32, and needs no further package.


class GpuPainter(AttachedPainter):
    def __init__(self, address, process, family, cold):
        super().__init__(address, process, family)
        self._cold = cold

    def expected(self, weights, adapter=None):
        return {STEPS: self._cold[weights, adapter].result(600)}


def cold_image(log, model):
    with HostProcess(log, ENV) as process:
        process.run(Host.build, model)
        return process.run(Host.paint)


class TestQwenImage(SharedEngine):
    family = "qwen"
    #: Between an adapter and the same one merged.
    rounding = 2

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("omni")
        models = {it: checkpoints.pipeline(self.family, *it) for it in [("a", None), ("b", None), ("b", "x")]}
        cold = {key: in_background(cold_image, folder / f"{it.name}.log", it) for key, it in models.items()}
        painter = functools.partial(GpuPainter, family=self.family, cold=cold)
        with attached(painter, folder, models["a", None], env=ENV, enable_sleep_mode=True) as subject:
            yield subject

    def test_each_update_equals_a_cold_start(self, subject, fleet):
        assert not subject.matches(subject.check("a"), "b")
        for weights in "bab":
            report = fleet.update_weights(subject.module(weights).to(DEVICE))
            assert report.transport == TRANSPORT
            subject.check(weights)
        assert report.replayed_bytes >= 0.95 * (report.replayed_bytes + report.reloaded_bytes)

    def assert_adapted(self, subject):
        answer = subject.answer("policy")
        gaps = [subject.distance(answer, subject.expected("b", adapter)) for adapter in ("x", None)]
        assert gaps[0] <= self.rounding < gaps[1]

    def test_an_adapter_and_then_a_new_base(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x").to(DEVICE))
        fleet.update_weights(subject.module("b").to(DEVICE))
        subject.check("b")
        self.assert_adapted(subject)

    def test_the_colocated_cycle(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x").to(DEVICE))
        fleet.sleep(level=1)
        fleet.wake()
        subject.check("a")
        fleet.sleep(level=2)
        fleet.wake(tags=["weights"])
        assert_not_serving(subject)
        subject.send_other_components(fleet.client)
        fleet.update_weights(subject.module("b").to(DEVICE))
        subject.check("b")
        self.assert_adapted(subject)


class TestStableDiffusion3(TestQwenImage):
    family = "sd3"
