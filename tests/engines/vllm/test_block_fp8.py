"""vLLM's own block-fp8 layers, fed from a trainer that knows nothing of fp8."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.conformance import refusal
from tests.engines.vllm.subject import IN_PROCESS, connected
from tests.helpers import block_fp8, fp8_checkpoints
from tests.helpers.toy import raw


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_formula_that_other_tests_go_by_is_that_of_compressed_tensors(dtype):
    weight = block_fp8.weights(0, dtype)["up.weight"][:256]
    ours, theirs = block_fp8.quantise(weight, dtype), fp8_checkpoints.by_compressed_tensors(weight)
    assert list(map(raw, ours)) == list(map(raw, theirs))


def test_an_engine_from_a_block_fp8_checkpoint_takes_unquantised_weights(tmp_path):
    originals = {weights: fp8_checkpoints.unquantised(weights) for weights in "ab"}
    saved = {weights: fp8_checkpoints.quantised(folder) for weights, folder in originals.items()}
    trained = {weights: AutoModelForCausalLM.from_pretrained(folder) for weights, folder in originals.items()}
    with connected(tmp_path, "LLM", model=saved["a"], env=IN_PROCESS) as (subject, fleet):
        cold = subject.answer()[:2]
        for weights, source in (("b", trained["b"]), ("a", iter(trained["a"].state_dict().items()))):
            fleet.update_weights(source)
            assert subject.distance(subject.answer(), fp8_checkpoints.dequantised(originals[weights])) < 1e-3
            assert fleet.verify(trained[weights]).ok
            assert fleet.verify(load_file(saved[weights] / "model.safetensors")).ok
        assert subject.answer()[:2] == cold

        # On the test platform, the first of these layers is written in place and the second is packed.
        quantised = load_file(saved["b"] / "model.safetensors")
        for layer in ("mlp.up_proj", "mlp.down_proj"):
            with refusal("MISSING_TENSOR"):
                unscaled = {name: tensor for name, tensor in quantised.items() if name.endswith(f"{layer}.weight")}
                fleet.update_weights(unscaled, partial=True)
        fleet.update_weights(quantised, keep_previous=True)
        fleet.rollback()
        assert subject.answer()[:2] == cold
