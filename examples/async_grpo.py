"""GRPO in which vLLM samples while the trainer learns. docs/trainers.md has the commands.

The task is a toy that any model can learn: use tokens from the first quarter of the vocabulary. For each step it prints
the reward, and which versions of the policy made the samples.
"""

import argparse
import collections
import contextlib
import functools
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import omnictl

#: Each step has a group of samples for each prompt.
PROMPTS = [[5, 17, 99], [42, 8, 150], [200, 77, 31], [120, 64, 11]]
GROUP_SIZE, TOKENS = 8, 4
#: How many steps' samples the engine works on at a time.
STEPS_AHEAD = 2
MOST_WEIGHT = 2.0


class Group(NamedTuple):
    """Samples for one prompt, a row each."""

    prompt: list[int]
    tokens: torch.Tensor
    logprobs: torch.Tensor
    rewards: torch.Tensor
    #: The versions of the policy that made them. There are several only if an update had in_flight="keep".
    versions: list[int]


def sample(url, adapter, vocabulary, length, prompt):
    sampling = {"n": GROUP_SIZE, "temperature": 1, "top_p": 1, "top_k": -1, "max_tokens": length, "ignore_eos": True}
    returned = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    body = json.dumps({"model": adapter, "prompt": prompt, **sampling, **returned}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as reply:
        choices = json.load(reply)["choices"]
        versions = reply.headers["omnictl-adapter-version" if adapter else "omnictl-version"]
    tokens = torch.tensor([choice["token_ids"] for choice in choices])
    logprobs = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices])
    rewards = (tokens < vocabulary // 4).float().mean(1)
    return Group(prompt, tokens, logprobs, rewards, [int(version) for version in versions.split(",")])


def rollouts(url, adapter, vocabulary, length):
    """Yields each step's groups, and asks for later ones meanwhile."""
    request = functools.partial(sample, url, adapter, vocabulary, length)
    with ThreadPoolExecutor(STEPS_AHEAD * len(PROMPTS)) as pool:
        asked = collections.deque(pool.map(request, PROMPTS) for _ in range(STEPS_AHEAD))
        while True:
            groups = list(asked.popleft())
            asked.append(pool.map(request, PROMPTS))
            yield groups


def logprobs_of(model, group):
    tokens = group.tokens.to(model.device)
    prompts = torch.tensor(group.prompt, device=model.device).expand(len(tokens), -1)
    logits = model(torch.cat([prompts, tokens], 1)).logits[:, len(group.prompt) - 1 : -1]
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def learn(model, optimizer, groups):
    """The samples are a few versions old, which truncated importance weights correct for."""
    for group in groups:
        rewards = group.rewards.to(model.device)[:, None]
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        logprobs = logprobs_of(model, group)
        weights = (logprobs.detach() - group.logprobs.to(model.device)).exp().clamp(max=MOST_WEIGHT)
        (-(weights * advantages * logprobs).mean() / len(groups)).backward()
    optimizer.step()
    optimizer.zero_grad()


def train(model, replica, url, adapter, steps, learning_rate):
    """Yields the version that the model was given at the start of each step, and the groups that it then learnt from.

    Step 0 only gives the engine its first policy. The three lines that keep the engine in step are marked.
    """
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    batches = rollouts(url, adapter, model.config.vocab_size, TOKENS)
    with omnictl.connect(replica) as fleet, contextlib.closing(batches):  # 1
        for step in range(steps + 1):
            pending = fleet.start_add_lora(adapter, model) if adapter else fleet.start_update(model)  # 2
            groups = next(batches) if step else []
            learn(model, optimizer, groups)
            yield pending.result().version, groups  # 3


def with_adapter(model, rank=8):
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the checkpoint that the server was started on")
    parser.add_argument("replica", help="the server's omnictl address")
    parser.add_argument("url", help="the server's own address, such as http://127.0.0.1:8000")
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--learning-rate", type=float, help="the default suits a tiny model")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    model, adapter, rate = (with_adapter(model), "policy", 2e-2) if args.lora else (model, None, 3e-3)
    for version, groups in train(model, args.replica, args.url, adapter, args.steps, args.learning_rate or rate):
        if groups:
            reward = torch.cat([group.rewards for group in groups]).mean().item()
            sampled = sorted({old for group in groups for old in group.versions})
            print(json.dumps({"version": version, "reward": round(reward, 3), "sampled_by": sampled}), flush=True)


if __name__ == "__main__":
    main()
