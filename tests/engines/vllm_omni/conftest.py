"""The tests on Ray run in a process of their own, beside the others, so that both cores start engines."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conformance import EngineProcess
from tests.helpers.paths import ROOT

os.environ.setdefault("HF_HUB_OFFLINE", "1")

# Only loopback exists in here, and every process that Ray starts ends with the first.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


@pytest.fixture(scope="session", autouse=True)
def _ray_run(request, tmp_path_factory):
    if not any("ray_run" in item.fixturenames for item in request.session.items):
        yield None
        return
    from tests.engines.vllm_omni import cold

    cold.folder()  # Or both processes would paint it.
    folder = tmp_path_factory.mktemp("ray")
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # Short, as Ray puts sockets in it.
        # Without this file, Ray's head asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Every node's address is then 127.0.0.1.
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "no_proxy": "*",
        }
        tests = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "tests.helpers.no_skips",
            ROOT / "tests/engines/vllm_omni/on_ray.py",
        ]
        shell = ["sh", "-c", 'ip link set lo up && "$@"; echo "exit status $?"', "sh"]
        options = ["-v", "-p", "no:cacheprovider", "--basetemp", folder / "tests"]
        with EngineProcess([*ISOLATED, *shell, *tests, *options], folder / "pytest.log", env) as process:
            yield process


@pytest.fixture
def ray_run(_ray_run):
    return _ray_run
