"""A trainer of four ranks under torchrun. It is started once, and goes through all the scenarios."""

import contextlib
import json
import subprocess
import time

import pytest

import omnictl_torch
from omnictl.shim import Settings
from tests import models
from tests.helpers import block_fp8
from tests.helpers.toy import Toy
from tests.trainers.sharded import scenarios
from tests.trainers.sharded.push import torchrun_command


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, addresses = tmp_path_factory.mktemp("outcomes"), {}
    with contextlib.ExitStack() as stack:
        for kind in ("tied", "moe"):
            models.checkpoint(kind, "b")
            server = omnictl_torch.host(str(models.checkpoint(kind, "a")), Settings(listen="127.0.0.1:0"))
            addresses[kind] = stack.enter_context(server).address
        addresses["fp8"] = stack.enter_context(Toy(block_fp8.SPECS, 2)).address
        toy = stack.enter_context(Toy(scenarios.SPECS, 2))
        toy.models[1].before = lambda: time.sleep(0.05)
        command = torchrun_command(4, scenarios.__name__, json.dumps(addresses | {"toy": toy.address}), folder)
        trainer = stack.enter_context(subprocess.Popen(command))
        stack.callback(trainer.terminate)
        trainer.wait(500)
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_every_rank_sees_that(outcomes, name):
    results = [outcomes.get(f"{name}.{rank}", "not reached") for rank in range(4)]
    assert set(results) == {"passed"}, "\n".join(results)
