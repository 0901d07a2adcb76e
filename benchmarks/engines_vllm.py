"""omnictl beside vLLM's own `reload_weights` and its adapter from a folder, on one idle `AsyncLLM` a model.

    python -m benchmarks.engines_vllm [smollm2 | moe | FOLDER]... [--rounds N] [--out FILE]

Without a GPU it needs the test platform (tests/platforms/vllm/install.sh).

A pause is how long a request could be held up. For vLLM that is only the time that its worker spends in the call,
without its `pause_generation`. For omnictl it is the worker's time or the closed gate's, whichever is longer.
"""

import argparse
import asyncio
import functools
import itertools
import json
import os
import platform
import shutil
import tempfile
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.engines_sglang import moe, smollm2, spread
from omnictl_vllm import WorkerExtension

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = {"smollm2": smollm2, "moe": moe}
RANK = 16
LORA = {
    "peft_type": "LORA",
    "r": RANK,
    "lora_alpha": 2 * RANK,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
}


class Stopwatch(WorkerExtension):
    """Adds up the time that the worker's thread spends on either side's calls."""

    busy_seconds = None

    def take_busy_seconds(self):
        if self.busy_seconds is None:
            for name in ("reload_weights", "add_lora", "remove_lora", "omnictl_execute"):
                setattr(self, name, functools.partial(self.timed, getattr(self, name)))
        seconds, self.busy_seconds = self.busy_seconds, 0.0
        return seconds

    def timed(self, method, *args, **kwargs):
        start = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            self.busy_seconds += time.perf_counter() - start


class Own:
    """vLLM's ways. Each takes the index of a version."""

    def __init__(self, llm, versions):
        self.llm, self.versions, self.ids, self.adapter = llm, versions, itertools.count(1), None

    async def weights_from_folder(self, index):
        await self.llm.pause_generation(mode="wait")
        await self.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(self.versions.folders[index])})
        await self.llm.resume_generation()

    async def weights_from_memory(self, index):
        save_file(self.versions.weights[index], self.versions.folders[index] / "model.safetensors")
        await self.weights_from_folder(index)

    async def adapter_from_folder(self, index):
        from vllm.lora.request import LoRARequest

        old, new = self.adapter, next(self.ids)
        self.adapter = LoRARequest(f"own-{new}", new, str(self.versions.adapter_folders[index]))
        await self.llm.add_lora(self.adapter)
        if old is not None:
            await self.llm.remove_lora(old.lora_int_id)

    async def adapter_from_memory(self, index):
        self.versions.save_adapter(index)
        await self.adapter_from_folder(index)


class Ours:
    """omnictl's ways. Each returns its report."""

    def __init__(self, fleet, versions):
        from vllm.lora.request import LoRARequest

        self.fleet, self.versions, self.adapter = fleet, versions, LoRARequest("policy", 1, "omnictl")

    async def weights_from_folder(self, index):
        from omnictl import OnEngine

        return await asyncio.to_thread(self.fleet.update_weights, OnEngine(str(self.versions.folders[index])))

    async def weights_from_memory(self, index):
        return await asyncio.to_thread(self.fleet.update_weights, self.versions.weights[index])

    async def adapter_from_folder(self, index):
        from omnictl import OnEngine

        folder = OnEngine(str(self.versions.adapter_folders[index]))
        return await asyncio.to_thread(self.fleet.add_lora, "policy", folder)

    async def adapter_from_memory(self, index):
        return await asyncio.to_thread(self.fleet.add_lora, "policy", self.versions.adapters[index], config=LORA)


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


async def answer(llm, adapter):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=0, detokenize=False)
    outputs = llm.generate({"prompt_token_ids": [5, 9, 17, 33]}, sampling, uuid.uuid4().hex, lora_request=adapter)
    [output] = [output async for output in outputs]
    return output.outputs[0].token_ids[0], output.outputs[0].cumulative_logprob


async def measure(llm, side, case, rounds):
    """Changes the version every round. Returns the figures, and the engine's answers with each version."""
    calls, pauses, answers = [], [], []
    for turn in range(2 + rounds + rounds % 2):  # An even count, so that each case ends on the same version.
        await llm.collective_rpc("take_busy_seconds")
        start = time.perf_counter()
        report = await getattr(side, case)(turn % 2)
        calls.append(time.perf_counter() - start)
        [busy] = await llm.collective_rpc("take_busy_seconds")
        pauses.append(max(busy, report.pause_seconds if report else 0))
        if turn in (2, 3):
            answers.append(await answer(llm, side.adapter if case.startswith("adapter") else None))
    figures = {"first_call_ms": round(calls[0] * 1e3, 1), "call_ms": spread(calls[2:]), "pause_ms": spread(pauses[2:])}
    if report and case.startswith("weights"):
        figures["transport"] = report.transport
        figures["replayed_share"] = round(report.replayed_bytes / (report.replayed_bytes + report.reloaded_bytes), 4)
    return figures, answers


async def compare(path, root, rounds):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    import omnictl

    options = {"dtype": "bfloat16", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 256}
    lora = {"enable_lora": True, "max_lora_rank": RANK, "lora_target_modules": ["qkv_proj", "o_proj"]}
    memory = {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.1}
    extension = "benchmarks.engines_vllm.Stopwatch"
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(path, worker_extension_cls=extension, **options, **lora, **memory))
    cases = [f"{what}_from_{source}" for what in ("weights", "adapter") for source in ("folder", "memory")]
    try:
        versions = Versions(path, root)
        # vLLM's ways come first, because an attached engine refuses them.
        own = Own(llm, versions)
        theirs = {case: await measure(llm, own, case, rounds) for case in cases}
        replica = omnictl.attach(llm, listen="127.0.0.1:0")
        with omnictl.connect(replica.address) as fleet:
            await asyncio.to_thread(fleet.wait_ready)
            ours = {case: await measure(llm, Ours(fleet, versions), case, rounds) for case in cases}
        await asyncio.to_thread(replica.close)
    finally:
        llm.shutdown()

    result = {"tensors": len(versions.weights[0]), "bytes": sum(it.nbytes for it in versions.weights[0].values())}
    result["load_average"] = round(os.getloadavg()[0], 1)
    for case in cases:
        (vllm, expected), (mine, answers) = theirs[case], ours[case]
        assert answers == expected and answers[0] != answers[1], f"{case}: {answers} against vLLM's {expected}"
        ratio = {
            figure: round(mine[figure]["median"] / vllm[figure]["median"], 2) for figure in ("pause_ms", "call_ms")
        }
        result[case] = {"vllm": vllm, "omnictl": mine, "ratio": ratio}
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    # The second engine starts after gRPC has, so it must not fork.
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    result = {
        "hardware": torch.cuda.get_device_name() if DEVICE == "cuda" else cores,
        "versions": {name: version(name) for name in ("vllm", "torch", "omnictl-rl")},
        "rounds": arguments.rounds,
    }
    # Folders in memory, which is vLLM's best case.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if shutil.disk_usage("/dev/shm").free > 4 << 30 else None) as root:
        for model in arguments.models:
            path = MODELS[model](root) if model in MODELS else model
            result[model] = asyncio.run(compare(path, root, arguments.rounds))
    text = json.dumps(result, indent=2)
    print(text)
    if arguments.out:
        arguments.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
