"""verl-omni's own classes, switched to omnictl by configuration. job.py has the checks.

verl-omni has no release on a package index, so pytest collects this file only if it is named.
"""

import pytest

from tests.engines.vllm_omni import cold
from tests.trainers.verl import cluster


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("scenario", ["adapter:1:1", "standalone_adapter:1:1", "full:1:1"])
def test_the_engines_paint_as_a_cold_start_from_the_trainers_weights_does(scenario, tmp_path):
    cold.folder()
    output = cluster.run(tmp_path / "job.log", scenario, module="tests.trainers.verl.omni.job", seconds=1500)
    assert f"passed {scenario}" in output, output


@pytest.mark.timeout(1800)
def test_an_autoregressive_server_takes_the_thinkers_weights_after_a_sleep(tmp_path):
    output = cluster.run(tmp_path / "job.log", module="tests.trainers.verl.omni.autoregressive")
    assert "passed autoregressive" in output, output
