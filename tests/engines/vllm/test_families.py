"""Each model family, judged by every tensor that the engine holds, and by its outputs where a CPU can compute them."""

import pytest

from tests.conformance.families import HELD, FamilySubject
from tests.engines.vllm.subject import ADAPTERS, IN_PROCESS, Attached, attached
from tests.helpers import families

#: The test platform has no kernels for linear attention, Mamba, latent attention or attention sinks.
NO_OUTPUTS = {"qwen3_5", "qwen3_5_moe", "nemotron_h", "deepseek_v3", "gpt_oss"}


class Family(FamilySubject, Attached):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family(tmp_path, family):
    options = {**ADAPTERS, "enable_sleep_mode": True, "skip_mm_profiling": True, "enable_prefix_caching": False}
    with attached(tmp_path, "LLM", family, families.checkpoint(family, "a"), IN_PROCESS, [HELD], **options) as engine:
        subject = Family(engine.address, engine.process, family)
        subject.assert_follows_by_its_tensors()
        if family not in NO_OUTPUTS:
            subject.assert_takes_an_adapter(subject.tolerance)
