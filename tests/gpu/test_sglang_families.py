"""SGLang with CUDA graphs. Each test has engines of its own, so `pytest -n 12` runs them side by side."""

import importlib.util

import pytest
import torch

from tests import models
from tests.engines.sglang.families import attached
from tests.engines.sglang.subject import GPU, NO_ADAPTERS, gpu_environment
from tests.gpu.families import adapter_tolerance, assert_follows
from tests.helpers import families

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("sglang")), reason="needs a GPU and SGLang"
)

OPTIONS = {
    **{**GPU, "enable_memory_saver": True, "disable_radix_cache": True, "mm_attention_backend": "sdpa"},
    **{"max_running_requests": 2, "cuda_graph_max_bs_decode": 1, "mem_fraction_static": 0.9},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", families.FAMILIES)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_family(tmp_path, family, precision):
    tolerance = adapter_tolerance(family, precision)
    options = OPTIONS | ({} if tolerance else NO_ADAPTERS) | ({"quantization": "fp8"} if precision == "fp8" else {})
    if (family, precision) == ("gpt_oss", "bf16"):  # Its default kernel for experts takes no adapters.
        options |= {"moe_runner_backend": "triton", "lora_target_modules": models.ATTENTION}

    def start(weights):
        (tmp_path / weights).mkdir()
        return attached(tmp_path / f"{weights}.log", family, gpu_environment(tmp_path / weights), options, weights)

    assert_follows(start, tolerance)
