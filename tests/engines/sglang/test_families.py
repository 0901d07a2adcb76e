"""Each model family, judged by every tensor that the engine holds, and by its outputs where a CPU can compute them."""

import pytest

from tests import models
from tests.engines.sglang.families import attached
from tests.engines.sglang.subject import CPU, FORK, NO_ADAPTERS, environment
from tests.helpers import families

#: The test platform has no kernels for linear attention, Mamba, latent attention or attention sinks.
NO_OUTPUTS = {"qwen3_5", "qwen3_5_moe", "nemotron_h", "deepseek_v3", "gpt_oss"}
#: With LoRA layers on its experts, a MoE runs in Triton's slow interpreter. Qwen3's MoE stands for these there.
ATTENTION_ONLY = {"qwen3_vl_moe", "glm4_moe", "mixtral"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family(tmp_path, family):
    env = {**environment(tmp_path), **FORK, "TRITON_INTERPRET": "1"}
    options = {**CPU, "mm_attention_backend": "sdpa", "disable_radix_cache": family in NO_OUTPUTS}
    if family in ATTENTION_ONLY:
        options["lora_target_modules"] = models.ATTENTION
    if family == "gpt_oss":  # It insists on a backend with sinks, which is never run here.
        options["attention_backend"] = "triton"
    with attached(tmp_path / "sglang.log", family, env, options) as subject:
        subject.assert_follows_by_its_tensors()
        if family in NO_OUTPUTS:
            subject.assert_holds_an_adapter()
        else:
            subject.assert_takes_an_adapter(subject.tolerance)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_latent_attention_that_is_quantised_after_loading(tmp_path):
    env = {**environment(tmp_path), **FORK, "TRITON_INTERPRET": "1"}
    options = {**CPU, **NO_ADAPTERS, "disable_radix_cache": True, "quantization": "repack"}
    with attached(tmp_path / "sglang.log", "deepseek_v3", env, options) as subject:
        subject.assert_follows_by_its_tensors()
