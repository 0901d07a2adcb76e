"""What the simulation found, on real servers."""

import pytest
import torch

import omnictl
from tests.helpers.toy import Toy, assert_holds, random_like

SPECS = {"body": ((4, 4), torch.float32), "head": ((2, 4), torch.float32)}


@pytest.fixture
def toys():
    with Toy(SPECS) as ahead, Toy(SPECS, peers=False) as behind:
        yield ahead, behind


def only(name, seed):
    return {name: random_like(SPECS, seed)[name]}


def test_a_partial_update_does_not_hide_that_a_replica_missed_another(toys):
    ahead, behind = toys
    with omnictl.connect(ahead.address) as one, omnictl.connect(behind.address, ahead.address) as both:
        one.update_weights(only("body", 1), partial=True)
        both.update_weights(only("head", 2), partial=True)
        assert not ahead.replica.not_ready
        assert "send body again" in behind.replica.not_ready
        both.update_weights(only("body", 3), partial=True)
        assert [replica.ready for replica in both.status().replicas] == [True, True]
    assert_holds(behind.address, SPECS, only("head", 2) | only("body", 3))


def test_a_partial_update_that_covers_what_was_missed_is_enough(toys):
    ahead, behind = toys
    with omnictl.connect(ahead.address) as one, omnictl.connect(behind.address, ahead.address) as both:
        one.update_weights(only("head", 1), partial=True)
        both.update_weights(only("head", 2), partial=True)
        assert [(replica.ready, replica.version) for replica in both.status().replicas] == [(True, 2), (True, 2)]


def test_a_new_connection_lets_no_replica_s_version_fall(toys):
    ahead, behind = toys
    with omnictl.connect(ahead.address) as one, omnictl.connect(behind.address, ahead.address) as both:
        one.update_weights(random_like(SPECS, 1), version=5)
        with pytest.raises(omnictl.Error, match="not above the fleet's 5"):
            both.update_weights(random_like(SPECS, 2), version=5, min_replicas=1)
        assert both.update_weights(random_like(SPECS, 2)).version == 6
