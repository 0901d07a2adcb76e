"""A connection outlives Ctrl-C, and says what has really gone wrong."""

import itertools
import os
import resource
import sys

import pytest

import omnictl
from omnictl_torch.model import ModuleModel
from tests.conformance.base import in_background, refusal
from tests.system.faults.site import in_process
from tests.system.gateway.site import LORA, PATIENCE, Site, assert_serves, eventually, lora, status_of, weights


def interrupted(call, after):
    """Raises KeyboardInterrupt as this thread enters its function of that number. False if `call` ends before."""
    entered = itertools.count()

    def hook(_frame, event, _argument):
        if event == "call" and next(entered) == after:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(entered) > after


def interrupt_everywhere(stride):
    with Site() as site:
        replicas = site.replica(), site.replica()
        fleet, first, second = site.connect(*replicas), weights(1), weights(2)
        fleet.update_weights(first)
        for tries, after in enumerate(itertools.count(0, stride)):
            if not interrupted(lambda: fleet.update_weights(second), after):
                return tries
            version = fleet.update_weights(first).version
            for replica in replicas:
                assert_serves(replica, version, first)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_next_update_succeeds_wherever_ctrl_c_has_struck():
    assert in_background(interrupt_everywhere, 17).result(5 * PATIENCE) > 20


def errors_without_descriptors():
    with Site() as site:
        replica = site.replica()
        warm, cold = site.connect(replica), site.connect(replica)
        site.connect(replica).update_weights(weights(1))
        warm.status()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        taken, errors = [], []
        with pytest.raises(OSError):
            while True:
                taken.append(os.dup(0))
        for fleet in (warm, cold):
            with pytest.raises(omnictl.Error) as caught:
                fleet.update_weights(weights(2), timeout=10)
            errors.append((caught.value.reason, "ulimit -n" in caught.value.message))
        for descriptor in taken:
            os.close(descriptor)
        assert_serves(replica, warm.update_weights(weights(2)).version, weights(2))
        return errors


def test_a_trainer_without_descriptors_is_told_so():
    assert in_process(errors_without_descriptors) == [("LIMIT_EXCEEDED", True)] * 2


def test_an_adapter_that_cannot_be_unloaded_is_reported_and_tried_again(monkeypatch):
    def fail(*_):
        raise RuntimeError("still in use")

    with Site() as site:
        replica = site.replica()
        fleet = site.connect(replica)
        for name in ("policy", "judge"):
            fleet.add_lora(name, lora(1), config=LORA)
        with monkeypatch.context() as patch:
            patch.setattr(ModuleModel, "remove_adapter", fail)
            with refusal("ENGINE_FAILED", "still in use"):
                fleet.remove_lora("judge")
            fleet.add_lora("policy", lora(2), config=LORA)
            eventually(lambda: len(status_of(fleet, replica.address).message.warnings) == 2)
        assert_serves(replica, 0, weights(0), "policy", lora(2))
        fleet.remove_lora("policy")
        assert not status_of(fleet, replica.address).message.warnings


@pytest.mark.parametrize("through_gateway", [False, True], ids=["direct", "gateway"])
def test_an_update_reaches_a_replica_the_moment_that_it_is_back(through_gateway):
    with Site() as site:
        replica = site.replica()
        fleet = site.connect(site.gateway(replica) if through_gateway else replica)
        for seed in range(1, 6):
            replica.close()
            with pytest.raises(omnictl.Error, match="unreachable"):
                fleet.update_weights(weights(seed))
            replica = site.replica(replica.address)
            assert_serves(replica, fleet.update_weights(weights(seed)).version, weights(seed))
