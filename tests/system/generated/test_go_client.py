"""examples/go, generated from the protos."""

import subprocess

import pytest

import omnictl
from tests.conformance.process import DEADLINE
from tests.system.cli.policy import Policy, output, save_adapter, save_checkpoint
from tests.system.generated.clients import go_client


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return go_client(tmp_path_factory.mktemp("go"))


@pytest.fixture
def served():
    module = Policy(0)
    with omnictl.serve(module, listen="127.0.0.1:0", token="sesame") as server:
        yield server, module


@pytest.fixture
def client(program, served):
    def run(*words, token="sesame"):
        argv = [program, "-to", served[0].address, *words]
        return subprocess.run(argv, env={"OMNICTL_TOKEN": token}, capture_output=True, text=True, timeout=DEADLINE)

    return run


def test_it_reloads_a_checkpoint_adds_an_adapter_and_reads_the_status(client, served, tmp_path):
    server, module = served
    assert client("reload", save_checkpoint(tmp_path / "new", 1)).stdout == f"{server.address}: version 1, 2 tensors\n"
    added = client("add-lora", "policy", save_adapter(tmp_path / "adapter"))
    assert added.stdout == f"{server.address}: policy at version 1\n"
    assert client("status").stdout == f"{server.address}: embedded, ready true, version 1, adapters [policy]\n"
    with server.step():
        assert module.answer() == output(1)
    with server.step("policy"):
        assert module.answer() == output(1, adapted=True)


def test_it_decodes_the_reason_of_an_error(client, tmp_path):
    refused = client("reload", save_checkpoint(tmp_path / "wide", 1, width=5))
    assert refused.returncode == 1
    assert refused.stderr.startswith("SHAPE_MISMATCH: ")
    assert client("status", token="wrong").stderr.startswith("UNAUTHENTICATED: ")
