"""verl's own classes, switched to omnictl, on Ray and against a real SGLang. ../verl/job.py has the checks."""

import pytest

from tests import models
from tests.engines.sglang.subject import FORK, environment
from tests.trainers.verl import cluster

pytestmark = pytest.mark.timeout(1200)
ADAPTER, MERGED, STANDALONE = "adapter:1:1", "merged:1:1", "standalone:1:1"


def variables(folder):
    # The engines share these, so they cannot share a rendezvous file. Only loopback exists there anyway.
    return {name: value for name, value in environment(folder).items() if "INIT_METHOD" not in name} | FORK


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    for weights in "ab":
        models.checkpoint("tied", weights)
    folder = tmp_path_factory.mktemp("verl")
    return cluster.run(folder / "job.log", ADAPTER, MERGED, STANDALONE, env=variables(folder))


def test_a_colocated_rollout_gets_the_base_once_and_then_each_adapter(output):
    assert f"passed {ADAPTER}" in output, output


def test_a_colocated_rollout_gets_full_weights_with_lora_merged_in_after_each_sleep(output):
    assert f"passed {MERGED}" in output, output


def test_a_standalone_rollout_gets_full_weights_straight_from_the_trainer(output):
    assert f"passed {STANDALONE}" in output, output


def test_settings_that_cannot_work_are_refused_before_an_engine_starts(output):
    assert "passed refusals" in output, output
