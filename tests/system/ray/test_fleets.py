"""Replicas in Ray actors, found by name on a real cluster of two nodes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers.paths import ROOT

# Only loopback exists in here, and every process that Ray starts ends with the first.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


@pytest.fixture(scope="module")
def output():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, as Ray puts sockets in it
        # Without this file, Ray's head asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # every node's address is then 127.0.0.1
            "RAY_memory_monitor_refresh_ms": "0",
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "services")]),
        }
        command = [
            *ISOLATED,
            "sh",
            "-ec",
            'ip link set lo up; "$@"',
            "sh",
            sys.executable,
            "-m",
            "tests.system.ray.jobs",
        ]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=540)
    return done.stdout + done.stderr


def passed(step):
    return f'{{"passed": "{step}"}}'


def test_replicas_on_both_nodes_are_found_by_name(output):
    assert passed("found") in output, output


def test_two_jobs_with_one_fleet_name_each_get_their_own_weights(output):
    assert passed("apart") in output, output


def test_an_actor_that_ray_restarts_catches_up_from_the_other(output):
    assert passed("restarted") in output, output


def test_a_closed_replica_leaves_the_fleet(output):
    assert passed("left") in output, output
