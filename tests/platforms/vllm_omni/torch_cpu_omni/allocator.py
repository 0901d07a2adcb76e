"""Stands in for `CuMemAllocator`. Sleep on a CPU frees nothing, so it fills what a GPU would lose with NaN."""

import contextlib
import gc
import sys
import types

import torch
from torch_cpu_vllm.sleep import bytes_of


def _live_memory():
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    return {memory.data_ptr(): memory for memory in bytes_of(t for t in tensors if t.device.type == "cpu")}


class PoisoningAllocator:
    def __init__(self):
        self._blocks = []

    @contextlib.contextmanager
    def use_memory_pool(self, tag):
        """Owns every tensor that is made while this is open and outlives it, wherever it is kept."""
        before = _live_memory()
        yield
        owned = {block.memory.data_ptr() for block in self._blocks}
        self._blocks += [
            types.SimpleNamespace(memory=memory, tag=tag, asleep=False, offloaded=None)
            for pointer, memory in _live_memory().items()
            if pointer not in before and pointer not in owned
        ]

    def sleep(self, offload_tags):
        for block in self._blocks:
            if not block.asleep and block.tag in offload_tags:
                block.offloaded = block.memory.clone()
        self.discard({block.tag for block in self._blocks})

    @torch.inference_mode()
    def discard(self, tags):
        for block in self._blocks:
            if block.tag in tags:
                block.asleep = True
                block.memory.fill_(0xFF)

    @torch.inference_mode()
    def wake_up(self, tags=None):
        for block in self._blocks:
            if block.asleep and (tags is None or block.tag in tags or block.tag not in ("weights", "kv_cache")):
                if block.offloaded is not None:
                    block.memory.copy_(block.offloaded)
                block.asleep, block.offloaded = False, None

    def get_current_usage(self):
        return sum(len(block.memory) for block in self._blocks)

    def release_pools(self):
        self._blocks.clear()


ALLOCATOR = PoisoningAllocator()


def install():
    sys.modules["vllm.cumem_allocator"] = None  # It needs libcuda, and vLLM does without it if it is not found.
    from vllm.device_allocator.cumem import CuMemAllocator

    CuMemAllocator.get_instance = staticmethod(lambda: ALLOCATOR)
