"""Sleep and wake in one worker. At level 2, Omni discards tensors that no update brings back, so we keep those."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from omnictl.shim import Model


class Sleep:
    def __init__(self, worker: Any, root: nn.Module, models: Iterable[Model], *, has_kv_cache: bool) -> None:
        self._worker, self._root, self._models, self._has_kv_cache = worker, root, list(models), has_kv_cache
        self._asleep: set[str] = set()
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []

    def sleep(self, level: int, tags: Collection[str]) -> None:
        self._asleep |= set(tags)
        if "weights" in tags:
            if level == 2:
                self._kept = [(memory, memory.to("cpu", copy=True)) for memory in self._not_in_checkpoint()]
            self._worker.sleep(level)
            if self._has_kv_cache and "kv_cache" not in self._asleep:
                self._worker.wake_up(["kv_cache"])
        elif self._has_kv_cache:
            self._worker.discard(("kv_cache",))

    def wake(self, tags: Collection[str]) -> None:
        if self._has_kv_cache:
            self._worker.wake_up(list(tags))
        elif "weights" in tags:
            # With any other tag alone, a diffusion worker would write its buffers into memory that is not back yet.
            self._worker.wake_up()
        if "weights" in tags:
            while self._kept:
                memory, saved = self._kept.pop()
                memory.copy_(saved)
        self._asleep -= set(tags)

    def _not_in_checkpoint(self) -> list[torch.Tensor]:
        """Buffers, and tensors in plain attributes such as Qwen-Image's rotary tables, each as the bytes behind it."""
        modules = list(self._root.modules())
        skipped = [[parameter for model in self._models for parameter in model.module.parameters()]]
        skipped += [vars(module).get("kv_cache", []) for module in modules]
        lost = _storages(_tensors_in([vars(module) for module in modules]), self._worker.device)
        for pointer in _storages(_tensors_in(skipped), self._worker.device):
            lost.pop(pointer, None)
        return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in lost.values()]


def _storages(tensors: Iterable[torch.Tensor], device: torch.device) -> dict[int, torch.UntypedStorage]:
    return {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors if tensor.device == device
    }


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Looks through containers, and into an object that a module holds, such as a scheduler, but no further."""
    seen, pending = set(), [(value, False)]
    while pending:
        value, in_object = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, dict | list | tuple):
            pending += [(item, in_object) for item in (value.values() if isinstance(value, dict) else value)]
        elif not in_object and not isinstance(value, nn.Module | type) and hasattr(value, "__dict__"):
            pending.append((vars(value), True))
