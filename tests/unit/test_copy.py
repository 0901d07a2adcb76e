"""The copier on the CPU, against a slow reference."""

import itertools
import math
import os
import shutil
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnictl.errors import Error
from omnictl.tensors import c_kernel, copy, torch_path
from omnictl.tensors.batches import batches_of
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums
from tests.conformance.copies import (
    CASTABLE,
    FP8,
    check_random_moves,
    measure,
    reference_digest,
    reference_flags,
    reference_key,
    run_copier,
    whole,
)

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 4, 7, 8]), max_size=4).map(tuple), min_size=1, max_size=3)


def run_in_plain_torch(moves, sources, targets, sums):
    """The path of a device that has no kernel."""
    for batch in batches_of(moves, sources, targets):
        torch_path.run(batch, sources, targets, sums, None)


def run_as_if_large(moves, sources, targets, sums):
    with mock.patch.object(c_kernel, "_WORTH_COMPILING_BYTES", 0):
        run_copier(moves, sources, targets, sums)


every_path = pytest.mark.parametrize("run", [run_as_if_large, run_in_plain_torch])


def test_the_digest_never_changes():
    assert reference_key(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    tensor = torch.arange(15, dtype=torch.bfloat16).view(3, 5)
    assert measure(tensor)[0] == [reference_digest(tensor)] == [0x92D9C7143B503450]


@every_path
@seeded
@given(seed=st.integers(0, 2**32), shapes=shapes)
def test_any_boxes_in_any_layout_give_the_same_bytes_digest_and_flags(run, seed, shapes):
    check_random_moves(seed, shapes, run=run)


@every_path
@pytest.mark.parametrize("seed", range(6))
def test_boxes_larger_than_a_piece_are_cut_without_loss(run, seed, monkeypatch):
    monkeypatch.setattr(torch_path, "_PIECE_BYTES", 2048)
    check_random_moves(seed, [(3001,), (90, 33), (300, 1), (3, 700), (3, 8400), (5, 9, 24)], run=run)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("old", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_slice_takes_the_kernel_on_several_threads_and_agrees_with_torch(old, monkeypatch):
    torch.manual_seed(0)
    bits = torch.randint(-(2**15), 2**15, (2100, 8200 * old.itemsize // 2), dtype=torch.int16)
    source = bits.view(old).masked_fill(bits.view(old).isnan(), 0)
    regions = Region(0, 4100 * old.itemsize, (8200, 1), old), Region(0, 0, (4100, 1), torch.bfloat16)
    moves = [Move(0, (2100, 8200), (0, 4100), (2100, 4100), *regions, torch.bfloat16)]
    results = []
    for run in (run_in_plain_torch, run_copier):
        target, sums = torch.zeros(2100, 4100, dtype=torch.bfloat16), Sums(1)
        run(moves, Memory([source]), Memory([target]), sums)
        assert torch.equal(target.view(torch.int16), source[:, 4100:].bfloat16().view(torch.int16))
        results.append([values.tolist() for values in sums.read()])
        monkeypatch.setattr(torch_path, "run", lambda *_: pytest.fail("took the slow path"))
    assert results[0] == results[1]


def test_without_a_compiler_there_is_one_warning_and_the_same_result(monkeypatch, caplog):
    monkeypatch.setattr(copy, "with_kernel", {"cpu"})
    monkeypatch.setattr(c_kernel, "_library", None)
    monkeypatch.setenv("PATH", "")
    for seed in range(20):
        check_random_moves(seed, [(8, 16)], run=run_as_if_large)
    assert caplog.text.count("needs a C compiler") == 1


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_slow_compiler_holds_up_no_copy_and_its_kernel_is_used_once_it_is_there(monkeypatch, tmp_path):
    os.mkfifo(tmp_path / "go")
    (tmp_path / "cc").write_text(f'#!/bin/sh\nread line < {tmp_path}/go\nexec {shutil.which("cc")} "$@"\n')
    (tmp_path / "cc").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(c_kernel, "_library", None)
    monkeypatch.setattr(c_kernel, "_PATIENCE_SECONDS", 0)
    memory, sums = Memory([torch.randn(600, 512)]), Sums(1)
    copier = Copier([whole(0, memory.tensors[0])], memory)
    copier.run(memory, None, sums)
    in_torch = int(sums.read()[0][0])

    (tmp_path / "go").write_text("\n")
    c_kernel._library.result(60)
    monkeypatch.setattr(torch_path, "run", lambda *_: pytest.fail("took the slow path"))
    copier.run(memory, None, sums)
    assert int(sums.read()[0][0]) == 2 * in_torch % 2**64


def test_a_wide_row_and_a_broadcast_source_have_the_reference_digest():
    tensors = torch.randn(1, 40_000), torch.randn(6, 1).expand(6, 5), torch.randn(5).expand(3, 5)
    assert measure(*tensors)[0] == [reference_digest(tensor) for tensor in tensors]


def test_every_small_corruption_changes_the_digest():
    good = torch.randperm(48, generator=torch.Generator().manual_seed(0)).sub(23.5).bfloat16().view(6, 8)
    damaged = []

    def damage():
        damaged.append(good.clone())
        return damaged[-1]

    for i, bit in itertools.product(range(96), range(8)):
        damage().view(torch.uint8).view(-1)[i] ^= 1 << bit
    for i, j in itertools.combinations(range(48), 2):
        damage().view(-1)[[i, j]] *= -1
        damage().view(-1)[[i, j]] = good.view(-1)[[j, i]]
    for i, j in itertools.combinations(range(6), 2):
        damage()[[i, j]] = good[[j, i]]
        damage()[:, [i, j]] = good[:, [j, i]]
    for column in range(8):
        damage()[:, column] *= -1
    assert reference_digest(good) not in measure(*damaged)[0]


@every_path
def test_flags_are_exact_at_their_edges(run):
    edges = [65504, 65519.996, 65520, 65280, 65536, 3e38, math.inf, math.nan]
    tensors = [torch.tensor([0, sign * x]).to(dtype) for x in edges for sign in (1, -1) for dtype in CASTABLE]
    tensors += [torch.tensor([0, 0, bits, 0], dtype=torch.uint8).view(dtype) for dtype in FP8 for bits in range(256)]
    assert measure(*tensors, run=run)[1] == [reference_flags(tensor) for tensor in tensors]


def test_a_copier_keeps_no_tensor_and_runs_on_new_ones():
    source, target = torch.randn(4, 6), torch.zeros(4, 6)
    copier = Copier([whole(0, source, target)], Memory([source]), Memory([target]))
    old = weakref.ref(source), weakref.ref(target)
    source, target, sums = torch.randn(25)[1:].view(4, 6), torch.zeros(4, 6), Sums(1)
    assert [ref() for ref in old] == [None, None]
    for _ in range(2):
        copier.run(Memory([source]), Memory([target]), sums)
    assert torch.equal(target, source)
    assert sums.read()[0].tolist() == [2 * reference_digest(source) % 2**64]


@every_path
def test_autograd_does_not_notice_a_copy(run):
    with torch.inference_mode():
        frozen = torch.zeros(8)
    parameter, source = torch.nn.Parameter(torch.zeros(8)), torch.randn(8, requires_grad=True)
    moves = [whole(0, source, parameter), whole(0, source, frozen, base=1)]
    run(moves, Memory([source, source]), Memory([parameter, frozen]), Sums(1))
    assert torch.equal(parameter, source) and torch.equal(frozen, source)
    assert parameter._version == 0
    source.untyped_storage().resize_(0)  # as FSDP does; it fails for good once numpy has been handed the tensor


@pytest.mark.parametrize("change", [{"offset": 4}, {"offset": -4}, {"strides": (2,)}, {"strides": (-1,)}])
def test_a_region_outside_its_storage_is_refused(change):
    tensor = torch.zeros(8)
    move = whole(0, tensor)
    with pytest.raises(Error, match="leaves its buffer"):
        Copier([move._replace(source=move.source._replace(**change))], Memory([tensor]))


def test_only_fp32_bf16_and_fp16_are_converted():
    source, target = torch.zeros(8), torch.zeros(8, dtype=torch.int32)
    with pytest.raises(Error, match="cannot convert"):
        Copier([whole(0, source, target)], Memory([source]), Memory([target]))
