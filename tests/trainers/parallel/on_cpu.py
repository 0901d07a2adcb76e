"""Import this first. Megatron can then build and convert models on a CPU, and DeepSpeed can train them."""

import importlib.util
import os
import sys
import types
import typing
import warnings
from unittest import mock

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
os.environ.update(HF_HUB_OFFLINE="1")

import deepspeed.comm.torch  # noqa: F401
import transformers.modeling_utils  # noqa: F401
import typing_extensions

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile C++ for a faster all-reduce.
# Megatron uses these two from Python 3.12: a decorator, and a keyword of `warn`.
typing.override, warnings.warn = typing_extensions.override, lambda *_, **__: None


def _standing_in(*names):
    """For libraries of GPU kernels, which Megatron imports and no test runs."""
    sys.modules.update(dict.fromkeys(names, mock.MagicMock(__version__="0", __spec__=mock.Mock())))
    return names


absent = _standing_in("triton", "triton.language")
importlib.import_module("megatron.training.models.gpt")
absent += _standing_in("transformer_engine", "transformer_engine.pytorch")
# Bridge's packages import every model that it knows, with their GPU libraries. These import only what is named.
[root] = importlib.util.find_spec("megatron.bridge").submodule_search_locations
for name in ("", ".models", ".models.qwen"):
    sys.modules[f"megatron.bridge{name}"] = package = types.ModuleType(f"megatron.bridge{name}")
    package.__path__ = [root + name.replace(".", "/")]
for name in ("conversion", "qwen.qwen2_bridge", "qwen.qwen3_moe_bridge"):
    importlib.import_module(f"megatron.bridge.models.{name}")
for name in absent:
    del sys.modules[name]
