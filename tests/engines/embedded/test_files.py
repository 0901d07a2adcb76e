"""A checkpoint on the engine's disk is read in slices, and overwriting it never harms the engine."""

import os

import pytest
import torch
from safetensors.torch import save_file

import omnictl
from omnictl.worker import checked, files


def net(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.LayerNorm(48), torch.nn.Linear(48, 3))


def saved(folder, seed):
    save_file(net(seed).state_dict(), folder / f"{seed}.safetensors")
    return folder / f"{seed}.safetensors"


@pytest.fixture(scope="module")
def served():
    module = net(0)
    with omnictl.serve(module, listen="127.0.0.1:0") as server, omnictl.connect(server.address) as fleet:
        yield module, fleet


def assert_holds(module, seed):
    torch.testing.assert_close(module.state_dict(), net(seed).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("free", [0, 1 << 40], ids=["bucket by bucket", "staged"])
def test_a_checkpoint_larger_than_a_bucket_arrives_exactly(served, tmp_path, monkeypatch, free):
    module, fleet = served
    monkeypatch.setattr(files, "BUCKET_BYTES", 1000)
    monkeypatch.setattr(checked, "available", lambda: free)
    for seed in (1, 2, 1):
        fleet.update_weights(omnictl.OnEngine(saved(tmp_path, seed)))
        assert_holds(module, seed)


def test_a_staged_checkpoint_may_be_truncated_before_the_commit(served, tmp_path):
    module, fleet = served
    path = saved(tmp_path, 3)
    with fleet.prepare(omnictl.OnEngine(path)) as update:
        os.truncate(path, 0)
        update.commit()
    assert_holds(module, 3)


def test_a_checkpoint_too_large_to_stage_is_refused_once_it_is_truncated(served, tmp_path, monkeypatch):
    module, fleet = served
    fleet.update_weights(net(4))
    monkeypatch.setattr(checked, "available", lambda: 0)
    path = saved(tmp_path, 5)
    with pytest.raises(omnictl.Error) as caught, fleet.prepare(omnictl.OnEngine(path)) as update:
        os.truncate(path, 0)
        update.commit()
    assert caught.value.reason == "SOURCE_CHANGED"
    assert_holds(module, 4)
    fleet.wait_ready(timeout=5)
