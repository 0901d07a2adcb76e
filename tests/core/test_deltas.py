"""Deltas through shared memory."""

import pytest
import torch

import omnictl
from omnictl.tensors import sparse
from tests.deltas import FULL, SPECS, DeltaTests, step
from tests.toy import Toy, ToyModel, assert_holds, random_like


class TestDeltas(DeltaTests):
    pass


@pytest.mark.parametrize("positions", [[], [0], [254], [255], [256], [0, 255, 511, 512, 1999], range(2000)])
def test_gaps_of_every_length_are_coded_exactly(positions):
    old = torch.arange(2000, dtype=torch.int16)
    new = old.clone()
    new[list(positions)] = -1
    assert sparse.apply(old, *sparse.encode(new != old, new))
    assert torch.equal(old, new)


def test_a_patch_that_does_not_fit_writes_nothing():
    words, value = torch.zeros(10, dtype=torch.int16), torch.ones(1, dtype=torch.int16)
    for gaps in ([10], [255], [1, 1]):
        assert not sparse.apply(words, value, torch.tensor(gaps, dtype=torch.uint8))
    assert not words.any()


def test_a_layer_that_the_engine_repacks_goes_whole_beside_the_delta(monkeypatch):
    monkeypatch.setattr(ToyModel, "processed", lambda model: {model.keys["wide"]: "wide"})
    with Toy(SPECS, 2) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(tensors := random_like(SPECS, 0), delta=True)
        step(tensors)
        report = fleet.update_weights(tensors, delta=True)
        assert 2 * 300 * 400 < report.wire_bytes < 0.55 * FULL
        assert_holds(toy.address, SPECS, tensors)
