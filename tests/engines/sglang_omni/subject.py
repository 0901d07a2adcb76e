"""sglang-omni as the conformance suite sees it. Importing this does not import the engine."""

import contextlib
import functools
import json
from pathlib import Path

from tests import models
from tests.conformance import Aborted, Completion, EngineProcess, LanguageSubject, Refused, free_port, http
from tests.engines.sglang import subject as sglang
from tests.engines.sglang_omni import qwen
from tests.helpers.warm import WarmPython

#: A stage's `engine` section.
ENGINE = {
    "dtype": "float32",
    "attention_backend": "torch_native",
    "host": "127.0.0.1",
    "max_total_tokens": 4096,
    "max_running_requests": 8,
    "disable_cuda_graph": True,
}
ADAPTERS = {**sglang.ADAPTERS, "lora_backend": "torch_native"}
#: These come before SGLang's, since the test platform looks for sglang-omni as SGLang is imported.
PRELOAD = [
    "sglang_omni.serve.openai_api",
    "sglang_omni.pipeline.mp_runner",
    "sglang_omni.scheduling.omni_scheduler",
    "sglang_omni.models.qwen3_omni.stages",
]


@functools.cache
def warm():
    return WarmPython([*PRELOAD, *sglang.PRELOAD], sglang.environment("/nonexistent"), scripts=["sgl-omni"])


def completion(meta):
    logprobs, tokens = zip(*(step[:2] for step in meta["output_token_logprobs"]), strict=True)
    return Completion(tokens, logprobs, meta.get("weight_version"))


class Omni(LanguageSubject):
    lacks = frozenset({"sleep"})

    def __init__(self, address, process, url):
        super().__init__(address, process)
        self.url, self.health_url = url, f"{url}/health"

    def post(self, tokens=4, **fields):
        body = {"input_ids": self.prompt, "sampling_params": {"temperature": 0, "max_new_tokens": tokens}, **fields}
        try:
            return http(f"{self.url}/generate", body)
        except Refused as refused:
            if "omnictl aborted" in str(refused):
                raise Aborted from None
            raise

    def generate(self, prompt, tokens, adapter):
        return completion(self.post(tokens, input_ids=prompt, lora_path=adapter)["meta_info"])


class Policy(Omni):
    """The last stage of host.py: two ranks of a Llama whose weights are repacked after loading."""

    component = "policy"
    workers = 3
    repacks = True
    replayed_share = 0.1
    slow_tokens = 24

    def host(self, method, **arguments):
        return http(f"{self.url}/host/{method}", arguments)


class Thinker(qwen.ThinkerSubject, Omni):
    """Each request has an image and a sound, so it judges both towers and their caches too."""

    workers = 3
    prompt = qwen.PROMPT
    slow_tokens = 24

    def post(self, tokens=4, **fields):
        return super().post(tokens, multimodal_train_inputs=qwen.SERIALISED_MEDIA, **fields)

    def expected(self, weights, adapter=None):
        return qwen.reference(weights, adapter)


@contextlib.contextmanager
def running(subject, argv, folder, address, port, env=None):
    with EngineProcess(argv, Path(folder, "omni.log"), env or sglang.environment(folder) | warm().env) as process:
        subject = subject(address, process, f"http://127.0.0.1:{port}")
        process.wait_until(subject.ready)
        yield subject


def launched(folder, settings=None, env=None, weights="a"):
    """The Qwen3-Omni text pipeline as it ships, under `sgl-omni serve`."""
    address, port = f"127.0.0.1:{free_port()}", free_port()
    engine = {**ENGINE, **ADAPTERS, "lora_target_modules": models.ATTENTION, **(settings or {})}
    config = {"config_cls": "Qwen3OmniPipelineConfig", "model_path": str(qwen.checkpoint(weights))}
    tower = {"factory": {"dtype": engine["dtype"]}}
    config["stages"] = {"image_encoder": tower, "audio_encoder": tower, "thinker": {"engine": engine}}
    Path(folder, "pipeline.yaml").write_text(json.dumps(config))
    argv = [
        *sglang.under_omnictl(address),
        *("sgl-omni", "serve", "--config", "pipeline.yaml", "--model-name", "base", "--log-level", "warning"),
        *("--host", "127.0.0.1", "--port", port),
    ]
    return running(Thinker, argv, folder, address, port, env)


def attached(folder):
    address, port = f"127.0.0.1:{free_port()}", free_port()
    checkpoints = [models.checkpoint(kind, "a") for kind in ("tied", "llama")]
    argv = [warm().executable, "-m", "tests.engines.sglang_omni.host", address, port, *checkpoints]
    return running(Policy, argv, folder, address, port)
