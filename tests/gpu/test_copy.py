"""The copier on a GPU, against the same reference as on the CPU."""

import random
import sys

import pytest
import torch

import omnictl.tensors
from omnictl.tensors import copy, torch_path
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums
from tests.conformance.copies import CASTABLE, FP8, check_random_moves, measure, raw, reference_flags, run_copier, whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def kernel_only(monkeypatch):
    run = torch_path.run

    def on_a_cpu_only(batch, *args):
        assert batch.source.device.type == "cpu", "took the slow path"
        run(batch, *args)

    monkeypatch.setattr(torch_path, "run", on_a_cpu_only)


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_any_boxes_in_any_layout_give_the_same_bytes_digest_and_flags(devices):
    for seed in range(100):
        rng = random.Random(seed)
        small = [tuple(rng.choices([0, 1, 2, 3, 7, 16, 32], k=rng.randint(0, 3))) for _ in range(3)]
        large = rng.choice([(300, 64), (3, 2080), (3, 50, 96)])
        check_random_moves(seed, [*small, large], *devices)
    assert "cuda" in copy.with_kernel


def test_flags_are_exact_for_every_value_of_the_small_types():
    words = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    near = words[(words & 0x7FFF >= 0x7B00) | (words & 0x7F80 == 0x4780) | (words & 0x7FFF == 0x477F)]
    values = [*near.view(torch.bfloat16), *near.view(torch.float16)]
    values += [value for dtype in FP8 for value in torch.arange(256, dtype=torch.uint8).view(dtype)]
    values += torch.tensor([65519.996, 65520, -65520, 3.4e38, torch.inf, -torch.inf, torch.nan])
    tensors = [torch.zeros(16, dtype=value.dtype) for value in values]
    for index, (tensor, value) in enumerate(zip(tensors, values, strict=True)):
        tensor[index % 16] = value
    assert measure(*(tensor.cuda() for tensor in tensors))[1] == [reference_flags(tensor) for tensor in tensors]


@pytest.mark.parametrize("old", CASTABLE)
@pytest.mark.parametrize("new", CASTABLE)
def test_a_slice_of_tensor_parallelism_is_cast_in_the_kernel_as_on_the_cpu(old, new, kernel_only):
    bits = torch.randint(
        256, (1000, 3072 * old.itemsize), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    source = bits.view(old).masked_fill(bits.view(old).isnan(), 0)
    regions = Region(0, 1536 * old.itemsize, (3072, 1), old), Region(0, 0, (1536, 1), new)
    results = []
    for device in ("cpu", "cuda"):
        target, sums = torch.zeros(1000, 1536, dtype=new, device=device), Sums(1)
        moves = [Move(0, (1000, 3072), (0, 1536), (1000, 1536), *regions, new)]
        run_copier(moves, Memory([source.to(device)]), Memory([target]), sums)
        assert (raw(target) == raw(source[:, 1536:].to(new))).all()
        results.append([values.tolist() for values in sums.read()])
    assert results[0] == results[1]


def test_a_tensor_of_more_than_4_gib_is_moved_whole(kernel_only):
    source = torch.randint(2**31 - 1, (70_000, 16384), dtype=torch.int32, device="cuda")
    target, sums = torch.zeros_like(source), Sums(1)
    run_copier([whole(0, source, target)], Memory([source]), Memory([target]), sums)
    assert torch.equal(source, target)
    assert sums.read()[0].tolist() == measure(source.cpu())[0]


def test_a_copier_follows_its_tensors_to_unaligned_addresses_and_other_streams(kernel_only):
    room, target = torch.randn(4097, device="cuda"), torch.zeros(64, 64, device="cuda")
    copier = Copier([whole(0, target, target)], Memory([room]), Memory([target]))
    for shift in (0, 1, 0):
        source, sums = room[shift : shift + 4096].view(64, 64), Sums(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            copier.run(Memory([source]), Memory([target]), sums)
        assert sums.read()[0].tolist() == measure(source.cpu())[0]
        assert torch.equal(source, target)


def test_without_triton_there_is_one_warning_and_the_same_result(monkeypatch, caplog):
    monkeypatch.setattr(copy, "with_kernel", {"cpu", "cuda"})
    monkeypatch.delattr(omnictl.tensors, "triton_kernel", raising=False)
    monkeypatch.setitem(sys.modules, "omnictl.tensors.triton_kernel", None)
    for seed in range(10):
        check_random_moves(seed, [(), (40, 64), (3, 5, 7)], "cuda", "cuda")
    assert caplog.text.count("needs Triton") == 1
