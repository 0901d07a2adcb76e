"""Stands in for SGLang's GPU kernels and memory saver. Its scheduler, loaders and LoRA manager stay real."""

import multiprocessing
import os


def activate():
    return "sglang_testcpu.platform.TestCpu"


def register():
    from sglang_testcpu import repack

    repack.register()
    if os.environ.get("SGLANG_TESTCPU_FORK"):  # Each spawned process takes ten seconds to import SGLang again.
        multiprocessing.Process = multiprocessing.get_context("fork").Process


def environment(folder):
    """The variables that keep one engine on loopback and on one thread a rank. `folder` is that engine's alone."""
    cores = sorted(os.sched_getaffinity(0))
    return {
        "SGLANG_PLATFORM": "testcpu",
        "SGLANG_HOST_IP": "127.0.0.1",
        "HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # torch's TCP rendezvous listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
        # A second rank fails on a CPU if libnccl can be loaded.
        "SGLANG_NCCL_SO_PATH": "/nonexistent",
        "SGLANG_CPU_OMP_THREADS_BIND": f"{cores[0]}|{cores[-1]}",
        "OMP_NUM_THREADS": "1",
        # An eager engine still compiles a few small functions, which takes longer than all of the tests.
        "TORCHDYNAMO_DISABLE": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
