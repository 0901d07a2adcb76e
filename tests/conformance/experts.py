"""Adapters on packed experts, judged by PEFT's own forward pass."""

import peft

import omnictl
from tests import models

PACKED = ["experts.gate_up_proj", "experts.down_proj"]


def assert_pefts_numbers(subject, fleet, folder, base, tolerance=1e-4, **config):
    """From the live model and from its saved files. PEFT doubles the rank of the gate and the up projection."""
    trainer = models.with_adapter(base, peft.LoraConfig(r=models.MAX_RANK // 2, **config), seed=1)
    trainer.save_pretrained(folder)
    prompt = models.PROMPT[:6]
    for source in (trainer, omnictl.OnEngine(folder)):
        fleet.add_lora("experts", source)
        answer = subject.generate(prompt, 2, "experts")
        assert models.logprob_error(trainer, prompt, answer.tokens, answer.logprobs) < tolerance
        with trainer.disable_adapter():
            assert models.logprob_error(trainer, prompt, answer.tokens, answer.logprobs) > 0.05
        fleet.remove_lora("experts")
