"""Three engines, started once for the files that ask for them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import models
from tests.engines.embedded import subject as embedded
from tests.engines.sglang import subject as sglang
from tests.engines.vllm import subject as vllm
from tests.helpers.paths import VENVS

KIND = "llama"


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    models.checkpoint(KIND, "a")
    starts = [
        vllm.start(folder, KIND, venv=VENVS / "vllm", env={"VLLM_SERVER_DEV_MODE": "1"}),
        sglang.start(folder, KIND, venv=VENVS / "sglang", cold=True, env=sglang.FORK),
        embedded.start(folder, KIND),
    ]
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(starts)) as pool:
            started = [pool.submit(stack.enter_context, start) for start in starts]
        yield [engine.result() for engine in started]
