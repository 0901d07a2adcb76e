"""Sleep and wake on one rank.

SGLang's memory saver discards all that was allocated while a model loaded, and SGLang saves only the target's buffers.
Here the rest is kept on the host: derived tensors, draft models, and at level 1 the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from omnictl.shim.sleep import SavedTensors, bytes_behind
from omnictl_sglang.compat import get_exec, release_memory, resume_memory
from omnictl_sglang.layers import SMALL, kernel_tensors, tensors_of

#: SGLang's tags for each of ours. Graphs are of no use without the KV cache.
REGIONS = {"weights": ["weights"], "kv_cache": ["kv_cache", "cuda_graph"]}


class Memory:
    def __init__(self, updater: Any, models: Sequence[torch.nn.Module]) -> None:
        """`models` has the target first."""
        self._updater = updater
        self._models = models
        self._saved: SavedTensors | None = None
        self._discarded: list[torch.Tensor] = []
        self._deferred: set[Callable[[], None]] = set()

    def release(self, tags: Sequence[str]) -> None:
        release_memory(self._updater, _regions(tags))

    def restore(self, tags: Sequence[str]) -> None:
        # After a sleep that failed, no region may be released, and to SGLang an empty list means all.
        if released := [region for region in _regions(tags) if region in self._updater.offload_tags]:
            resume_memory(self._updater, released)
        if "weights" in tags and self._saved:
            for weight in self._discarded:
                bytes_behind(weight).zero_()  # No loader writes a weight's padding.
            self._saved.restore()
            self._saved = None
        while self._deferred and not self._updater.offload_tags:
            self._deferred.pop()()

    def when_awake(self, action: Callable[[], None]) -> None:
        """Runs `action` now, or once all memory is back."""
        if self._updater.offload_tags:
            self._deferred.add(action)
        else:
            action()

    def save(self, level: int) -> None:
        """Copies to the host what the sleep would lose. Call this before the weights are released."""
        if get_exec().features.enable_weights_cpu_backup:
            return
        weights: list[torch.Tensor] = list(self._models[0].parameters())
        device = weights[0].device
        held = [
            tensor
            for model in self._models
            for module in model.modules()
            if not hasattr(module, "base_layer")  # A LoRA wrapper's own tensors are outside the saver's regions.
            for tensor in (*tensors_of(module).values(), *kernel_tensors(module).values())
        ]
        large = [weight for weight in weights if weight.numel() > SMALL and weight.device == device]
        self._discarded = large if level == 2 else []
        self._saved = SavedTensors(device, held, self._discarded)


def _regions(tags: Sequence[str]) -> list[str]:
    return [region for tag in tags for region in REGIONS[tag]]
