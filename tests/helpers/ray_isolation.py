"""Runs a program that starts a Ray of its own, where only loopback exists."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.paths import ROOT
from tests.helpers.warm import WarmPython

#: Comes before the program's command line. Every process that Ray starts ends with the program.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"; echo "exit status $?"', "sh"),
]


@contextlib.contextmanager
def variables():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # Short, as Ray puts sockets in it.
        # Without this file, Ray's head asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Every node's address is then 127.0.0.1.
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "no_proxy": "*",
        }


def with_workers_from(python):
    """With these variables, a job's actors start from this `WarmPython`."""
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"py_executable": str(python.executable)}})}


def run(log, module, *args, preload, env=None, seconds):
    """Runs `python -m module`, which starts with `preload` imported, as do its actors. Returns all that it printed."""
    with variables() as ours, log.open("w") as output, contextlib.suppress(subprocess.TimeoutExpired):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = os.environ | ours | {"PYTHONPATH": path} | (env or {})
        command = [*ISOLATED, sys.executable, "-m", __name__, ",".join(preload), "-m", module, *args]
        subprocess.run(command, cwd=ours["HOME"], env=env, stdout=output, stderr=output, timeout=seconds)
    return log.read_text(errors="replace")


if __name__ == "__main__":
    warm = WarmPython(sys.argv[1].split(","))
    sys.exit(subprocess.run([warm.executable, *sys.argv[2:]], env=os.environ | with_workers_from(warm)).returncode)
