"""SyncCallback in transformers' Trainer, against the embedded engine."""

import subprocess

import pytest

import omnictl
import omnictl_torch
from omnictl.shim import Settings
from omnictl.trainers.transformers import SyncCallback
from tests import models
from tests.conformance import refusal
from tests.trainers.callback import training
from tests.trainers.callback.training import KIND, STEPS, served, train
from tests.trainers.sharded.push import torchrun_command


def engine(**settings):
    return omnictl_torch.host(str(models.checkpoint(KIND, "a")), Settings(listen="127.0.0.1:0", **settings))


@pytest.fixture
def address():
    with engine() as server:
        yield server.address


def version(address):
    with omnictl.connect(address) as fleet:
        return fleet.status().replicas[0].version


def test_an_engine_that_waits_for_weights_gets_them_before_the_first_step_and_after_each(tmp_path):
    with engine(wait_for_weights=True) as server:
        answers = train(server.address, tmp_path, models.model(KIND, "b"), gradient_accumulation_steps=2)
        assert len(answers) == version(server.address) == STEPS + 1


@pytest.mark.parametrize(("weights", "base", "updates"), [("b", True, 1), ("a", False, 0)])
def test_only_the_adapter_goes_at_each_step(address, tmp_path, weights, base, updates):
    assert len(train(address, tmp_path, models.peft_model(KIND, weights, "y"), "policy", base)) == STEPS + 1
    assert version(address) == updates
    served(address, models.reference(KIND, weights))


def test_a_resumed_run_first_sends_its_checkpoint(address, tmp_path):
    first = train(address, tmp_path, models.model(KIND, "b"), save_strategy="steps", save_steps=1)
    second = train(address, tmp_path, models.model(KIND, "a"), resume=str(tmp_path / "checkpoint-1"))
    assert second[0] == pytest.approx(first[1], abs=1e-4)


def test_the_engine_ends_on_the_best_model_if_the_trainer_does(address, tmp_path):
    every_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    earliest = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    answers = train(address, tmp_path, model := models.model(KIND, "b"), **every_step, **earliest)
    assert served(address, model) == pytest.approx(answers[1], abs=1e-4)


def test_a_mistake_stops_the_run_before_anything_is_sent(address, tmp_path):
    with refusal("INVALID_ARGUMENT", "needs a PEFT model"):
        train(address, tmp_path, models.model(KIND, "b"), "policy")
    with refusal("INVALID_ARGUMENT", "lora"):
        SyncCallback(address, base=False)
    assert version(address) == 0


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    models.checkpoint(KIND, "b")
    with engine() as server, subprocess.Popen(torchrun_command(2, training.__name__, server.address, folder)) as job:
        try:
            job.wait(500)
        finally:
            job.terminate()
    return folder


@pytest.mark.parametrize(("parallel", "sent"), training.PARALLEL)
def test_the_engine_follows_a_trainer_of_two_ranks(two_ranks, parallel, sent):
    assert [(two_ranks / f"{parallel}-{sent}.{rank}").read_text() for rank in range(2)] == [str(STEPS + 1)] * 2
