"""Updates on one host without a GPU."""

import contextlib
import fcntl
import mmap
import os
import threading
import time

import pytest
import torch
from safetensors.torch import save_file

import omnictl
from omnictl.transport import host_memory, shm
from tests.conformance.base import in_background, refusal
from tests.conformance.process import eventually
from tests.conformance.transfers import MIXED, TransferTests
from tests.helpers.toy import Toy, assert_holds, random_like


class TestSharedMemory(TransferTests):
    pass


def test_a_late_rank_reads_before_the_sender_reuses_its_buffer():
    with Toy(MIXED, 2) as toy, omnictl.connect(toy.address) as fleet:
        toy.models[1].before = lambda: time.sleep(0.2)
        for seed in range(2):
            fleet.update_weights(tensors := random_like(MIXED, seed), max_staging_bytes=128)
            assert_holds(toy.address, MIXED, tensors)


@pytest.mark.parametrize("budget", [None, 32_000], ids=["staged", "streamed"])
def test_more_buckets_are_staged_than_a_socket_holds_receipts_for(monkeypatch, budget):
    monkeypatch.setattr(shm.SharedMemory, "largest_bucket", 64)
    monkeypatch.setattr(shm.SharedMemory, "budget", lambda *_: 64_000)
    specs = {"w": ((1000, 16), torch.float32)}
    with Toy(specs) as toy, omnictl.connect(toy.address, timeout=60) as fleet:
        for seed, form in enumerate((dict, iter)):
            tensors = random_like(specs, seed)
            fleet.update_weights(form(tensors.items()), max_staging_bytes=budget)
            assert_holds(toy.address, specs, tensors)


def test_a_checkpoint_larger_than_the_budget_is_checked_whole_first(tmp_path):
    save_file(tensors := random_like(MIXED, 0), tmp_path / "model.safetensors")
    with Toy(MIXED, 2) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(tmp_path, max_staging_bytes=32)
        assert_holds(toy.address, MIXED, tensors)
        for name in ("single", "cube"):  # a file has its tensors by dtype and name, so one of these is late
            spoilt = random_like(MIXED, 1)
            spoilt[name].view(-1)[-1] = torch.nan
            save_file(spoilt, tmp_path / "model.safetensors")
            with refusal("NOT_FINITE", name):
                fleet.update_weights(tmp_path, max_staging_bytes=32)
            assert fleet.status().replicas[0].ready
        assert_holds(toy.address, MIXED, tensors)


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


