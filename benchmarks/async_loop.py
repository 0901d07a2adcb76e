"""The share of a step of examples/async_grpo.py that the trainer and vLLM lose to the sync, blocking and not.

    python -m benchmarks.async_loop           Qwen3-4B's shapes in bf16, on one GPU
    python -m benchmarks.async_loop --tiny    a tiny model, on a CPU if there is no GPU

"Trainer waits" is the time in omnictl's calls. "Gate closed" is the time for which new requests wait. With "keep" the
engine stands still for all of that; with "drain" it spends most of it on the requests that it had begun.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from statistics import mean
from typing import Any, NamedTuple

import torch
import transformers

import omnictl
from benchmarks.processes import QUIET
from benchmarks.shapes import QWEN3_4B
from examples import async_grpo

_RANK = 32
_WARM_UP_STEPS = 2
_START_SECONDS = 400


class Step(NamedTuple):
    seconds: float
    trainer_waits: float
    gate_closed: float


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def launched(config: Any, dtype: str, cache_bytes: int) -> Iterator[tuple[subprocess.Popen[bytes], str, str]]:
    """Starts vLLM on made-up weights. Gives its process, its replica's address and its URL."""
    address, port = f"127.0.0.1:{_free_port()}", _free_port()
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        argv = [
            *(sys.executable, "-m", "omnictl", "launch", "--listen", address, "--", "vllm", "serve", folder),
            *("--host", "127.0.0.1", "--port", port, "--load-format", "dummy", "--skip-tokenizer-init"),
            *("--dtype", dtype, "--enforce-eager", "--max-model-len", 256, "--max-num-seqs", 128),
            *("--kv-cache-memory-bytes", cache_bytes, "--gpu-memory-utilization", 0.05),
            *("--enable-lora", "--max-lora-rank", _RANK, "--disable-uvicorn-access-log"),
        ]
        env = {"VLLM_LOGGING_LEVEL": "ERROR", **os.environ, **QUIET}
        with subprocess.Popen(list(map(str, argv)), env=env, stdout=sys.stderr, start_new_session=True) as process:
            try:
                yield process, address, f"http://127.0.0.1:{port}"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def wait_for(process: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.25)
    sys.exit("vLLM did not start")


def timed_step(send: Any, blocks: bool, model: Any, optimizer: Any, batches: Iterator[Any]) -> Step:
    began = time.perf_counter()
    sent = send(model)
    returned = time.perf_counter()
    async_grpo.learn(model, optimizer, next(batches))
    if model.device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    learnt = time.perf_counter()
    report = sent if blocks else sent.result()
    ended = time.perf_counter()
    return Step(ended - began, (returned - began) + (ended - learnt), report.pause_seconds)


def rows(fleet: omnictl.Fleet, url: str, model: Any, adapter: str | None, args: argparse.Namespace) -> Iterator[str]:
    calls = (fleet.add_lora, fleet.start_add_lora) if adapter else (fleet.update_weights, fleet.start_update)
    name = [adapter] if adapter else []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    calls[0](*name, model)
    with contextlib.closing(async_grpo.rollouts(url, adapter, model.config.vocab_size, args.tokens)) as batches:
        for in_flight, call in itertools.product(("drain", "keep"), calls):
            send = functools.partial(call, *name, in_flight=in_flight)
            count = _WARM_UP_STEPS + args.steps
            steps = [timed_step(send, call is calls[0], model, optimizer, batches) for _ in range(count)]
            seconds, *lost = map(mean, zip(*steps[_WARM_UP_STEPS:], strict=True))
            shares = " | ".join(f"{1000 * part:.1f} ({part / seconds:.1%})" for part in lost)
            yield f"| `{call.__name__}` | {in_flight} | {1000 * seconds:.0f} | {shares} |"
    calls[0](*name, model)
    if not fleet.verify(model, lora=adapter).ok:
        sys.exit("the engine does not hold the trainer's values")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--steps", type=int, default=6, help="timed steps for each row")
    parser.add_argument("--tokens", type=int, default=32, help="the length of a sample")
    args = parser.parse_args()
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    if device == "cpu" and not args.tiny:
        parser.error("this needs a GPU; without one, add --tiny")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that vLLM is ended too
    config = (QWEN3_4B.tiny() if args.tiny else QWEN3_4B).config()
    with launched(config, dtype, 64 << 20 if args.tiny else 2 << 30) as (process, address, url):
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        wait_for(process, url)
        print("| Call | `in_flight` | Step, ms | Trainer waits, ms | Gate closed, ms |\n|---|---|---|---|---|")
        with omnictl.connect(address, timeout=120) as fleet:
            fleet.wait_ready()
            for adapter in (None, "policy"):
                model = async_grpo.with_adapter(model, _RANK) if adapter else model
                for row in rows(fleet, url, model, adapter, args):
                    print(row, flush=True)


if __name__ == "__main__":
    main()
