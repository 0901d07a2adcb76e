"""vLLM-Omni as the conformance suite sees it. Importing this does not import the engine."""

import abc
import base64
import contextlib
import io
import sys
from pathlib import Path

import numpy as np

from tests import models
from tests.conformance import (
    METHODS,
    Aborted,
    Completion,
    EngineProcess,
    LanguageSubject,
    Refused,
    Subject,
    eventually,
    free_port,
    http,
)
from tests.engines.vllm.subject import asking
from tests.engines.vllm_omni import checkpoints, cold
from tests.engines.vllm_omni.host import PROMPT, SEED, SIZE, SLOW_STEPS, STEPS, Host
from tests.engines.vllm_omni.processes import HostProcess, warm

#: Small enough to start at once, and with a prefix cache for an update to make stale.
AUTOREGRESSIVE = {
    "max_model_len": 256,
    "block_size": 32,
    "kv_cache_memory_bytes": 8 << 20,
    "enable_prefix_caching": True,
}


class Painter(Subject):
    """A diffusion stage, judged against the images of a cold start."""

    #: Of 255. An adapter rounds differently when it is merged, and so does a layer that is split over two ranks.
    tolerance = 1
    component = "transformer"
    fused_part = "to_q"
    labels = False
    adapter_slots = 1

    def __init__(self, address, process, family):
        super().__init__(address, process)
        self.family = family

    @abc.abstractmethod
    def paint(self, steps, adapter):
        """The image."""

    def answer(self, adapter=None, steps=STEPS):
        try:
            return steps, self.paint(steps, adapter)
        except Refused as refused:
            if refused.status == 503 and "has aborted this request" in str(refused):
                raise Aborted from None
            raise

    def slow_answer(self, adapter=None):
        return self.answer(adapter, SLOW_STEPS)

    def expected(self, weights, adapter=None):
        return cold.images(self.family, weights, adapter)

    def distance(self, answer, expected):
        steps, image = answer
        return np.abs(image.astype(int) - expected[steps]).max()

    def checkpoint(self, weights):
        return checkpoints.pipeline(self.family, weights) / "transformer"

    def module(self, weights):
        return checkpoints.transformer(self.family, weights)

    def peft_model(self, weights, adapter):
        return checkpoints.peft_model(self.family, weights, adapter)

    def other_components(self, weights="a"):
        folders = {file.parent for file in checkpoints.pipeline(self.family, weights).glob("*/*.safetensors")}
        return {folder.name: str(folder) for folder in sorted(folders) if folder.name != self.component}

    def send_other_components(self, fleet):
        for component, folder in self.other_components().items():
            fleet.update_weights(folder, component=component)


class ServedPainter(Painter):
    workers = 2

    def __init__(self, address, process, url):
        super().__init__(address, process, "qwen")
        self.url, self.health_url = url, f"{url}/health"

    def paint(self, steps, adapter):
        return self.paint_with({"lora": adapter and {"name": adapter}, "num_inference_steps": steps})

    def paint_with(self, fields):
        body = {"prompt": PROMPT, "size": f"{SIZE}x{SIZE}", "seed": SEED, **fields}
        images = http(f"{self.url}/v1/images/generations", body)["data"]
        return decoded(images[0]["b64_json"])


def decoded(png):
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))


class ServedWriter(LanguageSubject):
    labels = False

    def __init__(self, address, process, url):
        super().__init__(address, process)
        self.url, self.health_url = url, f"{url}/health"

    def generate(self, prompt, tokens, adapter):
        sampling = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
        body = {"model": adapter or "base", "prompt": prompt, "return_token_ids": True, **sampling}
        [choice] = http(f"{self.url}/v1/completions", body)["choices"]
        return Completion(choice["token_ids"], (choice["logprobs"] or {}).get("token_logprobs", []))


@contextlib.contextmanager
def served(kind, folder, model, *flags, env=None):
    """Runs `omnictl launch -- vllm serve --omni`."""
    address, port = f"127.0.0.1:{free_port()}", free_port()
    argv = [
        *(Path(sys.prefix, "bin", "omnictl"), "launch", "--listen", address),
        *(word for method in METHODS for word in ("--method", method)),
        *("--", "vllm", "serve", model, "--omni", "--served-model-name", "base", "--host", "127.0.0.1", "--port", port),
        *("--dtype", "float32", "--enforce-eager", "--enable-sleep-mode", "--disable-uvicorn-access-log", *flags),
    ]
    with EngineProcess(argv, Path(folder, "omni.log"), {**warm().env, **(env or {})}) as process:
        subject = kind(address, process, f"http://127.0.0.1:{port}")
        process.wait_until(subject.ready)
        yield subject


@contextlib.contextmanager
def attached(subject_of, folder, model, methods=(), env=None, **options):
    """Builds an `AsyncOmni` in a program of its own. Yields `subject_of(address, process)`."""
    with HostProcess(Path(folder, "omni.log"), env) as process:
        process.run(Host.build, model, **options)
        subject = subject_of(process.run(Host.attach, methods=(*METHODS, *methods)), process)
        eventually(subject.ready, "the replica to be ready")
        yield subject


class AttachedPainter(Painter):
    def paint(self, steps, adapter):
        return asking(self.process, Host.paint, steps, adapter)


class _InStages:
    """One part of `checkpoints.stages()`: a thinker, a talker, and a diffusion stage on two ranks."""

    workers = 4
    labels = False

    def send_other_components(self, fleet):
        folders = {name: checkpoints.stages() / name for name in ("transformer", "text_encoder", "vae")}
        folders.update(thinker=models.checkpoint("llama", "a"), talker=models.checkpoint("llama", "b"))
        for component, folder in folders.items():
            if component != self.component:
                fleet.update_weights(str(folder), component=component)


class Thinker(_InStages, LanguageSubject):
    component = "thinker"

    def generate(self, prompt, tokens, adapter):
        return Completion(*asking(self.process, Host.through_stages, prompt, (tokens, 1), adapter).get(0, ([], [])))


class LastStage(_InStages, Painter):
    def __init__(self, address, process):
        super().__init__(address, process, "qwen")

    def paint(self, steps, adapter):
        return asking(self.process, Host.through_stages, [5, 6], (1, 1), adapter, steps).get(2)
