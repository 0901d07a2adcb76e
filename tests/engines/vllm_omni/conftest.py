"""The tests on Ray run in a process of their own, beside the others, so that both cores start engines."""

import os
import sys

import pytest

from tests.conformance import EngineProcess
from tests.helpers import ray_isolation
from tests.helpers.paths import ROOT

os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session", autouse=True)
def _ray_run(request, tmp_path_factory):
    if not any("ray_run" in item.fixturenames for item in request.session.items):
        yield None
        return
    from tests.engines.vllm_omni import cold

    cold.folder()  # Or both processes would paint it.
    folder = tmp_path_factory.mktemp("ray")
    tests = [sys.executable, "-m", "pytest", "-p", "tests.helpers.no_skips", ROOT / "tests/engines/vllm_omni/on_ray.py"]
    argv = [*ray_isolation.ISOLATED, *tests, "-v", "-p", "no:cacheprovider", "--basetemp", folder / "tests"]
    with ray_isolation.variables() as env, EngineProcess(argv, folder / "pytest.log", env) as process:
        yield process


@pytest.fixture
def ray_run(_ray_run):
    return _ray_run
