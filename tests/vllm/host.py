"""Builds an `LLM` or an `AsyncLLM` in a process of its own, as a user's program would, and attaches omnictl to it.

The processes fork from one that has imported vLLM, which is most of the time that a small engine takes to start.
"""

import asyncio
import contextlib
import inspect
import multiprocessing
import os
import signal
import threading
import uuid
from multiprocessing.managers import BaseManager
from pathlib import Path

PRELOAD = ["vllm.entrypoints.llm", "vllm.v1.engine.async_llm", "vllm.v1.worker.gpu_model_runner"]
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "block_size": 32,
    "kv_cache_memory_bytes": 32 << 20,
    "worker_extension_cls": "omnictl_vllm.WorkerExtension",
}


class Host:
    """Lives in the engine's process."""

    def __init__(self, front, options):
        import vllm

        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.is_async = front == "AsyncLLM"
        self.llm = self.run(Host._build_async, options) if self.is_async else vllm.LLM(**options)
        self._one_caller = threading.Lock()

    async def _build_async(self, options):
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        return AsyncLLM.from_engine_args(AsyncEngineArgs(**options))

    def run(self, function, *args, **kwargs):
        """Calls `function(self, ...)`, on the engine's loop if it is a coroutine function."""
        import omnictl

        try:
            result = function(self, *args, **kwargs)
            return (
                asyncio.run_coroutine_threadsafe(result, self.loop).result() if inspect.iscoroutine(result) else result
            )
        except omnictl.Error as error:
            # A subclass of ours would make the test's process import vLLM.
            raise omnictl.Error(error.reason, str(error)) from None

    def attach(self, **settings):
        import omnictl

        def attach():
            self.replica = omnictl.attach(self.llm, listen="127.0.0.1:0", **settings)
            return self.replica.address

        async def on_the_loop():
            return attach()

        return on_the_loop() if self.is_async else attach()

    def detach(self):
        self.replica.close()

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


class _Hosts(BaseManager):
    pass


_Hosts.register("Host", Host, exposed=["run"])


def _isolate(log, env):
    os.setsid()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)


class HostProcess:
    """The test's end, with the part of `EngineProcess` that the conformance suite uses. Safe across threads."""

    def __init__(self, log, env=None, fork=True):
        self.log = Path(log)
        # Compiling vLLM's source takes longer than an engine's start.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        context = multiprocessing.get_context("forkserver" if fork else "spawn")
        multiprocessing.set_forkserver_preload(PRELOAD)
        self._hosts = _Hosts(ctx=context)
        env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork" if fork else "spawn", "HF_HUB_OFFLINE": "1", **(env or {})}
        self._hosts.start(_isolate, (str(log), env))
        self._process = self._hosts._process

    def build(self, front, model, **options):
        try:
            self._host = self._hosts.Host(front, {**SMALL, "model": str(model), **options})
        except Exception as error:
            raise AssertionError(f"the engine did not start: {error}; {self.log} ends:\n{self.tail()}") from None
        return self

    def run(self, function, *args, **kwargs):
        """Calls `function(host, ...)` in the engine's process. It must be importable there."""
        return self._host.run(function, *args, **kwargs)

    @property
    def alive(self):
        return self._process.is_alive()

    def tail(self, characters=6000):
        return self.log.read_text(errors="replace")[-characters:]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
