"""A trainer's tensors are fitted to the engine's checkpoint on the way: its quantisation, vocabulary and experts."""

import pytest
import torch
from safetensors.torch import save_file

import omnictl
from omnictl.owner.scales import Fp8Scales
from tests.conformance import refusal
from tests.helpers import block_fp8
from tests.helpers.toy import Toy, assert_holds, random_like


def saved(tensors, folder):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def in_shards(tensors, _folder):
    return [pair for source in block_fp8.flat_shards(tensors, 5) for pair in source.items()]


def transposed(tensors, _folder):
    return {name: tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}


SOURCES = {
    "mapping": lambda tensors, _: tensors,
    "transposed": transposed,
    "generator": lambda tensors, _: iter(tensors.items()),
    "shards": in_shards,
    "path": saved,
    "on engine": lambda tensors, folder: omnictl.OnEngine(saved(tensors, folder)),
}


@pytest.fixture(scope="module")
def fp8_engine():
    with Toy(block_fp8.SPECS, 2) as toy:
        yield toy.address


@pytest.mark.parametrize("kind", SOURCES)
def test_a_block_fp8_engine_takes_unquantised_weights(fp8_engine, tmp_path, kind):
    with omnictl.connect(fp8_engine) as fleet:
        for seed, (dtype, budget) in enumerate(
            [(torch.bfloat16, None), (torch.float32, 30_000), (torch.float32, None)]
        ):
            tensors = block_fp8.weights(seed + 10 * len(kind), dtype)
            report = fleet.update_weights(SOURCES[kind](tensors, tmp_path), max_staging_bytes=budget)
            assert_holds(fp8_engine, block_fp8.SPECS, block_fp8.quantised(tensors))
            assert report.wire_bytes < 1.02 * sum(tensor.numel() for tensor in tensors.values())
        if kind != "on engine":
            assert fleet.verify(SOURCES[kind](tensors, tmp_path)).ok
            tensors["down.weight"][5, 200] = tensors["down.weight"][:, 128:256].abs().max() * 2
            mismatched = fleet.verify(SOURCES[kind](tensors, tmp_path)).mismatched
            assert mismatched == ["down.weight", "down.weight_scale"]


def test_quantised_weights_go_as_deltas_in_the_background_and_as_they_are(fp8_engine):
    tensors = block_fp8.weights(1)
    with omnictl.connect(fp8_engine) as fleet:
        whole = fleet.start_update(tensors, delta=True).result().wire_bytes
        tensors["up.weight"][200, :9] *= -1
        assert fleet.update_weights(tensors, delta=True).wire_bytes < whole / 100
        assert_holds(fp8_engine, block_fp8.SPECS, block_fp8.quantised(tensors))
        fleet.update_weights(held := block_fp8.quantised(block_fp8.weights(2)))
        assert_holds(fp8_engine, block_fp8.SPECS, held)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", SOURCES)
def test_quantising_does_not_hide_a_value_that_is_not_finite(fp8_engine, tmp_path, kind, value):
    old, new = block_fp8.weights(3), block_fp8.weights(4)
    new["up.weight"][290, 3] = value
    with omnictl.connect(fp8_engine) as fleet:
        fleet.update_weights(old)
        with refusal("NOT_FINITE", "up.weight"):
            fleet.update_weights(SOURCES[kind](new, tmp_path))
    assert_holds(fp8_engine, block_fp8.SPECS, block_fp8.quantised(old))


def test_values_never_go_with_the_scales_of_earlier_ones(fp8_engine, monkeypatch):
    tensors, measure = block_fp8.weights(5), Fp8Scales.measure

    def measure_and_step(*arguments):
        measure(*arguments)
        tensors["down.weight"].data.div_(2)

    monkeypatch.setattr(Fp8Scales, "measure", measure_and_step)
    with omnictl.connect(fp8_engine) as fleet, refusal("SOURCE_CHANGED", "down.weight"):
        fleet.update_weights(tensors)


