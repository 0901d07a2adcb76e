"""A trainer's tensors are fitted to the engine's checkpoint, also where the engine reads them itself."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import omnictl
from omnictl.worker import files
from tests.conformance.base import refusal
from tests.helpers.toy import Toy, assert_holds, random_like
from tests.unit.trainers import model, train

ON_THE_HUB = {
    "language_model.model.layers.0.mlp.experts.gate_up_proj": ((3, 4, 10), torch.float32, 2),
    "language_model.model.layers.0.mlp.experts.down_proj": ((3, 6, 4), torch.bfloat16, 1),
    "vision_tower.vision_model.norm.weight": ((4,), torch.float32),
}


@pytest.mark.parametrize("bucket", [64, 1 << 20])
def test_each_rank_reads_its_slices_of_renamed_and_transposed_tensors(tmp_path, monkeypatch, bucket):
    monkeypatch.setattr(files, "BUCKET_BYTES", bucket)
    with Toy(ON_THE_HUB, 2) as toy, omnictl.connect(toy.address, timeout=60) as fleet:
        for seed in (1, 2):
            weights = random_like(ON_THE_HUB, seed)
            gate_up, down, norm = weights.values()
            in_memory = {
                "model.language_model.layers.0.mlp.experts.gate_up_proj": gate_up.mT.contiguous(),
                "model.language_model.layers.0.mlp.experts.down_proj": down.mT.contiguous(),
                "model.vision_tower.norm.weight": norm,
            }
            save_file(in_memory, tmp_path / "model.safetensors")
            fleet.update_weights(omnictl.OnEngine(tmp_path))
            assert_holds(toy.address, ON_THE_HUB, weights)


@pytest.mark.parametrize("loaded", [False, True], ids=["built from its config", "loaded"])
def test_a_vision_models_state_dict_may_bring_its_tied_head(tmp_path, loaded):
    config = model("llava").config
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True
    served, trainer = (transformers.LlavaForConditionalGeneration(config) for _ in range(2))
    if loaded:
        served.save_pretrained(tmp_path)
        served = type(served).from_pretrained(tmp_path)
    assert served.lm_head.weight is served.get_input_embeddings().weight
    with omnictl.serve(served, listen="127.0.0.1:0") as server, omnictl.connect(server.address, timeout=60) as fleet:
        for form in (dict, lambda tensors: iter(tensors.items())):
            fleet.update_weights(form(train(trainer).state_dict()))
            torch.testing.assert_close(served.state_dict(), trainer.state_dict(), rtol=0, atol=0)


def test_a_vocabulary_that_is_rounded_up_is_taken_and_one_with_added_tokens_is_refused():
    served, trainer = model(), train(model())
    with omnictl.serve(served, listen="127.0.0.1:0") as server, omnictl.connect(server.address, timeout=60) as fleet:
        trainer.resize_token_embeddings(32 + 130, pad_to_multiple_of=64, mean_resizing=False)
        with refusal("SHAPE_MISMATCH", "added tokens"):
            fleet.update_weights(trainer)
        trainer.resize_token_embeddings(32, pad_to_multiple_of=64, mean_resizing=False)
        fleet.update_weights(trainer)
    cut = {name: tensor[:32] for name, tensor in trainer.state_dict().items()}
    torch.testing.assert_close(served.state_dict(), cut, rtol=0, atol=0)
