"""What the benchmarks beside the engines' own updates share: models, versions to send, figures and the command line."""

import argparse
import json
import os
import platform
import shutil
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP = 2
RANK = 16
LORA = {
    "peft_type": "LORA",
    "r": RANK,
    "lora_alpha": 2 * RANK,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
}


def smollm2(_folder):
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


def smollm2_shapes(folder):
    """For a machine that cannot download it."""
    from transformers import LlamaConfig

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return random(LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **sizes), folder)


def moe(folder):
    from transformers import Qwen3MoeConfig

    sizes = {"hidden_size": 256, "moe_intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(vocab_size=4096, num_hidden_layers=12, num_experts=128, head_dim=64, **sizes)
    return random(config, folder)


def random(config, folder):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


MODELS = {"smollm2": smollm2, "smollm2-shapes": smollm2_shapes, "moe": moe}


class Versions:
    """Two sets of weights and two adapters, in memory and in folders."""

    def __init__(self, path, root):
        first = {name: it.to(DEVICE, copy=True) for name, it in load_file(Path(path, "model.safetensors")).items()}
        self.weights = [{name: tensor * 1.05 for name, tensor in first.items()}, first]
        self.adapters = [self._adapter(first) for _ in range(2)]
        self.folders, self.adapter_folders = ([Path(tempfile.mkdtemp(dir=root)) for _ in range(2)] for _ in range(2))
        for index in range(2):
            shutil.copy(Path(path, "config.json"), self.folders[index])
            save_file(self.weights[index], self.folders[index] / "model.safetensors")
            self.save_adapter(index)

    @staticmethod
    def _adapter(weights):
        adapter = {}
        for name, weight in weights.items():
            if name.split(".")[-2] in LORA["target_modules"]:
                stem = f"base_model.model.{name.removesuffix('.weight')}"
                for half, shape in {"A": (RANK, weight.shape[1]), "B": (len(weight), RANK)}.items():
                    adapter[f"{stem}.lora_{half}.weight"] = 0.03 * torch.randn(shape, device=DEVICE)
        return adapter

    def save_adapter(self, index):
        save_file(self.adapters[index], self.adapter_folders[index] / "adapter_model.safetensors")
        (self.adapter_folders[index] / "adapter_config.json").write_text(json.dumps(LORA))

    def describe(self):
        weights = self.weights[0]
        size = {"tensors": len(weights), "bytes": sum(it.nbytes for it in weights.values())}
        return {**size, "adapter_tensors": len(self.adapters[0]), "load_average": round(os.getloadavg()[0], 1)}


def turns(rounds):
    """An even count, so that each case ends on the same version."""
    return range(WARM_UP + rounds + rounds % 2)


def figures(calls, pauses, report=None):
    """From the seconds of every turn. `report` is omnictl's last, for an update of weights."""
    found = {
        "first_call_ms": round(calls[0] * 1e3, 1),
        "call_ms": spread(calls[WARM_UP:]),
        "pause_ms": spread(pauses[WARM_UP:]),
    }
    if report:
        share = report.replayed_bytes / (report.replayed_bytes + report.reloaded_bytes)
        found |= {"transport": report.transport, "replayed_share": round(share, 4)}
    return found


def spread(seconds):
    return {
        name: round(of(seconds) * 1e3, 1) for name, of in {"median": statistics.median, "min": min, "max": max}.items()
    }


def ratio(ours, *theirs):
    """Against the engine's best way for each figure."""
    return {
        figure: round(ours[figure]["median"] / min(way[figure]["median"] for way in theirs), 2)
        for figure in ("pause_ms", "call_ms")
    }


def main(description, package, compare):
    """Prints what `compare(path, root, rounds)` returns for each model. `root` is a folder for that model alone."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=["smollm2", "moe"], help=f"folders, or any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    result = {
        "hardware": torch.cuda.get_device_name() if DEVICE == "cuda" else cores,
        "versions": {name: version(name) for name in (package, "torch", "omnictl-rl")},
        "rounds": len(turns(arguments.rounds)) - WARM_UP,
    }
    # Folders in memory, which is the engines' best case.
    place = "/dev/shm" if shutil.disk_usage("/dev/shm").free > 4 << 30 else None
    for model in arguments.models:
        with tempfile.TemporaryDirectory(dir=place) as root:
            path = MODELS[model](f"{root}/model") if model in MODELS else model
            result[model] = compare(path, root, arguments.rounds)
    text = json.dumps(result, indent=2)
    print(text)
    if arguments.out:
        arguments.out.write_text(text + "\n")
