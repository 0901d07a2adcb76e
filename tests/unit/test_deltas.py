"""Deltas through shared memory."""

import pytest
import torch

import omnictl
from omnictl.tensors import sparse
from tests.conformance.deltas import FULL, SPECS, DeltaTests, step
from tests.conformance.process import eventually
from tests.helpers.toy import Toy, ToyModel, assert_holds, random_like


class TestDeltas(DeltaTests):
    pass


@pytest.mark.parametrize("positions", [[], [0], [223], [224], [225], [0, 7169, 14562, 14563, 29999], range(2000)])
def test_gaps_of_every_length_are_coded_exactly(positions):
    old = torch.arange(30000, dtype=torch.int16)
    new = old.clone()
    new[list(positions)] = -1
    assert sparse.apply(old, *sparse.encode(new != old, old, new))
    assert torch.equal(old, new)


@pytest.mark.parametrize(("share", "flip"), [(0.01, 0x0101), (0.01, 1), (0.0015, 1), (0.0015, 0x0100)])
def test_a_change_costs_at_most_3_3_bytes_also_when_few_change(share, flip):
    generator = torch.Generator().manual_seed(0)
    old = torch.randint(1 << 15, (1 << 20,), dtype=torch.int16, generator=generator)
    differs = torch.rand(len(old), generator=generator) < share
    differs[50_000:80_000] = False
    new = torch.where(differs, old ^ flip, old)
    values, gaps = sparse.encode(differs, old, new)
    assert len(values) + len(gaps) <= 3.3 * differs.sum()
    assert sparse.apply(old, values, gaps) and torch.equal(old, new)


def test_a_patch_that_does_not_fit_writes_nothing():
    words, value = torch.zeros(10, dtype=torch.int16), torch.ones(2, dtype=torch.uint8)
    for gaps in ([10], [255], [1, 18], [1, 1, 1]):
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


def test_a_replica_whose_own_run_used_the_bases_id_gets_whole_tensors():
    tensors = random_like(SPECS, 0)
    with Toy(SPECS) as steady, Toy(SPECS) as first, omnictl.connect(steady.address, first.address) as fleet:
        first.replica.close()
        fleet.update_weights(tensors, delta=True, update_id="step-1", min_replicas=1)
        with Toy(SPECS, listen=first.address) as odd:
            with omnictl.connect(odd.address) as other_run:
                other_run.update_weights(random_like(SPECS, 9), update_id="step-1", rewind=True, version=50)
            eventually(lambda: fleet.status().replicas[1].version == 50, "the fleet to reach the new replica")
            eventually(lambda: not fleet.status().replicas[1].ready, "the fleet to notice the other run")
            step(tensors)
            fleet.update_weights(tensors, delta=True)
            for toy in (steady, odd):
                assert_holds(toy.address, SPECS, tensors)
