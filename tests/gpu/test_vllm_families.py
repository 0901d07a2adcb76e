"""vLLM with CUDA graphs. Each test has engines of its own, so `pytest -n 12` runs them side by side."""

import contextlib
import importlib.util

import pytest
import torch

from tests.conformance import eventually
from tests.conformance.families import FamilySubject
from tests.engines.vllm.host import Host, HostProcess
from tests.engines.vllm.subject import ADAPTERS, IN_PROCESS, Attached
from tests.gpu.families import adapter_tolerance, assert_follows
from tests.helpers import families

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or importlib.util.find_spec("vllm") is None, reason="needs a GPU and vLLM"
)

OPTIONS = {
    **{"dtype": "bfloat16", "enforce_eager": False, "enable_sleep_mode": True, "skip_mm_profiling": True},
    **{"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.02, "max_num_seqs": 2, "block_size": 64},
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1]},
    "additional_config": {"gdn_prefill_backend": "triton"},
}


class Family(FamilySubject, Attached):
    dtype = torch.bfloat16


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", families.FAMILIES)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_family(tmp_path, family, precision):
    if (family, precision) == ("gpt_oss", "fp8"):
        pytest.skip("under online fp8, vLLM 0.32's cold start leaves GPT-OSS's experts unloaded, so it is no judge")
    tolerance = adapter_tolerance(family, precision)
    options = OPTIONS | (ADAPTERS if tolerance else {}) | ({"quantization": "fp8"} if precision == "fp8" else {})
    folders = {weights: families.checkpoint(family, weights, Family.dtype) for weights in "ab"}

    @contextlib.contextmanager
    def start(weights):
        with HostProcess(tmp_path / f"{weights}.log", IN_PROCESS, fork=False) as process:
            subject = Family(process.build("LLM", folders[weights], **options).run(Host.attach), process, family)
            eventually(subject.ready, "the replica to be ready")
            yield subject

    assert_follows(start, tolerance)
