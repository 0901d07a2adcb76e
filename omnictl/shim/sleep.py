"""Keeps tensors on the host while an engine's allocator gives their memory up."""

from __future__ import annotations

from collections.abc import Iterable

import torch


class SavedTensors:
    """A host copy of tensors. Make it before a sleep, and `restore` it once the memory is back at its addresses."""

    def __init__(self, device: torch.device, held: Iterable[torch.Tensor], discarded: Iterable[torch.Tensor]) -> None:
        """Saves the storages of `held` that are on `device`, but for those of `discarded`."""
        lost = _storages(discarded, device)
        self._saved = [
            (memory, torch.empty_like(memory, device="cpu", pin_memory=not memory.is_cpu).copy_(memory))
            for address, memory in _storages(held, device).items()
            if address not in lost
        ]

    def restore(self) -> None:
        while self._saved:
            memory, saved = self._saved.pop()
            memory.copy_(saved)


def bytes_behind(tensor: torch.Tensor) -> torch.Tensor:
    """The whole storage of `tensor`, as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _storages(tensors: Iterable[torch.Tensor], device: torch.device) -> dict[int, torch.Tensor]:
    return {tensor.untyped_storage().data_ptr(): bytes_behind(tensor) for tensor in tensors if tensor.device == device}
