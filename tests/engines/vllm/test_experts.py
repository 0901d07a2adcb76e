"""Qwen3-VL's MoE, whose checkpoint packs the experts, so that vLLM takes their adapter stacked."""

import pytest
import torch
import transformers

import omnictl
from tests import models
from tests.conformance import refusal
from tests.conformance.experts import PACKED, assert_pefts_numbers
from tests.engines.vllm import architectures
from tests.engines.vllm.subject import ADAPTERS, attached


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trainers_save_and_its_adapter_on_packed_experts_give_pefts_numbers(tmp_path):
    def trained():
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        for parameter in model.parameters():
            parameter.data *= 1.25
        return model

    folder, options = architectures.qwen3_vl_moe(), {**ADAPTERS, "language_model_only": True}
    with attached(tmp_path, "LLM", model=folder, **options) as subject, omnictl.connect(subject.address) as fleet:
        trained().save_pretrained(tmp_path / "weights")
        fleet.update_weights(omnictl.OnEngine(tmp_path / "weights"))
        assert_pefts_numbers(
            subject, fleet, tmp_path, trained(), target_modules=models.ATTENTION, target_parameters=PACKED
        )
        with refusal("BAD_ADAPTER", "all three projections"):
            assert_pefts_numbers(subject, fleet, tmp_path, trained(), target_modules=[], target_parameters=PACKED[1:])
