"""A user's TRL script with `use_vllm`, for an environment that has vLLM: python -m THIS START ADDRESS URL OUTPUT."""

import sys

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer

import omnictl
from omnictl.trainers.trl import use_omnictl

start, address, url, output = sys.argv[1:]
use_omnictl(address)


def reward(completion_ids, **_):
    return [float(sum(tokens)) for tokens in completion_ids]


common = {
    "vllm_server_base_url": url,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "logging_steps": 1,
}
common |= {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 4, "max_steps": 3}
inputs = {
    "train_dataset": Dataset.from_list([{"prompt": "t5 t6"}] * 4),
    "processing_class": AutoTokenizer.from_pretrained(start, eos_token="t2"),
}

config = GRPOConfig(output, use_vllm=True, vllm_mode="server", learning_rate=1e-2, **common)
trainer = GRPOTrainer(start, reward, config, **inputs)
trainer.train()
gaps = [step["sampling/sampling_logp_difference/max"] for step in trainer.state.log_history if "reward" in step]
assert gaps and max(gaps) < 1e-3, gaps

# Its training step needs a GPU's attention kernel, so this takes only its step of synchronising.
torch.cuda.get_device_name = lambda _device: "cpu"
trainer = AsyncGRPOTrainer(start, reward, AsyncGRPOConfig(output, **common), **inputs)
trainer.weight_transfer.init_weight_transfer()
with torch.no_grad():
    for parameter in trainer.model.parameters():
        parameter.mul_(1.5)
trainer._sync_weight()
with omnictl.connect(address) as fleet:
    assert fleet.verify(trainer.model).ok and trainer.model_version == 1