FP8, FLOAT, BYTE, INT = block_fp8.FP8, torch.float32, torch.uint8, torch.int32
FORMATS = {
    "one scale a tensor": {"weight": ((256, 256), FP8), "weight_scale": ((), FLOAT)},
    "one scale a channel": {"weight": ((256, 256), FP8), "weight_scale": ((256, 1), FLOAT)},
    "[4, 4] scales": {"weight": ((256, 256), FP8), "weight_scale_inv": ((4, 4), FLOAT)},
    "int8": {"weight": ((256, 256), torch.int8), "weight_scale": ((256, 1), FLOAT)},
    "MXFP8": {"weight": ((256, 256), FP8), "weight_scale": ((256, 8), BYTE)},
    "NVFP4": {"weight": ((256, 128), BYTE), "weight_scale": ((256, 16), FP8), "weight_scale_2": ((), FLOAT)},
    "AWQ": {"qweight": ((256, 32), INT), "scales": ((2, 256), torch.float16)},
    "packed format": {"weight_packed": ((256, 32), INT), "weight_scale": ((256, 2), FLOAT)},
}


@pytest.mark.parametrize("name", FORMATS)
def test_any_other_format_is_refused_by_its_name(name):
    specs = {f"up.{key}": spec for key, spec in FORMATS[name].items()}
    with Toy(specs) as toy, omnictl.connect(toy.address) as fleet:
        for form in (dict, iter):
            with refusal("DTYPE_MISMATCH", "up.weight", name):
                fleet.update_weights(form([("up.weight", torch.ones(256, 256))]))
        fleet.update_weights(tensors := random_like(specs, 0))
        assert_holds(toy.address, specs, tensors)


VOCABULARY = {"model.embed_tokens.weight": ((50, 6), FLOAT, 0), "lm_head.bias": ((50,), FLOAT), "w": ((50,), FLOAT)}


def padded(tensors, rows, value, names=("model.embed_tokens.weight", "lm_head.bias")):
    extra = {name: tensors[name].new_full((rows - 50, *tensors[name].shape[1:]), value) for name in names}
    return tensors | {name: torch.cat([tensors[name], extra[name]]) for name in names}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_vocabularys_padding_is_dropped_and_added_tokens_are_refused(tmp_path, kind):
    with Toy(VOCABULARY, 2) as toy, omnictl.connect(toy.address) as fleet:
        for seed, (rows, value) in enumerate([(128, 1), (53, 0)]):
            tensors = random_like(VOCABULARY, seed)
            fleet.update_weights(SOURCES[kind](padded(tensors, rows, value), tmp_path))
            assert kind == "on engine" or fleet.verify(SOURCES[kind](padded(tensors, rows, value), tmp_path)).ok
            assert_holds(toy.address, VOCABULARY, tensors)
        with refusal("SHAPE_MISMATCH", "added tokens"):
            fleet.update_weights(SOURCES[kind](padded(random_like(VOCABULARY, 2), 53, 1), tmp_path))
        with refusal("SHAPE_MISMATCH", "w is [64]"):
            fleet.update_weights(SOURCES[kind](padded(random_like(VOCABULARY, 2), 64, 0, ["w"]), tmp_path))
        assert_holds(toy.address, VOCABULARY, tensors)


@pytest.mark.parametrize("kind", SOURCES)
def test_packed_experts_reach_an_engine_that_has_one_tensor_an_expert(tmp_path, kind):
    shapes = {"gate_proj": (4, 6), "up_proj": (4, 6), "down_proj": (6, 4)}
    specs = {f"mlp.experts.{n}.{part}.weight": (shapes[part], FLOAT, n % 2) for n in range(3) for part in shapes}
    tensors = random_like(specs, 0)
    stacks = {part: torch.stack([tensors[f"mlp.experts.{n}.{part}.weight"] for n in range(3)]) for part in shapes}
    packed = {
        "mlp.experts.gate_up_proj": torch.cat([stacks["gate_proj"], stacks["up_proj"]], 1),
        "mlp.experts.down_proj": stacks["down_proj"],
    }
    with Toy(specs, 2) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(SOURCES[kind](packed, tmp_path))
        assert_holds(toy.address, specs, tensors)
