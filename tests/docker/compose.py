"""Reads docker/compose.yaml as Docker Compose does."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

DOCKER = Path(__file__).parents[2] / "docker"


def services(**variables):
    if not (shutil.which("docker-compose") or shutil.which("docker")):
        pytest.skip("needs Docker Compose, such as conda-forge's docker-compose")
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    command = [*compose, "--file", DOCKER / "compose.yaml", "config", "--format", "json"]
    env = os.environ | {"OMNICTL_TOKEN": "s3cret"} | variables
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=120).stdout)[
        "services"
    ]
