"""Runs batches on one device: in its kernel where it has one that takes them, and otherwise in numpy or torch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch

from omnictl.tensors import torch_path
from omnictl.tensors.batches import Batch
from omnictl.tensors.c_kernel import CKernel
from omnictl.tensors.host_path import HostPath
from omnictl.tensors.moves import Memory, Sums
from omnictl.tensors.tables import Kernel, Launch, lay_out

logger = logging.getLogger(__name__)

_WORTH_COMPILING_BYTES = 1 << 20  # on the CPU


class KernelPath:
    #: The device types that have a kernel, less those where it has failed to load.
    usable = frozenset({"cpu", "cuda"})

    def __init__(self, device: torch.device, batches: Sequence[Batch], sources: Memory, targets: Memory | None) -> None:
        self._device, self._batches, self._on_host = device, batches, device.type == "cpu"
        self._compile(sources, targets)

    def run(self, sources: Memory, targets: Memory | None, sums: Sums, stream: Any) -> None:
        if self._launches and self._alignment != _alignment(sources, targets):
            self._compile(sources, targets)
        for launch in self._launches:
            pointers = sources.table(self._device), (targets or sources).table(self._device)
            self._kernel.run(launch, *pointers, sums.on(self._device, stream))
        if not self._on_host:
            for batch in self._others:
                torch_path.run(batch, sources, targets, sums, stream)
        elif self._others:
            self._numpy.run(sources, targets, sums)

    def _compile(self, sources: Memory, targets: Memory | None) -> None:
        self._alignment = _alignment(sources, targets)
        self._launches: list[Launch] = []
        self._others = self._batches
        size = sum(batch.nbytes for batch in self._batches)
        if self._device.type in KernelPath.usable and size > (_WORTH_COMPILING_BYTES if self._on_host else 0):
            try:
                self._kernel = self._new_kernel()
                launches, others = lay_out(self._kernel, self._device, self._batches, sources, targets)
                for launch in launches:
                    self._kernel.load(launch)
                self._launches, self._others = launches, others
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                KernelPath.usable -= {self._device.type}
                needs = "a C compiler (cc)" if self._on_host else "Triton and a C compiler"
                logger.warning("Copies on %s will be slower: the fast way needs %s (%r)", self._device, needs, error)
        if self._on_host:
            self._numpy = HostPath(self._others)

    def _new_kernel(self) -> Kernel:
        if self._on_host:
            return CKernel()
        from omnictl.tensors.triton_kernel import TritonKernel

        return TritonKernel()


def _alignment(sources: Memory, targets: Memory | None) -> tuple[bytes, bytes]:
    return sources.alignment, targets.alignment if targets else b""
