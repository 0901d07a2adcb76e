"""Megatron-Core and DeepSpeed on four ranks. The job is started once, and goes through all the scenarios."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

import omnictl_torch
from omnictl.shim import Settings
from tests import models
from tests.trainers.parallel.checkpoints import checkpoint

SCENARIOS = [
    "megatron_sends_a_moe_with_no_gather",
    "megatron_packs_experts_where_the_bridge_does",
    "megatron_sends_biases_and_a_tied_and_padded_vocabulary",
    "megatron_gathers_what_has_no_local_view",
    "zero_3_sends_a_model_and_its_adapter_with_no_gather",
    "the_callback_follows_a_trainer_with_zero_3",
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, addresses = tmp_path_factory.mktemp("outcomes"), {}
    with contextlib.ExitStack() as stack:
        for kind, saved in (("moe", checkpoint), ("biased", checkpoint), ("tied", models.checkpoint)):
            saved(kind, "b")
            server = omnictl_torch.host(str(saved(kind, "a")), Settings(listen="127.0.0.1:0"))
            addresses[kind] = stack.enter_context(server).address
        command = [sys.executable, "-m", "tests.trainers.parallel.scenarios", json.dumps(addresses), folder, *SCENARIOS]
        with subprocess.Popen(command, start_new_session=True) as job:
            try:
                job.wait(500)
            except subprocess.TimeoutExpired:
                os.killpg(job.pid, signal.SIGKILL)
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_rank_sees_that(outcomes, name):
    results = [outcomes.get(f"{name}.{rank}", "not reached") for rank in range(4)]
    assert set(results) == {"passed"}, "\n".join(results)
