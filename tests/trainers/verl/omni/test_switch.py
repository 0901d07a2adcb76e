"""The rollout and the server that verl-omni is switched to. without_verl_omni.py has the checks."""

import pytest

from tests.engines.vllm_omni import cold, processes
from tests.trainers.verl import cluster

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    cold.folder()
    log = tmp_path_factory.mktemp("verl") / "job.log"
    return cluster.run(log, module="tests.trainers.verl.omni.without_verl_omni", preload=processes.PRELOAD)


def test_the_transformer_is_replaced_after_a_sleep_that_the_other_components_survive(output):
    assert "passed weights" in output, output


def test_the_first_ranks_adapter_goes_from_verls_socket_into_the_replica(output):
    assert "passed adapters" in output, output


def test_a_refused_adapter_leaves_the_last_one_serving(output):
    assert "passed refusal" in output, output


def test_a_receiver_that_fails_does_not_leave_the_trainer_waiting(output):
    assert "passed failure" in output, output


def test_a_request_that_waits_out_a_standalone_update_gets_the_new_adapter(output):
    assert "passed standalone" in output, output


def test_an_adapter_that_no_request_would_use_is_refused(output):
    assert "passed unused" in output, output
