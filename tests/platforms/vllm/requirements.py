"""Prints what the named distributions require, less what needs a GPU or serves models that no test runs."""

import importlib.metadata
import re
import sys

UNWANTED = (
    *("torch", "torchaudio", "torchcodec", "torchvision"),
    *("apache-tvm-*", "fa3*", "flashinfer*", "humming*", "nvidia*", "nvtx", "quack*", "tilelang", "tokenspeed*"),
    *("fastsafetensors", "instanttensor", "pynvvideo*"),
    *("cosmos-guardrail", "onnxruntime*", "openai-whisper", "s3tokenizer"),
)

if __name__ == "__main__":
    unwanted = re.compile("|".join(UNWANTED).replace("*", ".*"), re.IGNORECASE)
    for distribution in sys.argv[1:]:
        for requirement in importlib.metadata.requires(distribution):
            name = re.split(r"[^\w.-]", requirement)[0]
            if "extra ==" not in requirement and not unwanted.fullmatch(name):
                print(requirement)
