"""Updates on one host without a GPU."""

import os
import time

import pytest
import torch
from safetensors.torch import save_file

import omnictl
from omnictl.transport import host_memory
from tests.conformance.base import refusal
from tests.toy import Toy, assert_holds, random_like
from tests.transfers import MIXED, TransferTests


class TestSharedMemory(TransferTests):
    pass


def test_a_late_rank_reads_before_the_sender_reuses_its_buffer():
    with Toy(MIXED, 2) as toy, omnictl.connect(toy.address) as fleet:
        toy.models[1].before = lambda: time.sleep(0.2)
        for seed in range(2):
            fleet.update_weights(tensors := random_like(MIXED, seed), max_staging_bytes=128)
            assert_holds(toy.address, MIXED, tensors)


def test_a_checkpoint_is_lent_and_let_go(tmp_path):
    save_file(tensors := random_like(MIXED, 0), tmp_path / "model.safetensors")
    with Toy(MIXED, 2) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(tmp_path, max_staging_bytes=32)
        assert_holds(toy.address, MIXED, tensors)
        fleet.update_weights(tensors)
        with open(f"/proc/{os.getpid()}/maps") as maps:
            assert str(tmp_path) not in maps.read()


def test_master_weights_are_cast_before_they_travel():
    specs = {"w": ((64, 64), torch.bfloat16)}
    with Toy(specs) as toy, omnictl.connect(toy.address) as fleet:
        report = fleet.update_weights(tensors := {"w": torch.randn(64, 64)})
        assert (report.bytes, report.wire_bytes) == (64 * 64 * 4, 64 * 64 * 2)
        assert_holds(toy.address, specs, tensors)


@pytest.mark.parametrize("budget", [None, 64])
def test_values_that_would_overflow_float16_are_refused(budget):
    with Toy({"w": ((64,), torch.float16)}) as toy, omnictl.connect(toy.address) as fleet:
        with refusal("NOT_FINITE", "w", "bfloat16"):
            fleet.update_weights({"w": torch.full((64,), 1e5)}, max_staging_bytes=budget)
        assert fleet.status().replicas[0].ready


def test_too_little_memory_is_an_error(monkeypatch):
    with Toy(MIXED) as toy, omnictl.connect(toy.address) as fleet:
        monkeypatch.setattr(host_memory, "available", lambda: 100)
        with refusal("OUT_OF_MEMORY", "max_staging_bytes"):
            fleet.update_weights(random_like(MIXED, 0))
        fleet.update_weights(tensors := random_like(MIXED, 0), max_staging_bytes=64)
        assert_holds(toy.address, MIXED, tensors)
