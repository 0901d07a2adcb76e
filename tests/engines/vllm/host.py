"""A user's program: it builds an `LLM` or an `AsyncLLM`, and attaches omnictl to it."""

import functools
import threading
import uuid

from tests.engines.vllm.program import Program, ProgramProcess
from tests.helpers.warm import WarmPython

PRELOAD = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.lora.worker_manager",
    "omnictl.replica.server",
    "omnictl.worker.server",
]
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "block_size": 32,
    "kv_cache_memory_bytes": 32 << 20,
    "worker_extension_cls": "omnictl_vllm.WorkerExtension",
}


@functools.cache
def warm():
    return WarmPython(PRELOAD, scripts=["vllm"])


class Host(Program):
    def build(self, front, options):
        import vllm

        self.is_async, self._one_caller = front == "AsyncLLM", threading.Lock()
        self.llm = self.run(Host._build_async, options) if self.is_async else vllm.LLM(**options)

    async def _build_async(self, options):
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        return AsyncLLM.from_engine_args(AsyncEngineArgs(**options))

    def attach(self, **settings):
        import omnictl

        def attach():
            self.replica = omnictl.attach(self.llm, **{"listen": "127.0.0.1:0", **settings})
            return self.replica.address

        async def on_the_loop():
            return attach()

        return on_the_loop() if self.is_async else attach()

    def generate(self, prompt, tokens, adapter=None, path="omnictl", **sampling):
        """Returns the tokens, their log-probabilities and the versions, of each sample."""
        if self.is_async:
            return self._generate_async(prompt, tokens, adapter, path, sampling)
        with self._one_caller:
            request = greedy(tokens, **sampling)
            [output] = self.llm.generate(as_prompt(prompt), request, lora_request=named(adapter, path), use_tqdm=False)
        return samples(output)

    async def _generate_async(self, prompt, tokens, adapter, path, sampling):
        outputs = [output async for output in self.stream(prompt, tokens, adapter, path, **sampling)]
        return samples(outputs[-1])

    def stream(self, prompt, tokens, adapter=None, path="omnictl", **sampling):
        request = greedy(tokens, **sampling)
        return self.llm.generate(as_prompt(prompt), request, uuid.uuid4().hex, lora_request=named(adapter, path))


def as_prompt(prompt):
    return prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}


def greedy(tokens, **sampling):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "output_kind": RequestOutputKind.FINAL_ONLY}
    return SamplingParams(max_tokens=tokens, **{**defaults, **sampling})


def named(adapter, path="omnictl"):
    from vllm.lora.request import LoRARequest

    return adapter and LoRARequest(adapter, 1, path)


def samples(output):
    return [
        (
            list(sample.token_ids),
            [step[token].logprob for token, step in zip(sample.token_ids, sample.logprobs or (), strict=True)],
            ",".join(span.version for span in sample.weight_versions or ()),
        )
        for sample in output.outputs
    ]


class HostProcess(ProgramProcess):
    def __init__(self, log, env=None, fork=True):
        env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork" if fork else "spawn", **(env or {})}
        super().__init__(Host, log, env, warm() if fork else None)

    def build(self, front, model, **options):
        try:
            self.run(Host.build, front, {**SMALL, "model": str(model), **options})
        except Exception as error:
            raise AssertionError(f"the engine did not start: {error}; {self.log} ends:\n{self.tail()}") from None
        return self
