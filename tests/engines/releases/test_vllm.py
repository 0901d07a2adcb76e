"""What a release of vLLM breaks. CI runs this on the oldest, and `make try-vllm RELEASE=...` on any."""

import pytest

from omnictl.shim.releases import missing
from omnictl_vllm import compat
from tests.conformance import ShortConformance
from tests.engines.vllm.host import HostProcess
from tests.engines.vllm.subject import ADAPTERS, attached


def lacking(_host):
    return missing([*compat.FRONT_END, *compat.WORKER])


def test_it_has_every_name_that_the_shim_uses(tmp_path):
    with HostProcess(tmp_path / "vllm.log") as process:
        assert process.run(lacking) == []


class TestAsyncLlm(ShortConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        options = {**ADAPTERS, "enable_sleep_mode": True}
        options |= {"quantization": "repack_online", "hf_overrides": {"architectures": ["HookedMoe"]}}
        with attached(tmp_path_factory.mktemp("vllm"), "AsyncLLM", "moe", **options) as subject:
            yield subject
