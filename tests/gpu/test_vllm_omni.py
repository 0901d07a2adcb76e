"""vLLM-Omni in bf16, with its own kernels and allocator, takes weights and an adapter by CUDA IPC and by NCCL."""

import importlib.util

import pytest
import torch

import omnictl
from tests.conformance.base import Fleet
from tests.engines.vllm_omni import checkpoints
from tests.engines.vllm_omni.families import Family
from tests.engines.vllm_omni.processes import HostProcess
from tests.engines.vllm_omni.thinker import attached_thinker
from tests.gpu import families
from tests.helpers import ray_isolation
from tests.system.network.hosts import nccl_host

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or importlib.util.find_spec("vllm_omni") is None, reason="needs a GPU and vLLM-Omni"
)

ENV = {"DIFFUSION_ATTENTION_BACKEND": "TORCH_SDPA"}  # It needs no further package.
#: Of 255, between an adapter and its merge in bf16.
ROUNDING = 32
THINKER = {"dtype": "bfloat16", "gpu_memory_utilization": 0.02}


def assert_follows(
    tmp_path, family, transport="cuda-ipc", env=None, rounding=ROUNDING, std=checkpoints.ADAPTER_STD, **options
):
    with HostProcess(tmp_path / "omni.log", {**ENV, **nccl_host(), **(env or {})}) as process:
        subject = Family(process, family, torch.bfloat16, "cuda", **options)
        assert subject.assert_follows(transport, rounding, std).transport == transport


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_family(tmp_path, family):
    assert_follows(tmp_path, family)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_family_in_fp8(tmp_path, family):
    # A merge is quantised anew. That moves Wan's pixels by up to 45, and on average half as far as the usual adapter.
    stronger = {"std": 0.3, "rounding": 48} if family == "wan" else {}
    assert_follows(tmp_path, family, quantization="fp8", **stronger)


def test_layerwise_offloading(tmp_path):
    with HostProcess(tmp_path / "omni.log", ENV) as process:
        Family(process, "qwen", torch.bfloat16, "cuda", enable_layerwise_offload=True).assert_follows("auto", ROUNDING)


@pytest.mark.usefixtures("own_host")
@pytest.mark.parametrize("transport", ["cuda-ipc", "nccl"])
def test_a_worker_in_a_ray_actor(tmp_path, transport):
    pytest.importorskip("ray")
    with ray_isolation.variables() as env:
        # One start, because the end of an engine also ends the Ray cluster that it has made.
        assert_follows(tmp_path, "qwen", transport, env, starts="a", distributed_executor_backend="ray")


def test_qwen3_omnis_thinker(tmp_path):
    with attached_thinker(tmp_path, **THINKER) as subject, omnictl.connect(subject.address) as client:
        subject.tolerance = 0.4  # For bf16 against fp32.
        subject.assert_follows(Fleet(client, "thinker"), "cuda")


def test_qwen3_omnis_thinker_in_fp8(tmp_path_factory):
    def start(weights):
        return attached_thinker(tmp_path_factory.mktemp("omni"), weights, **THINKER, quantization="fp8")

    families.assert_follows(start)


@pytest.mark.usefixtures("own_host")
def test_over_nccl(tmp_path):
    assert_follows(tmp_path, "sd3", "nccl")
