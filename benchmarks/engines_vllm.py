"""omnictl beside vLLM's own `reload_weights` and its adapter from a folder, on one idle `AsyncLLM` a model.

    python -m benchmarks.engines_vllm [smollm2 | moe | FOLDER]... [--rounds N] [--out FILE]

Without a GPU it needs the test platform (tests/platforms/vllm/install.sh).

A pause is how long a request could be held up. For vLLM that is only the time that its worker spends in the call,
without its `pause_generation`. For omnictl it is the worker's time or the closed gate's, whichever is longer.
"""

import asyncio
import functools
import itertools
import os
import time
import uuid

from safetensors.torch import save_file

from benchmarks.engines import LORA, RANK, WARM_UP, Versions, figures, main, ratio, turns
from omnictl_vllm import WorkerExtension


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


async def answer(llm, adapter):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=0, detokenize=False)
    outputs = llm.generate({"prompt_token_ids": [5, 9, 17, 33]}, sampling, uuid.uuid4().hex, lora_request=adapter)
    [output] = [output async for output in outputs]
    return output.outputs[0].token_ids[0], output.outputs[0].cumulative_logprob


async def measure(llm, side, case, rounds):
    """Changes the version every round. Returns the figures, and the engine's answers with each version."""
    calls, pauses, answers = [], [], []
    for turn in turns(rounds):
        await llm.collective_rpc("take_busy_seconds")
        start = time.perf_counter()
        report = await getattr(side, case)(turn % 2)
        calls.append(time.perf_counter() - start)
        [busy] = await llm.collective_rpc("take_busy_seconds")
        pauses.append(max(busy, report.pause_seconds if report else 0))
        if turn in (WARM_UP, WARM_UP + 1):
            answers.append(await answer(llm, side.adapter if case.startswith("adapter") else None))
    return figures(calls, pauses, report if case.startswith("weights") else None), answers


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

    result = versions.describe()
    for case in cases:
        (vllm, expected), (mine, answers) = theirs[case], ours[case]
        assert answers == expected and answers[0] != answers[1], f"{case}: {answers} against vLLM's {expected}"
        result[case] = {"vllm": vllm, "omnictl": mine, "ratio": ratio(mine, vllm)}
    return result


if __name__ == "__main__":
    # The second engine starts after gRPC has, so it must not fork.
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    main(__doc__, "vllm", lambda *case: asyncio.run(compare(*case)))
