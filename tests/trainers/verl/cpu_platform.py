"""Lets verl run on CPUs, through its own platform registry. Ray's GPUs are only counted."""

import sys

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

sys.modules["trl"] = None  # Other tests need a TRL that lacks a class which verl imports if it finds any.

torch.cpu.empty_cache = lambda: None
for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"):
    setattr(torch.cpu, name, lambda *_: 0)

# verl asks for "cpu:gloo" beside the device's backend, and torch refuses a device that is named twice.
_init_process_group = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend=None, *args, **kwargs: _init_process_group(
    "gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *args, **kwargs
)


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass

    empty_cache = synchronize = set_device = lambda *_: None
