"""verl's own classes, switched to omnictl by configuration, on Ray and against a real vLLM. job.py has the checks."""

import pytest

from tests import models
from tests.trainers.verl import cluster

pytestmark = pytest.mark.timeout(1200)
#: "adapter:2:2" and "full:2:1" cover more ranks and replicas, and each takes longer than these two together.
COLOCATED, STANDALONE = "adapter:1:1", "standalone_fp8:2:1"


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    for weights in "ab":
        models.checkpoint("tied", weights)
    return cluster.run(tmp_path_factory.mktemp("verl") / "job.log", COLOCATED, STANDALONE)


def test_a_colocated_rollout_gets_the_base_once_and_then_each_adapter(output):
    assert f"passed {COLOCATED}" in output, output


def test_a_standalone_rollout_in_fp8_gets_each_ranks_shards_with_no_gather(output):
    assert f"passed {STANDALONE}" in output, output


def test_settings_that_cannot_work_are_refused_before_an_engine_starts(output):
    assert "passed refusals" in output, output
