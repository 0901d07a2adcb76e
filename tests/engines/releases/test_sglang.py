"""What a release of SGLang breaks. CI runs this on the oldest, and `make try-sglang RELEASE=...` on any."""

import pytest

from tests import models
from tests.conformance import ShortConformance
from tests.engines.sglang.subject import FORK, start


class TestServer(ShortConformance):
    """If a name is missing, the server ends with a list of them, which the failure shows."""

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, tmp_path_factory):
        options = {"quantization": "repack", "lora_target_modules": models.ATTENTION}
        with start(tmp_path_factory.mktemp("sglang"), "moe", cold=True, env=FORK, **options) as subject:
            yield subject
