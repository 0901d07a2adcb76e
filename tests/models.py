"""Seeded tiny language models and adapters, and what transformers and PEFT make of them.

Use this outside an engine's process: engines patch transformers. Checkpoints are fp32 and split over two ranks.
"""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file

KINDS = ("llama", "tied", "moe")
VOCABULARY = 256
#: Longer than a block of any engine's prefix cache, so that a repeat hits the cache.
PROMPT = [3 + (7 * i * i + 11 * i) % (VOCABULARY - 3) for i in range(140)]
#: No adapter here has a higher rank.
MAX_RANK = 8

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def cached(name, build, source=__file__) -> Path:
    """A folder that `build(folder)` fills once for each text of the file `source`, and that later runs reuse."""
    key = hashlib.sha256(Path(source).read_bytes() + version("transformers").encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"omnictl-test-models-{os.getuid()}" / key / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            with torch.random.fork_rng(devices=[]):
                build(scratch)
            scratch.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process built it first.
                raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder


def config(kind):
    from transformers import LlamaConfig, Qwen3MoeConfig

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tie_word_embeddings": kind == "tied",
    }
    if kind == "moe":
        return Qwen3MoeConfig(**sizes, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    return LlamaConfig(**sizes)


def save_tokenizer(folder):
    """Token `i` is the word "t<i>"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}t1"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


def text(tokens) -> str:
    return " ".join(f"t{token}" for token in tokens)


def checkpoint(kind, weights) -> Path:
    """The folder of weights "a" or "b" of one of `KINDS`. The two differ in every tensor."""

    def build(folder):
        from transformers import AutoModelForCausalLM

        torch.manual_seed("ab".index(weights))
        model = AutoModelForCausalLM.from_config(config(kind), dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.data.uniform_(0.7, 1.3)
            elif name.endswith("mlp.gate.weight"):
                parameter.data.normal_(std=0.3)
        model.save_pretrained(folder)
        save_tokenizer(folder)

    return cached(f"{kind}-{weights}", build)


def tensors(kind, weights) -> dict[str, torch.Tensor]:
    return load_file(checkpoint(kind, weights) / "model.safetensors")


def model(kind, weights):
    """A new transformers model, as a trainer holds it."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint(kind, weights), dtype=torch.float32).eval()


def lora_config(kind, adapter):
    """Adapter "x" is plain. Adapter "y" has rsLoRA, ranks and alphas by module, and only parts of fused layers."""
    from peft import LoraConfig

    if adapter == "x":
        targets = ATTENTION if kind == "moe" else ATTENTION + MLP
        return LoraConfig(r=MAX_RANK, lora_alpha=2 * MAX_RANK, target_modules=targets, task_type="CAUSAL_LM")
    return LoraConfig(
        r=4,
        lora_alpha=6,
        use_rslora=True,
        target_modules=["q_proj", "v_proj", "o_proj"] + ([] if kind == "moe" else ["up_proj"]),
        rank_pattern={"v_proj": 2, "layers.1.self_attn.o_proj": MAX_RANK},
        alpha_pattern={"q_proj": 3},
        task_type="CAUSAL_LM",
    )


def with_adapter(base, lora, seed, std=0.05):
    """Wraps any module in a PEFT adapter with seeded values. PEFT's own `lora_B` is zero, which would prove nothing."""
    from peft import get_peft_model

    wrapped = get_peft_model(base, lora)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(wrapped.named_parameters()):
        if any(part in name for part in ("lora_A", "lora_B", "lora_embedding")):
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * std)
    return wrapped.eval()


def peft_model(kind, weights, adapter):
    """A new PEFT model. Adapters "x" and "y" have the same values on either base."""
    return with_adapter(model(kind, weights), lora_config(kind, adapter), seed="xy".index(adapter))


def adapter_folder(kind, adapter) -> Path:
    return cached(f"{kind}-{adapter}", lambda folder: peft_model(kind, "a", adapter).save_pretrained(folder))


@functools.cache
def reference(kind, weights, adapter=None):
    """A cold load, shared between tests: do not change it."""
    return peft_model(kind, weights, adapter) if adapter else model(kind, weights)


def logprob_error(causal_lm, prompt, tokens, logprobs) -> float:
    """How far a greedy completion is from what `causal_lm` gives.

    The model scores the engine's own tokens, so a near tie that the engine breaks the other way does no harm.
    """
    assert len(tokens) == len(logprobs) > 0
    with torch.no_grad():
        logits = causal_lm(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    scores = logits.float().log_softmax(-1)
    chosen = scores[range(len(tokens)), list(tokens)]
    errors = torch.cat([chosen - torch.tensor(logprobs), scores.max(-1).values - chosen])
    return errors.abs().nan_to_num(nan=torch.inf).max().item()
