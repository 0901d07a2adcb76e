"""A short run of transformers' Trainer that compares the engine with the trainer at every step.

Run as a module under torchrun, it trains under DDP and FSDP2, with full weights and with an adapter.
"""

import itertools
import sys
from pathlib import Path

import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

import omnictl
from omnictl.trainers.transformers import SyncCallback
from tests import models
from tests.trainers.sharded.push import sharded

KIND, STEPS = "tied", 2
TEXTS = [{"input_ids": models.PROMPT[i : i + 8], "labels": models.PROMPT[i : i + 8]} for i in range(8)]
PARALLEL = list(itertools.product(("ddp", "fsdp2"), ("full", "adapter", "merged")))


def served(address, model, lora=None):
    """The engine's log-probabilities, once they are known to be those of `model`."""
    prompt, options = models.PROMPT[:8], {"max_new_tokens": 2, "adapter": lora, "ignore_eos": True}
    with omnictl.connect(address) as fleet:
        answer = fleet.call("generate", args=(prompt,), kwargs=options)[0].value
    assert models.logprob_error(model, prompt, answer["tokens"], answer["logprobs"]) < 1e-3
    return answer["logprobs"]


class Compare(TrainerCallback):
    def __init__(self, address, lora):
        self.address, self.lora, self.answers = address, lora, []

    def on_step_end(self, *_, model, **__):
        self.answers.append(served(self.address, model, self.lora))

    on_train_begin = on_step_end


def train(address, folder, model, lora=None, base=True, resume=None, **arguments):
    """Returns the engine's answer at the start and after each step."""
    defaults = {"max_steps": STEPS, "learning_rate": 3e-3, "per_device_train_batch_size": 2, "save_strategy": "no"}
    config = TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **defaults | arguments)
    callbacks = [SyncCallback(address, lora=lora, base=base), compare := Compare(address, lora)]
    trainer = Trainer(model, config, train_dataset=TEXTS, eval_dataset=TEXTS, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    for before, after in itertools.pairwise(compare.answers):
        assert max(abs(a - b) for a, b in zip(before, after, strict=True)) > 2e-3, "the step was too small to tell"
    return compare.answers


if __name__ == "__main__":
    address, folder = sys.argv[1:]
    dist.init_process_group("gloo")
    for parallel, sent in PARALLEL:
        model = models.model(KIND, "a") if sent == "full" else models.peft_model(KIND, "b", "y")
        if parallel == "fsdp2":
            # accelerate shards only on accelerators. The mark keeps it from adding DDP.
            sharded(model)._is_accelerate_prepared = True
        answers = train(address, folder, model, "policy" if sent == "adapter" else None)
        Path(folder, f"{parallel}-{sent}.{dist.get_rank()}").write_text(str(len(answers)))
    dist.destroy_process_group()
