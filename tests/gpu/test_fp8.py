"""The Triton kernels of block fp8 give the bits of the textbook's formula."""

import pytest
import torch

import omnictl
from omnictl.tensors import fp8
from tests.conformance import refusal
from tests.helpers import block_fp8
from tests.helpers.toy import Toy, assert_holds, raw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SOURCES = {
    "mapping": dict,
    "transposed": lambda tensors: {name: _by_columns(tensor) for name, tensor in tensors.items()},
    "generator": lambda tensors: iter(tensors.items()),
    "shards": lambda tensors: [pair for source in block_fp8.flat_shards(tensors, 5) for pair in source.items()],
}


def _by_columns(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


@pytest.fixture(autouse=True)
def kernel_only(monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the kernels need Hopper or newer")
    monkeypatch.setattr(fp8, "_as_blocks", lambda *_: pytest.fail("took the slow path"))


@pytest.mark.parametrize("arithmetic", [torch.float32, torch.bfloat16])
def test_every_bf16_value_is_rounded_as_on_the_cpu(arithmetic):
    """Neighbours in value share a block, so every block has another scale, and most quotients are far from zero."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    values = values[(values.abs() > 1e-30) & (values.abs() < 1e30)]
    weight = values[: len(values) // 2048 * 2048].view(-1, 16, 128).repeat(1, 8, 1).transpose(0, 1).flatten(1)
    found, expected = fp8.quantise(weight.cuda(), arithmetic), block_fp8.quantise(weight, arithmetic)
    assert torch.equal(found[1].cpu(), expected[1].float())
    assert raw(found[0].cpu()) == raw(expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quotients_next_to_a_tie_are_rounded_as_on_the_cpu(dtype):
    """Each value lies within two steps of its block's scale times the middle between two fp8 numbers."""
    torch.manual_seed(0)
    numbers = torch.arange(127, dtype=torch.uint8).view(fp8.DTYPE).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    peaks = (10 ** torch.empty(32, 1, 32, 1).uniform_(-18, 4)).to(dtype).float()
    blocks = (ties[torch.randint(len(ties), (32, 128, 32, 128))] * (peaks / 448)).to(dtype)
    steps = torch.randint(-2, 3, blocks.shape, dtype=torch.int32 if dtype == torch.float32 else torch.int16)
    blocks = (blocks.view(steps.dtype) + steps).view(dtype)
    blocks[:, :1, :, :1] = peaks
    weight = blocks.view(4096, 4096)
    for arithmetic in (torch.float32, torch.bfloat16):
        assert raw(fp8.quantise(weight.cuda(), arithmetic)[0].cpu()) == raw(block_fp8.quantise(weight, arithmetic)[0])


@pytest.mark.parametrize("kind", SOURCES)
def test_any_source_arrives_quantised_and_is_verified(kind):
    with Toy(block_fp8.SPECS, 2, "cuda") as toy, omnictl.connect(toy.address) as fleet:
        for seed, (dtype, budget) in enumerate([(torch.bfloat16, None), (torch.float32, 30_000)]):
            tensors = block_fp8.weights(seed, dtype, "cuda")
            assert fleet.update_weights(SOURCES[kind](tensors), max_staging_bytes=budget).transport == "cuda-ipc"
            assert_holds(toy.address, block_fp8.SPECS, held := block_fp8.quantised(tensors))
            assert fleet.verify(SOURCES[kind](tensors)).ok
        tensors["up.weight"][290, 3] = torch.nan
        with refusal("NOT_FINITE", "up.weight"):
            fleet.update_weights(SOURCES[kind](tensors))
        assert_holds(toy.address, block_fp8.SPECS, held)
