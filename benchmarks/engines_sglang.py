"""omnictl beside SGLang's own `update_weights_from_tensor`, on one `sglang.Engine` a model.

    python -m benchmarks.engines_sglang [MODEL ...] [--rounds N] [--out FILE]

Without a GPU it needs the test platform (tests/platforms/sglang/install.sh).
"""

import argparse
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file

import omnictl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CPU = {"device": "cpu", "attention_backend": "torch_native", "disable_cuda_graph": True, "sleep_on_idle": True}
GPU = {"attention_backend": "triton", "sampling_backend": "pytorch", "disable_cuda_graph": True}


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


def own_update(engine, tensors, load_format):
    """Returns the pause: from `begin_weight_update` to the end, without the serialising, which can come before it."""
    from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    payload = list(tensors.items())
    if load_format:
        bucket = FlattenedTensorBucket(payload)
        payload = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
    serialised = [MultiprocessingSerializer.serialize(payload)]
    request = UpdateWeightsFromTensorReqInput(serialized_named_tensors=serialised, load_format=load_format)
    start = time.perf_counter()
    engine.begin_weight_update()
    done, message = engine.loop.run_until_complete(engine.tokenizer_manager.update_weights_from_tensor(request))
    engine.end_weight_update()
    assert done, message
    return time.perf_counter() - start


def answer(engine):
    sampling = {"temperature": 0, "max_new_tokens": 2, "ignore_eos": True}
    reply = engine.generate(input_ids=[5, 9, 17, 33], sampling_params=sampling, return_logprob=True)
    time.sleep(0.5)  # SGLang's own update fails while the overlap scheduler still holds the last step.
    return reply["meta_info"]["output_token_logprobs"]


def measure(engine, update, versions, rounds):
    """Changes the weights every round. Returns the figures, and the engine's answers with each version."""
    calls, pauses = [], []
    for turn in range(rounds + 2):
        start = time.perf_counter()
        pauses.append(update(versions[turn % 2]))
        calls.append(time.perf_counter() - start)
    answers = []
    for tensors in versions:
        update(tensors)
        answers.append(answer(engine))
    figures = {"first_call_ms": round(calls[0] * 1e3, 1), "call_ms": spread(calls[2:]), "pause_ms": spread(pauses[2:])}
    print(figures, file=sys.stderr, flush=True)
    return figures, answers


def spread(seconds):
    return {
        name: round(of(seconds) * 1e3, 1) for name, of in {"median": statistics.median, "min": min, "max": max}.items()
    }


def compare(path, rounds):
    import sglang

    def versions():  # SGLang's serialiser moves CPU tensors into shared memory, so each side gets its own.
        old = {
            name: tensor.to(DEVICE, copy=True) for name, tensor in load_file(Path(path, "model.safetensors")).items()
        }
        return [{name: tensor * 1.05 for name, tensor in old.items()}, old]

    sizes = {"context_length": 256, "max_total_tokens": 1024, "max_running_requests": 4}
    options = {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "host": "127.0.0.1",
        **(CPU if DEVICE == "cpu" else GPU),
    }
    with sglang.Engine(model_path=path, **sizes, **options) as engine:
        ways, answers, reports = {}, [], []
        for name, load_format in {"update_weights_from_tensor": None, "flattened_bucket": "flattened_bucket"}.items():
            ways[name], seen = measure(
                engine, lambda new, f=load_format: own_update(engine, new, f), versions(), rounds
            )
            answers.append(seen)
        with omnictl.attach(engine, listen="127.0.0.1:0") as replica, omnictl.connect(replica.address) as fleet:

            def update(tensors):
                reports.append(fleet.update_weights(tensors))
                return reports[-1].pause_seconds

            ours, seen = measure(engine, update, versions(), rounds)
    assert all(other == seen for other in answers) and seen[0] != seen[1], "the ways do not give the same answers"
    last = reports[-1]
    return {
        "tensors": last.tensors,
        "bytes": last.bytes,
        "transport": last.transport,
        "load_average": round(os.getloadavg()[0], 1),
        "replayed_share": round(last.replayed_bytes / (last.replayed_bytes + last.reloaded_bytes), 4),
        "sglang": ways,
        "omnictl": ours,
        # Against SGLang's better way for each figure.
        "ratio": {
            figure: round(ours[figure]["median"] / min(way[figure]["median"] for way in ways.values()), 2)
            for figure in ("pause_ms", "call_ms")
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2", "moe"], help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    result = {
        "hardware": torch.cuda.get_device_name()
        if DEVICE == "cuda"
        else f"{os.cpu_count()} {platform.machine()} cores",
        "versions": {name: version(name) for name in ("sglang", "torch", "omnictl-rl")},
        "rounds": arguments.rounds,
    }
    with tempfile.TemporaryDirectory() as root:
        paths = {name: MODELS[name](f"{root}/{name}") for name in arguments.models}
        for name, path in paths.items():
            # torch's TCP rendezvous listens on every interface.
            os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{root}/{name}.rendezvous"
            if DEVICE == "cpu":
                from sglang_testcpu import environment

                os.environ.update(environment(tempfile.mkdtemp(dir=root)))
            result[name] = compare(path, arguments.rounds)
    text = json.dumps(result, indent=2)
    print(text)
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
