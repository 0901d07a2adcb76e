"""The files in docker/ pass their tools' checks. No image is built."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from omnictl.cli import _parser
from tests.system.docker.compose import DOCKER, services

TOOLS = Path(sys.executable).parent


@pytest.mark.parametrize(
    "command",
    [["hadolint", "Dockerfile"], ["kubernetes-validate", "--strict", "kubernetes.yaml"]],
    ids=lambda case: case[0],
)
def test_linter_finds_nothing(command):
    done = subprocess.run([TOOLS / command[0], *command[1:]], cwd=DOCKER, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_compose_builds_a_stage_whose_files_exist():
    lines = [line.split() for line in (DOCKER / "Dockerfile").read_text().splitlines()]
    stages = {words[-1] for words in lines if words[:1] == ["FROM"]}
    assert {service["build"]["target"] for service in services().values() if "build" in service} <= stages
    copied = {source for words in lines if words[:1] == ["COPY"] for source in words[1:-1]}
    let_in = {line[1:] for line in (DOCKER / "Dockerfile.dockerignore").read_text().split() if line.startswith("!")}
    assert copied == let_in and all((DOCKER.parent / path).exists() for path in copied)


def test_kubernetes_commands_parse_and_agree_with_probes_and_services():
    objects = list(yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()))
    pods = [resource["spec"]["template"]["spec"] for resource in objects if resource["kind"] == "Deployment"]
    parsed = []
    for container in (pod["containers"][0] for pod in pods):
        parsed.append(_parser().parse_args([*container["command"][1:], *container.get("args", [])]))
        probes = {name: probe["grpc"] for name, probe in container.items() if name.endswith("Probe")}
        assert {f"0.0.0.0:{probe['port']}" for probe in probes.values()} == {parsed[-1].listen}
        assert probes["livenessProbe"]["service"] == "liveness" and "service" not in probes["readinessProbe"]
    replica, gateway = parsed
    [headless] = [resource for resource in objects if resource["spec"].get("clusterIP") == "None"]
    assert replica.wait_for_gateway and headless["spec"]["publishNotReadyAddresses"]
    assert gateway.to == [f"dns://{headless['metadata']['name']}:{replica.listen.rpartition(':')[2]}"]
