"""Each model family, judged by every tensor that the engine holds, and by its outputs where a CPU can compute them."""

import pytest

from tests import families
from tests.conformance.families import HELD, FamilySubject
from tests.sglang.subject import FORK, Sglang, start

#: The test platform has no kernels for linear attention, Mamba, latent attention or attention sinks.
NO_OUTPUTS = {"qwen3_5", "qwen3_5_moe", "nemotron_h", "deepseek_v3", "gpt_oss"}


class Family(FamilySubject, Sglang):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family(tmp_path, family):
    options = {
        "model_path": families.checkpoint(family, "a"),
        "skip_server_warmup": True,
        "mm_attention_backend": "sdpa",
    }
    env = {**FORK, "TRITON_INTERPRET": "1"}
    with start(tmp_path, family, env=env, ours=[f"--method={HELD}"], **options) as engine:
        subject = Family(engine.address, engine.process, family, engine.url)
        subject.assert_follows_by_its_tensors()
        if family not in NO_OUTPUTS:
            subject.assert_takes_an_adapter(subject.tolerance)
