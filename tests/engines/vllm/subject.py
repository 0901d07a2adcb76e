"""vLLM as the conformance suite sees it. Importing this does not import vLLM."""

import contextlib
import shutil
import sys
from pathlib import Path

import omnictl
from tests import models
from tests.conformance import METHODS, Completion, EngineProcess, LanguageSubject, Refused, eventually, free_port, http
from tests.conformance.process import DEADLINE
from tests.engines.vllm.host import Host, HostProcess

ADAPTERS = {"enable_lora": True, "max_lora_rank": models.MAX_RANK, "max_loras": 2}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


class Served(LanguageSubject):
    """`vllm serve`, asked over HTTP."""

    def __init__(self, address, process, kind, url):
        super().__init__(address, process, kind)
        self.url, self.health_url = url, f"{url}/health"

    def generate(self, prompt, tokens, adapter):
        sampling = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
        body = {"model": adapter or "base", "token_ids": prompt, "sampling_params": sampling}
        [choice] = http(f"{self.url}/inference/v1/generate", body)["choices"]
        logprobs = [step["logprob"] for step in (choice["logprobs"] or {}).get("content") or ()]
        versions = ",".join(span["version"] for span in choice["weight_versions"] or ())
        return Completion(choice["token_ids"], logprobs, versions)


def launch(folder, model, flags=(), ours=(), venv=sys.prefix, env=None):
    """Starts `omnictl launch -- vllm serve`. Returns the process, the replica's address and the server's URL."""
    address, port = f"127.0.0.1:{free_port()}", free_port()
    argv = [
        *(shutil.which("omnictl", path=f"{venv}/bin") or "omnictl", "launch", "--listen", address, *ours),
        *(word for method in METHODS for word in ("--method", method)),
        *("--", "vllm", "serve", model, "--served-model-name", "base", "--host", "127.0.0.1", "--port", port),
        *("--dtype", "float32", "--enforce-eager", "--max-model-len", 256, "--block-size", 32),
        *("--kv-cache-memory-bytes", 32 << 20, "--enable-scale-out", "--disable-uvicorn-access-log", *flags),
    ]
    # A forked process does not import vLLM again.
    process = EngineProcess(argv, Path(folder, "vllm.log"), {"VLLM_WORKER_MULTIPROC_METHOD": "fork", **(env or {})})
    return process, address, f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def start(folder, kind="llama", venv=sys.prefix, ranks=1, flags=(), env=None):
    """A server on weights "a" that takes adapters and sleeps."""
    lora = ("--enable-lora", "--max-lora-rank", models.MAX_RANK, "--max-loras", 2)
    flags = (*lora, "--enable-sleep-mode", "--tensor-parallel-size", ranks, *flags)
    process, address, url = launch(folder, models.checkpoint(kind, "a"), flags, venv=venv, env=env)
    with process:
        subject = Served(address, process, kind, url)
        subject.workers = ranks
        process.wait_until(subject.ready)
        yield subject


def asking(process, *call, **options):
    """Makes a request through a Python API, whose refusals become the suite's."""
    try:
        return process.run(*call, **options)
    except omnictl.Error as error:
        statuses = {"UNKNOWN_ADAPTER": 404, "NOT_READY": 503, "ASLEEP": 503, "ABORTED": 503}
        raise Refused(statuses[error.reason], str(error)) from None


class Attached(LanguageSubject):
    """An `LLM` or an `AsyncLLM`, asked through its Python API."""

    def generate(self, prompt, tokens, adapter, **options):
        return Completion(*asking(self.process, Host.generate, prompt, tokens, adapter, **options)[0])


@contextlib.contextmanager
def attached(folder, front, kind="llama", model=None, env=None, methods=METHODS, **options):
    with HostProcess(Path(folder, "vllm.log"), env) as process:
        process.build(front, model or models.checkpoint(kind, "a"), **options)
        subject = Attached(process.run(Host.attach, methods=methods), process, kind)
        try:
            eventually(subject.ready, "the replica to be ready")
        except AssertionError as error:
            raise AssertionError(f"{error}: {subject.status().not_ready}\n{process.tail()}") from None
        yield subject


@contextlib.contextmanager
def connected(*args, **kwargs):
    with attached(*args, **kwargs) as subject, omnictl.connect(subject.address, timeout=DEADLINE) as fleet:
        yield subject, fleet
