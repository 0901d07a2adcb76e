"""Builds clients from the protos alone: client.py with fresh stubs, and examples/go."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conformance.process import DEADLINE
from tests.helpers.paths import ROOT, VENVS

#: It has gRPC and protoc, and neither omnictl nor torch.
BARE_PYTHON = VENVS / "protoc/bin/python"
GO_LIBRARIES = Path("/usr/share/gocode")


def python_client(folder):
    """Returns a function that takes client.py's arguments, and gives the version that each replica made."""
    if not BARE_PYTHON.exists():
        pytest.skip("needs the environment that `make protos` builds")
    protos = [path.relative_to(ROOT) for path in ROOT.glob("protos/omnictl/v1/*.proto")]
    outputs = f"--python_out={folder}", f"--grpc_python_out={folder}"
    command = [BARE_PYTHON, "-m", "grpc_tools.protoc", "-I", "protos", *outputs, *protos]
    subprocess.run(command, cwd=ROOT, check=True, timeout=DEADLINE)
    return functools.partial(run_client, BARE_PYTHON, folder)


def python_client_without_protoc(folder):
    """The same with copies of the checked-in stubs, which hide the rest of omnictl."""
    shutil.copytree(ROOT / "omnictl/v1", folder / "omnictl/v1")
    (folder / "omnictl/__init__.py").touch()
    return functools.partial(run_client, sys.executable, folder)


def run_client(python, stubs, *words):
    command = [python, Path(__file__).with_name("client.py"), *words]
    env = {**os.environ, "PYTHONPATH": str(stubs)}
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, timeout=DEADLINE).stdout)


def go_client(workspace):
    """The program's path. It is built with Debian's Go packages, which .ci/run lists."""
    tools = ("go", "protoc-gen-go", "protoc-gen-go-grpc")
    if not all(map(shutil.which, tools)) or not (GO_LIBRARIES / "src/google.golang.org/grpc").is_dir():
        pytest.skip("needs the Debian packages for Go that .ci/run installs")
    package, example = workspace / "src/example.com/client", ROOT / "examples/go"
    subprocess.run(
        [Path(sys.prefix, "bin", "buf"), "generate", "-o", package], cwd=example, check=True, timeout=DEADLINE
    )
    for source in example.glob("*.go"):
        shutil.copy(source, package)
    settings = {"GOPATH": f"{workspace}:{GO_LIBRARIES}", "GO111MODULE": "off", "GOFLAGS": "", "CGO_ENABLED": "0"}
    subprocess.run(["go", "build", "-trimpath"], cwd=package, env=os.environ | settings, check=True, timeout=480)
    return package / "client"
