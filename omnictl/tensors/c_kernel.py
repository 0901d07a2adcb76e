"""The CPU's kernel. As with Triton, its source is compiled on the machine that runs it, so the wheel stays pure.

numpy makes a pass each to copy, to widen, to multiply and to look for NaN, and takes twice as long.
"""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path

import torch

from omnictl.tensors.host_path import in_threads
from omnictl.tensors.tables import Launch, Variant

_PIECES_IN_A_CALL = 32
_COMPILE_SECONDS = 30


class CKernel:
    alignment = 4
    band, columns = 64, 2048

    def takes(self, variant: Variant) -> bool:
        narrows = (variant.source, variant.cast_to, variant.digests_cast) == (torch.float32, torch.bfloat16, True)
        return variant.dense and (variant.source == variant.cast_to or narrows)

    def load(self, launch: Launch) -> None:
        _library()

    def run(self, launch: Launch, sources: torch.Tensor, targets: torch.Tensor, sums: torch.Tensor) -> None:
        move, variant, pieces = _library().move, launch.variant, launch.matrix_of.numel()
        tables = [ctypes.c_void_p(t.data_ptr()) for t in (launch.matrix_of, launch.matrices, sources, targets, sums)]

        def call(first: int) -> None:
            move(*tables, first, min(first + _PIECES_IN_A_CALL, pieces), variant.stores, variant.digests_cast)

        in_threads(call, range(0, pieces, _PIECES_IN_A_CALL), launch.nbytes)


@lru_cache(maxsize=1)
def _library() -> ctypes.CDLL:
    """Built afresh in a private folder. That is quick, and a cached file is one that others could replace."""
    with tempfile.TemporaryDirectory(prefix="omnictl-") as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/kernel.so"
        sizes = f"-DBAND={CKernel.band}", f"-DCOLUMNS={CKernel.columns}"
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *sizes, str(source), "-o", built]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMPILE_SECONDS)
        return ctypes.CDLL(built)
