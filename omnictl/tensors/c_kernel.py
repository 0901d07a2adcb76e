"""The CPU's kernel. As with Triton, its source is compiled on the machine that runs it, so the wheel stays pure.

torch makes a pass each to copy, to widen, to multiply and to look for NaN, and takes many times as long.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
import threading
from concurrent import futures
from pathlib import Path

import torch

from omnictl.tensors.tables import Launch, Variant
from omnictl.threads import DaemonPool

_WORTH_COMPILING_BYTES = 1 << 20
#: How long the first copy waits for the compiler. If that takes longer, copies run in torch until it is done.
_PATIENCE_SECONDS = 10
_COMPILE_SECONDS = 600
_PIECES_IN_A_CALL = 32
_THREAD_BYTES = 4 << 20
_MOST_THREADS = 16

_library: futures.Future[ctypes.CDLL] | None = None


class CKernel:
    """Runs c_kernel.c. It can be used once `ready` has returned True."""

    alignment = 4
    band, columns = 64, 2048

    def takes(self, variant: Variant) -> bool:
        narrows = (variant.source, variant.cast_to, variant.digests_cast) == (torch.float32, torch.bfloat16, True)
        return variant.dense and (variant.source == variant.cast_to or narrows)

    def load(self, launch: Launch) -> None:
        assert _library is not None
        self._move = _library.result(0).move

    def run(self, launch: Launch, sources: torch.Tensor, targets: torch.Tensor, sums: torch.Tensor) -> None:
        """Shares the pieces among as many threads as pay. No thread outlives the call, so a later fork is safe."""
        variant = launch.variant
        pieces = launch.matrix_of.numel()
        tensors = launch.matrix_of, launch.matrices, sources, targets, sums
        tables = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
        remaining = iter(range(0, pieces, _PIECES_IN_A_CALL))

        def work() -> None:
            for first in remaining:
                self._move(*tables, first, min(first + _PIECES_IN_A_CALL, pieces), variant.stores, variant.digests_cast)

        count = min(len(os.sched_getaffinity(0)), _MOST_THREADS, launch.nbytes // _THREAD_BYTES)
        others = [threading.Thread(target=work, name="omnictl-copy") for _ in range(count - 1)]
        for thread in others:
            thread.start()
        try:
            work()
        finally:
            for thread in others:
                thread.join()


def ready(size: int) -> bool:
    """Whether the kernel is built. Builds it first if a copy of `size` bytes is worth that. Raises if `cc` failed."""
    global _library
    if _library is None and size > _WORTH_COMPILING_BYTES:
        with DaemonPool(1, "omnictl-cc") as pool:
            _library = pool.submit(_build)
        futures.wait([_library], _PATIENCE_SECONDS)
    return _library is not None and _library.done() and _library.result() is not None


def _build() -> ctypes.CDLL:
    """Builds afresh in a private folder. That is quick, and a cached file is one that others could replace."""
    with tempfile.TemporaryDirectory(prefix="omnictl-") as folder:
        source = Path(__file__).with_suffix(".c")
        built = f"{folder}/kernel.so"
        sizes = f"-DBAND={CKernel.band}", f"-DCOLUMNS={CKernel.columns}"
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *sizes, str(source), "-o", built]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMPILE_SECONDS)
        return ctypes.CDLL(built)
