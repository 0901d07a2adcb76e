"""Stands in for the CUDA package of this name: a pause fills a region's memory with NaN instead of unmapping it.

As with the real one, a region holds everything that was allocated inside it, and addresses stay the same.
"""

import collections
import contextlib
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

configure_subprocess = contextlib.nullcontext


class Region(TorchDispatchMode):
    def __init__(self, storages, backed_up):
        super().__init__()
        self.storages, self.backed_up = storages, backed_up

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu and not func.is_view and not func._schema.is_mutable:
            self.storages[result.untyped_storage()] = self.backed_up
        return result


class Saver:
    enabled = True
    disable = staticmethod(contextlib.nullcontext)

    def __init__(self):
        self.regions = collections.defaultdict(weakref.WeakKeyDictionary)
        self.backups = {}

    def region(self, tag, enable_cpu_backup=False):
        return Region(self.regions[tag], enable_cpu_backup)

    def pause(self, tag):
        assert tag not in self.backups, f"{tag} is paused already"
        storages = list(self.regions[tag].items())
        self.backups[tag] = [(storage, storage.clone()) for storage, backed_up in storages if backed_up]
        self._poison(tag)

    def resume(self, tag):
        self._poison(tag)  # whatever was written meanwhile had no memory behind it
        for storage, backup in self.backups.pop(tag):
            storage.copy_(backup)

    def _poison(self, tag):
        for storage in list(self.regions[tag]):
            storage.fill_(0xFF)


torch_memory_saver = Saver()
