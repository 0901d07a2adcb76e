"""Updates between a trainer and a worker that share a GPU."""

import os
import subprocess
import sys

import pytest
import torch

import omnictl
from omnictl.owner import snapshot
from tests.conformance.deltas import DeltaTests
from tests.conformance.process import eventually
from tests.conformance.transfers import TransferTests
from tests.helpers.toy import assert_holds, random_like, toy_process
from tests.system.network.transfers import ValueTests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LARGE = {f"w{index}": ((4096, 2048), torch.bfloat16, index % 2) for index in range(8)}
MIB = 1 << 20


class TestInOneProcess(TransferTests):
    device, transport, seeds = "cuda", "cuda-ipc", 2


class TestResidentInOneProcess(TestInOneProcess):
    resident = True


class TestInTwoProcesses(TestInOneProcess):
    seeds = 1

    def engine(self, specs, ranks):
        return toy_process(specs, ranks, "cuda")


class TestResidentInTwoProcesses(TestInTwoProcesses):
    resident = True


class TestThroughHostMemory(ValueTests, TestInTwoProcesses):
    transport = "shm"


def test_freed_and_reallocated_tensors_arrive_though_they_were_said_to_be_resident():
    with toy_process(LARGE, 2, "cuda") as toy, omnictl.connect(toy.address, resident=True) as fleet:
        for seed in range(3):
            fleet.update_weights(tensors := random_like(LARGE, seed, "cuda"))
            assert_holds(toy.address, LARGE, tensors)
            del tensors
            torch.cuda.empty_cache()


def test_a_worker_that_numbers_its_gpus_otherwise_is_paired_by_uuid():
    visible = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    ways = [
        ("cuda", "auto", "cuda-ipc"),
        ("cpu", "auto", "shm"),
        ("cuda", "shm", "shm"),
        ("cpu", "cuda-ipc", "cuda-ipc"),
    ]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": visible}
    with toy_process(LARGE, 1, "cuda", env) as toy, omnictl.connect(toy.address) as fleet:
        for seed, (device, asked, used) in enumerate(ways):
            tensors = random_like(LARGE, seed, device)
            assert fleet.update_weights(tensors, transport=asked).transport == used
            assert_holds(toy.address, LARGE, tensors)


@pytest.mark.parametrize("transport", ["auto", "shm"])
def test_pinned_tensors_arrive_whatever_their_type_and_layout(transport):
    with toy_process(LARGE, 2, "cuda") as toy, omnictl.connect(toy.address) as fleet:
        for seed, budget in enumerate((None, 8 * MIB)):
            for kind in (dict, lambda tensors: iter(tensors.items())):
                tensors = random_like(LARGE, 2 * seed + (kind is dict))
                tensors |= {"w0": tensors["w0"].float(), "w1": tensors["w1"].T.contiguous().T}
                tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
                report = fleet.update_weights(kind(tensors), transport=transport, max_staging_bytes=budget)
                assert report.transport == {"auto": "cuda-ipc"}.get(transport, transport)
                assert_holds(toy.address, LARGE, tensors)


def test_a_generator_may_yield_on_a_stream_of_its_own():
    def source(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            for name, tensor in tensors.items():
                torch.cuda._sleep(20_000_000)
                yield name, tensor.clone()

    with toy_process(LARGE, 1, "cuda") as toy, omnictl.connect(toy.address) as fleet:
        for seed in range(3):
            tensors = random_like(LARGE, seed, "cuda")
            torch.cuda.synchronize()
            fleet.update_weights(source(tensors))
            assert_holds(toy.address, LARGE, tensors)


@pytest.mark.parametrize("room", [1 << 30, 0], ids=["on the GPU", "in host memory"])
@pytest.mark.parametrize("form", [dict, iter])
def test_an_update_in_the_background_is_of_the_values_at_its_start(room, form, monkeypatch):
    monkeypatch.setattr(snapshot, "_spare", lambda device: room if device.type == "cuda" else 1 << 30)
    engine, trainer = (torch.nn.Linear(4096, 4096, device="cuda").requires_grad_(False) for _ in range(2))
    with omnictl.serve(engine, listen="127.0.0.1:0") as server, omnictl.connect(server.address) as fleet:
        for _ in range(3):
            expected = trainer.weight.clone()
            pending = fleet.start_update(form(trainer.state_dict().items()), max_staging_bytes=16 << 20)
            for _ in range(100):
                trainer.weight += 1
            assert pending.result().transport == "cuda-ipc"
            assert torch.equal(engine.weight, expected)


def test_expandable_segments_go_through_an_arena():
    script = (
        "import sys, omnictl, torch; from tests.helpers.toy import random_like\n"
        f"LARGE = {LARGE!r}\n"
        "report = omnictl.connect(sys.argv[1], resident=True).update_weights(random_like(LARGE, 5, 'cuda'))\n"
        "assert report.transport == 'cuda-ipc'"
    )
    with toy_process(LARGE, 1, "cuda") as toy:
        env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        subprocess.run([sys.executable, "-c", script, toy.address], env=env, check=True, timeout=300)
        assert_holds(toy.address, LARGE, random_like(LARGE, 5))


@pytest.mark.parametrize("resident", [False, True])
def test_device_memory_returns_after_fifty_updates_to_two_consumers(resident):
    """It reads the whole GPU's free memory, so nothing else may use the GPU meanwhile."""

    def updates(count):
        with omnictl.connect(first.address, second.address, resident=resident) as fleet:
            tensors = random_like(LARGE, 0, "cuda")
            for _ in range(count):
                fleet.update_weights(tensors, max_staging_bytes=64 * MIB)
            if not resident:
                held = torch.cuda.mem_get_info()[0]
                del tensors
                torch.cuda.empty_cache()
                assert torch.cuda.mem_get_info()[0] >= held + 100 * MIB

    def free():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    with toy_process(LARGE, 1, "cuda") as first, toy_process(LARGE, 1, "cuda") as second:
        updates(3)
        before = free()
        updates(50)
        eventually(lambda: free() >= before - 8 * MIB, "the memory to return", 10)


class TestDeltas(DeltaTests):
    device = "cuda"
