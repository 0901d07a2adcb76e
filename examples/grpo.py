"""TRL's GRPO, sampling from vLLM and SGLang servers that omnictl keeps in step. docs/trl.md has the commands.

The task is a toy that any model can learn: use tokens from the first quarter of the vocabulary. For each step it prints
the reward, and how far the engines' log-probabilities were from the trainer's.

Needs trl==1.20.0, whose `rollout_func` is experimental.
"""

import argparse
import json
import random
import statistics
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from omnictl.trainers.transformers import SyncCallback

TOKENS = 4


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as reply:
        return json.load(reply)


def vllm(url, prompts, lora):
    """The tokens and log-probabilities of one sample for each prompt."""
    sampling = {"temperature": 1, "top_p": 1, "top_k": -1, "max_tokens": TOKENS, "ignore_eos": True}
    body = {"model": lora, "prompt": prompts, "logprobs": 0, "return_token_ids": True, **sampling}
    return [
        (choice["token_ids"], choice["logprobs"]["token_logprobs"])
        for choice in post(f"{url}/v1/completions", body)["choices"]
    ]


def sglang(url, prompts, lora):
    sampling = {"temperature": 1, "top_p": 1, "top_k": -1, "max_new_tokens": TOKENS, "ignore_eos": True}
    body = {"lora_path": lora, "input_ids": prompts, "return_logprob": True, "sampling_params": sampling}
    replies = post(f"{url}/generate", body)
    return [
        (reply["output_ids"], [step[0] for step in reply["meta_info"]["output_token_logprobs"]]) for reply in replies
    ]


@torch.no_grad()
def logprob_error(model, prompts, samples):
    worst = 0.0
    for prompt, (tokens, logprobs) in zip(prompts, samples, strict=True):
        logits = model(torch.tensor([prompt + tokens], device=model.device)).logits[0, len(prompt) - 1 : -1]
        ours = logits.float().log_softmax(-1)[range(len(tokens)), tokens].cpu()
        worst = max(worst, (ours - torch.tensor(logprobs)).abs().nan_to_num(torch.inf).max().item())
    return worst


def train(args, report):
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(model.config.eos_token_id)
    engines = [(vllm, url) for url in args.vllm] + [(sglang, url) for url in args.sglang]
    lora = "policy" if args.lora else None

    def score(tokens):
        return statistics.mean(token < len(tokenizer) // 4 for token in tokens)

    def reward(completion_ids, **_):
        return [float(score(tokens)) for tokens in completion_ids]

    def rollout(texts, trainer):
        """TRL has already repeated each prompt for its group. The engines take turns, so each group has them all."""
        prompts = tokenizer(texts).input_ids
        samples, errors = [None] * len(prompts), {}
        turns = [slice(first, None, len(engines)) for first in range(len(engines))]
        with ThreadPoolExecutor() as pool:
            asked = [
                pool.submit(sample, url, prompts[turn], lora if args.sync else None)
                for (sample, url), turn in zip(engines, turns, strict=True)
            ]
        for (_, url), turn, answer in zip(engines, turns, asked, strict=True):
            samples[turn] = answer.result()
            errors[url] = logprob_error(trainer.model, prompts[turn], samples[turn])
        tokens, logprobs = map(list, zip(*samples, strict=True))
        step = trainer.state.global_step
        report({"step": step, "reward": statistics.mean(reward(tokens)), "logprob_error": errors})
        return {"prompt_ids": prompts, "completion_ids": tokens, "logprobs": logprobs}

    prompts = [{"prompt": tokenizer.decode(random.sample(range(3, len(tokenizer)), 3))} for _ in range(4)]
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            max_steps=args.steps,
            learning_rate=args.learning_rate or (1e-2 if lora else 1e-3),
            lr_scheduler_type="constant",
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=TOKENS,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            reward,
            config,
            train_dataset=Dataset.from_list(prompts),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if lora else None,
            rollout_func=rollout,
            callbacks=[SyncCallback(*args.replicas, lora=lora)] if args.sync else [],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the checkpoint that the servers were started on")
    parser.add_argument("replicas", nargs="+", help="the servers' omnictl addresses")
    parser.add_argument("--vllm", action="append", default=[], metavar="URL", help="a vLLM server to sample from")
    parser.add_argument("--sglang", action="append", default=[], metavar="URL", help="an SGLang server to sample from")
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    parser.add_argument("--no-sync", dest="sync", action="store_false", help="never update the servers")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, help="the default suits a tiny model")
    args = parser.parse_args(argv)
    if not args.vllm + args.sglang:
        parser.error("name a server to sample from, with --vllm or --sglang")
    return args


if __name__ == "__main__":
    train(parse(), lambda record: print(json.dumps(record), flush=True))
