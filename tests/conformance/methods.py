"""Worker methods that the suite calls by collective RPC. An engine under test lists `METHODS`."""

import os
import time
from pathlib import Path

import torch

METHODS = tuple(f"tests.conformance.methods:{name}" for name in ("echo", "pid", "fail_in", "small_tensor", "block"))


def echo(worker, *args, **kwargs):
    return {"args": args, "kwargs": kwargs}


def pid(worker):
    return os.getpid()


def fail_in(worker, process):
    if os.getpid() == process:
        raise ValueError("this rank was told to fail")
    return "fine"


def small_tensor(worker):
    return torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)


def block(worker, folder):
    """Holds the engine's thread until the test creates the file "release"."""
    Path(folder, "entered").touch()
    deadline = time.monotonic() + 120
    while not Path(folder, "release").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
