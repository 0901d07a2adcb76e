"""Sleep and wake in one worker. At level 2, Omni discards tensors that no update brings back, so we keep those."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from omnictl.shim import Model
from omnictl.shim.sleep import SavedTensors


class Sleep:
    def __init__(self, worker: Any, root: nn.Module, models: Mapping[str, Model], *, has_kv_cache: bool) -> None:
        self._worker = worker
        self._root = root
        self._models = models
        self._has_kv_cache = has_kv_cache
        self._asleep: set[str] = set()
        self._saved: SavedTensors | None = None

    def sleep(self, level: int, tags: Collection[str], kept: Collection[str]) -> None:
        """Level 2 discards the parameters of every component but those that are `kept`."""
        self._asleep |= set(tags)
        if "weights" in tags:
            if level == 2:
                self._saved = self._save(kept)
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
        if "weights" in tags and self._saved:
            self._saved.restore()
        self._asleep -= set(tags)

    def _save(self, kept: Collection[str]) -> SavedTensors:
        """Saves the `kept` components, all buffers, and plain attributes such as Qwen-Image's rotary tables."""
        modules = list(self._root.modules())
        weights = {name: set(model.module.parameters()) for name, model in self._models.items()}
        spared = {weight for name in weights.keys() & kept for weight in weights[name]}
        discarded: list[torch.Tensor] = [weight for own in weights.values() for weight in own - spared]
        discarded += _tensors_in([vars(module).get("kv_cache", []) for module in modules])
        return SavedTensors(self._worker.device, _tensors_in([vars(module) for module in modules]), discarded)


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