def staging_mappings(pid="self"):
    with open(f"/proc/{pid}/maps") as maps:
        mapped = maps.read().count("memfd:omnictl")
    links = (os.path.realpath(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd"))
    return mapped + sum("memfd:omnictl" in link for link in links)


@pytest.mark.parametrize("budget", [None, 64])
@pytest.mark.parametrize("kind", [dict, lambda tensors: iter(tensors.items())])
def test_the_staging_memory_goes_back_at_both_ends_while_the_engine_sleeps(kind, budget):
    model, before = torch.nn.Linear(8, 8), staging_mappings()
    with omnictl.serve(model, listen="127.0.0.1:0") as server, omnictl.connect(server.address) as fleet:
        for _ in range(3):
            tensors = torch.nn.Linear(8, 8).state_dict()
            fleet.update_weights(kind(tensors), max_staging_bytes=budget)
            assert staging_mappings() > before and torch.equal(model.weight, tensors["weight"])
            fleet.sleep()
            eventually(lambda: staging_mappings() <= before, "the memory to go", 10)
            fleet.wake()


def test_the_staging_memory_goes_back_when_another_transport_is_chosen():
    before = staging_mappings()
    with Toy(MIXED) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(random_like(MIXED, 0))
        assert staging_mappings() > before
        fleet.update_weights(random_like(MIXED, 1), transport="gloo")
        eventually(lambda: staging_mappings() <= before, "the memory to go", 10)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_holds_no_staging_memory():
    with Toy(MIXED) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(iter(random_like(MIXED, 0).items()))
        if not (child := os.fork()):
            os._exit(staging_mappings())
        assert os.waitpid(child, 0)[1] == 0
        fleet.update_weights(iter((tensors := random_like(MIXED, 1)).items()))
        assert_holds(toy.address, MIXED, tensors)


@pytest.mark.parametrize(
    ("cgroup", "mount", "limit", "used", "stat"),
    [
        ("0::/job/step/task", "", "memory.max", "memory.current", "inactive_file"),
        (
            "5:cpu,memory:/job/step/task",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_the_budget_follows_the_tightest_cgroup_above_the_process(
    tmp_path, monkeypatch, cgroup, mount, limit, used, stat
):
    files = {"proc/meminfo": "MemAvailable: 1000000 kB", "proc/self/cgroup": f"1:pids:/other\n{cgroup}"}
    for group, most in (("job", 9000), ("job/step", 50000), ("job/step/task", "max")):
        folder = f"sys/fs/cgroup/{mount}/{group}"
        files |= {f"{folder}/{limit}": most, f"{folder}/{used}": 2000, f"{folder}/memory.stat": f"{stat} 500"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "ROOT", tmp_path)
    assert host_memory.available() == 7500


@pytest.mark.parametrize("copies", [False, True])
def test_a_stream_of_parameters_that_another_thread_steps_is_refused(copies):
    served, trained = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    optimizer, old = torch.optim.SGD(trained.parameters(), lr=1), served.weight.clone()
    trained(torch.ones(8)).sum().backward()
    sent = {name: tensor.clone() if copies else tensor for name, tensor in trained.state_dict().items()}

    def source():
        for pair in sent.items():
            yield pair
            in_background(optimizer.step).result(60)

    with omnictl.serve(served, listen="127.0.0.1:0") as server, omnictl.connect(server.address) as fleet:
        with contextlib.nullcontext() if copies else refusal("SOURCE_CHANGED", "weight"):
            fleet.update_weights(source())
        assert fleet.status().replicas[0].ready
        assert torch.equal(served.weight, sent["weight"] if copies else old)


def test_a_step_that_pauses_half_way_while_a_mapping_is_read_is_refused():
    tensors = random_like(MIXED, 0)
    with Toy(MIXED) as toy, omnictl.connect(toy.address) as fleet:
        with refusal("SOURCE_CHANGED", "cube"):
            fleet.update_weights(tensors, progress=lambda *_: tensors["cube"].add_(1))
        assert fleet.status().replicas[0].ready


@pytest.mark.parametrize("kind", [dict, lambda tensors: iter(tensors.items())])
def test_a_steady_update_makes_two_calls_to_its_replica(kind, monkeypatch):
    with Toy(MIXED) as toy, omnictl.connect(toy.address) as fleet:
        for seed in range(2):
            fleet.update_weights(kind(random_like(MIXED, seed)), max_staging_bytes=256)
        [channel], caller, methods = fleet._connections.channels(), threading.get_ident(), []
        for name in ("call", "start", "stream"):

            def noting(method, *arguments, original=getattr(channel, name)):  # noqa: B008
                methods.extend([method] * (threading.get_ident() == caller))
                return original(method, *arguments)

            monkeypatch.setattr(channel, name, noting)
        fleet.update_weights(kind(random_like(MIXED, 2)), max_staging_bytes=256)
        assert methods == ["PrepareUpdate", "CommitUpdate"]


@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("gloo", "gloo")])
def test_a_python_without_the_names_of_newer_linux_calls_stages_in_host_memory(monkeypatch, asked, used):
    """conda builds such Pythons."""
    lacking = {os: ("memfd_", "MFD_"), fcntl: ("F_SEAL_", "F_ADD_SEALS", "F_GET_SEALS"), mmap: "MADV_HUGEPAGE"}
    for module, prefixes in lacking.items():
        for name in [name for name in vars(module) if name.startswith(prefixes)]:
            monkeypatch.delattr(module, name)
    specs = {"weight": ((8, 8), torch.float32)}
    with Toy(specs) as toy, omnictl.connect(toy.address) as fleet:
        tensors = random_like(specs, 1)
        assert fleet.update_weights(tensors, transport=asked).transport == used
        assert_holds(toy.address, specs, tensors)
