"""Sleep and wake on one rank.

SGLang's memory saver discards all that was allocated while a model loaded, and SGLang saves only the target's buffers.
Here the rest is kept on the host: derived tensors, draft models, and at level 1 the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from omnictl_sglang.compat import get_exec, release_memory, resume_memory
from omnictl_sglang.layers import SMALL, kernel_tensors, tensors_of

#: SGLang's tags for each of ours. Graphs are of no use without the KV cache.
REGIONS = {"weights": ["weights"], "kv_cache": ["kv_cache", "cuda_graph"]}


class Memory:
    def __init__(self, updater: Any, models: Sequence[torch.nn.Module]) -> None:
        """`models` has the target first."""
        self._updater, self._models = updater, models
        self._saved: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._deferred: set[Callable[[], None]] = set()

    def release(self, tags: Sequence[str]) -> None:
        release_memory(self._updater, _regions(tags))

    def restore(self, tags: Sequence[str]) -> None:
        # After a sleep that failed there may be none, and to SGLang none means all.
        if released := [region for region in _regions(tags) if region in self._updater.offload_tags]:
            resume_memory(self._updater, released)
        if "weights" in tags:
            for memory, copy in self._saved:
                if copy is None:
                    memory.zero_()  # No loader writes a weight's padding.
                else:
                    memory.copy_(copy, non_blocking=True)
            self._saved = []
        while self._deferred and not self._updater.offload_tags:
            self._deferred.pop()()

    def when_awake(self, action: Callable[[], None]) -> None:
        if self._updater.offload_tags:
            self._deferred.add(action)
        else:
            action()

    def save(self, level: int) -> None:
        """Call this before the weights are released."""
        if get_exec().features.enable_weights_cpu_backup:
            return
        target = self._models[0]
        weights = [one for one in target.parameters() if level == 2 and one.numel() > SMALL]
        discarded = {one.untyped_storage().data_ptr() for one in weights}
        device = next(target.parameters()).device
        storages = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage()
            for model in self._models
            for module in model.modules()
            if not hasattr(module, "base_layer")  # A LoRA wrapper's own tensors are outside the saver's regions.
            for tensor in (*tensors_of(module).values(), *kernel_tensors(module).values())
            if tensor.device == device
        }
        saved = []
        for address, storage in storages.items():
            memory = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
            copy = None
            if address not in discarded:
                copy = torch.empty(len(memory), dtype=torch.uint8, device="cpu", pin_memory=not memory.is_cpu)
                copy.copy_(memory)
            saved.append((memory, copy))
        self._saved = saved


def _regions(tags: Sequence[str]) -> list[str]:
    return [region for tag in tags for region in REGIONS[tag]]
