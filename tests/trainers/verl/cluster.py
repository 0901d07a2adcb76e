"""Runs a verl job on a Ray of its own, where only loopback exists."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.paths import ROOT

# Every process that Ray starts ends with the first.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "tests.trainers.verl.cpu_platform",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # the key of verl's FSDP engine in its registry
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is then 127.0.0.1, and verl asks Ray for it
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "services")]),
}


def run(log, *args, module="tests.trainers.verl.job", seconds=1100, env=None):
    """Returns all that it printed."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, as Ray puts sockets in it
        # Without this file, Ray's head asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | ENVIRONMENT | (env or {}) | {"HOME": home, "RAY_TMPDIR": home}
        env["PATH"] += ":/usr/sbin:/sbin"
        command = [*ISOLATED, "sh", "-ec", 'ip link set lo up; "$@"', "sh", sys.executable, "-m", module]
        with log.open("w") as output, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([*command, *args], cwd=home, env=env, stdout=output, stderr=output, timeout=seconds)
    return log.read_text(errors="replace")
