"""SGLang as the conformance suite sees it. Importing this does not import SGLang."""

import contextlib
import functools
import json
import runpy
import shutil
import sys
from pathlib import Path

from tests import models
from tests.conformance import METHODS, Completion, EngineProcess, LanguageSubject, free_port, http
from tests.helpers.paths import ROOT
from tests.helpers.warm import WarmPython

#: The variables that keep an engine on loopback. The test platform may be installed in another environment only.
environment = runpy.run_path(str(ROOT / "tests/platforms/sglang/src/sglang_testcpu/__init__.py"))["environment"]

COMMON = {"host": "127.0.0.1", "context_length": 1024, "max_total_tokens": 4096, "max_running_requests": 8}
CPU = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "enable_memory_saver": True,
}
GPU = {
    "dtype": "bfloat16",
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "mem_fraction_static": 0.6,
    "disable_prefill_cuda_graph": True,
    "skip_server_warmup": True,
}
ADAPTERS = {
    "enable_lora": True,
    "max_lora_rank": models.MAX_RANK,
    "max_loras_per_batch": 2,
    "lora_target_modules": ["all"],
}
NO_ADAPTERS = {"enable_lora": False, "max_lora_rank": None, "lora_target_modules": None}
#: Has SGLang fork its processes, where it would spawn them.
FORK = {"SGLANG_TESTCPU_FORK": "1"}
_OWN = (
    *("settings", "kind", "adapters_held", "draft_weights", "graph_runner", "checksums"),
    *("run_out_of_host_memory", "delay_saving_buffers"),
)
OUR_METHODS = (*METHODS, *(f"tests.engines.sglang.methods:{name}" for name in _OWN))
PRELOAD = [
    "sglang.srt.entrypoints.engine",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.registry",
    "omnictl.replica.server",
    "omnictl.worker.server",
]


@functools.cache
def warm():
    """SGLang picks its platform as it is imported, and Triton its interpreter."""
    env = {**environment("/nonexistent"), "TRITON_INTERPRET": "1"}
    return WarmPython(PRELOAD, env, scripts=["sglang"])


def gpu_environment(folder):
    loopback = {"SGLANG_HOST_IP": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    return {**loopback, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}


def sampling(tokens, **more):
    return {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, **more}


def completion(reply):
    meta = reply["meta_info"]
    logprobs = [step[0] for step in meta.get("output_token_logprobs") or ()]
    versions = ",".join(span["version"] for span in meta.get("weight_versions") or ())
    assert not versions or versions.split(",")[-1] == meta["weight_version"]
    return Completion(reply["output_ids"], logprobs, versions)


class Sglang(LanguageSubject):
    def __init__(self, address, process, kind, url):
        super().__init__(address, process, kind)
        self.url = url

    def body(self, tokens=4, **fields):
        return {"input_ids": self.prompt, "sampling_params": sampling(tokens), "return_logprob": True, **fields}

    def post(self, tokens=4, **fields):
        return http(f"{self.url}/generate", self.body(tokens, **fields))

    def generate(self, prompt, tokens, adapter):
        return completion(self.post(tokens, input_ids=prompt, lora_path=adapter))


class Hosted(Sglang):
    def host(self, name, **arguments):
        return http(f"{self.url}/{name}", arguments)

    def built(self):
        with contextlib.suppress(OSError):
            return self.host("built")


def flags(options):
    for name, value in options.items():
        if value not in (False, None):
            yield f"--{name.replace('_', '-')}"
            yield from [] if value is True else value if isinstance(value, list) else [value]


def under_omnictl(address, ours=(), venv=sys.prefix):
    """What comes before an engine's own command line."""
    omnictl = shutil.which("omnictl", path=f"{venv}/bin") or "omnictl"
    return [omnictl, "launch", "--listen", address, *ours, *(f"--method={one}" for one in OUR_METHODS), "--"]


def launch(folder, kind, options, *, env, venv=sys.prefix, ours=(), program=("sglang", "serve"), subject=Sglang):
    """Starts a server under `omnictl launch` and does not wait for it."""
    address, port = f"127.0.0.1:{free_port()}", free_port()
    options = {"model_path": models.checkpoint(kind, "a"), "served_model_name": "base", "port": port, **options}
    argv = [*under_omnictl(address, ours, venv), *program, "--log-level", "warning", *flags({**COMMON, **options})]
    subject = subject(address, EngineProcess(argv, Path(folder, "sglang.log"), env), kind, f"http://127.0.0.1:{port}")
    subject.health_url = f"{subject.url}/ready"
    subject.workers = options.get("tp_size", 1) * options.get("dp_size", 1)
    subject.lacks = frozenset(
        name
        for name, option in {"lora": "enable_lora", "sleep": "enable_memory_saver"}.items()
        if not options.get(option)
    )
    return subject


def server(
    folder, kind="llama", *, venv=sys.prefix, cold=False, env=None, ours=(), program=("sglang", "serve"), **options
):
    """A server on a CPU, on weights "a", that takes adapters and sleeps. `options` are SGLang's."""
    env = {**environment(folder), **({} if cold else warm().env), **(env or {})}
    return launch(folder, kind, {**CPU, **ADAPTERS, **options}, env=env, venv=venv, ours=ours, program=program)


@contextlib.contextmanager
def start(folder, kind="llama", **options):
    """A `server` that is ready."""
    subject = server(folder, kind, **options)
    with subject.process:
        subject.process.wait_until(subject.ready)
        yield subject


def hosted(folder, kind="llama", env=None, **options):
    """Starts an `sglang.Engine` in tests/engines/sglang/host.py, not yet attached, and does not wait for it."""
    address, port = f"127.0.0.1:{free_port()}", free_port()
    options = {"model_path": str(models.checkpoint(kind, "a")), **COMMON, **CPU, **ADAPTERS, **options}
    argv = [warm().executable, "-m", "tests.engines.sglang.host", address, port, json.dumps(options)]
    process = EngineProcess(argv, Path(folder, "sglang.log"), {**environment(folder), **(env or {})})
    return Hosted(address, process, kind, f"http://127.0.0.1:{port}")
