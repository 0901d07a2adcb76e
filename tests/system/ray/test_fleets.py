"""Replicas in Ray actors, found by name on a real cluster of two nodes."""

import pytest

from tests.helpers import ray_isolation


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    log, preload = tmp_path_factory.mktemp("ray") / "log", ["ray", "torch", "omnictl_torch.server"]
    return ray_isolation.run(log, "tests.system.ray.jobs", preload=preload, seconds=540)


def passed(step):
    return f'{{"passed": "{step}"}}'


def test_replicas_on_both_nodes_are_found_by_name(output):
    assert passed("found") in output, output


def test_two_jobs_with_one_fleet_name_each_get_their_own_weights(output):
    assert passed("apart") in output, output


def test_an_actor_that_ray_restarts_catches_up_from_the_other(output):
    assert passed("restarted") in output, output


def test_a_closed_replica_leaves_the_fleet(output):
    assert passed("left") in output, output
