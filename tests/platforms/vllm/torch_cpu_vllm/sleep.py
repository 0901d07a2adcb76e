"""Sleep on a CPU frees nothing, so this overwrites what a GPU would lose. Whoever reads it afterwards gets NaN."""

from unittest import mock

import torch
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.v1.worker.gpu_worker import Worker


def tensors_in(value):
    """The tensors in a value, through lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def model_tensors(model):
    """What a GPU allocates while a model loads: parameters, buffers, and plain attributes such as LoRA slots."""
    for module in model.modules():
        yield from tensors_in({name: value for name, value in vars(module).items() if name != "kv_cache"})
        if "punica_wrapper" in vars(module):
            yield from tensors_in(vars(module.punica_wrapper))


def bytes_of(tensors):
    """Each storage once, as a flat view."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]


class Poison(SleepModeBackend):
    """`regions` maps each tag to a function that lists its tensors."""

    def __init__(self, regions):
        super().__init__()
        self._regions, self._offloaded = regions, []

    def suspend(self, lost):
        """Older releases give the level, and newer ones the addresses of the storages that need not be kept."""
        kept = [] if lost == 2 else bytes_of(self._regions["weights"]())
        addresses = () if isinstance(lost, int) else lost
        self._offloaded = [(memory, memory.clone()) for memory in kept if memory.data_ptr() not in addresses]
        self.discard(self._regions)

    def discard(self, tags):
        for tag in tags:
            for memory in bytes_of(self._regions[tag]()):
                memory.fill_(0xFF)

    def resume(self, tags=None):
        if tags is None or "weights" in tags:
            while self._offloaded:
                memory, saved = self._offloaded.pop()
                memory.copy_(saved)


class PoisonedSleep:
    """Put before `CPUWorker` in a worker's bases. It then sleeps by the GPU worker's code, over `Poison`."""

    wake_up = Worker.wake_up
    discard = Worker.discard

    def sleep(self, level=1):
        # The GPU worker asserts that free memory has not shrunk, which other processes decide here.
        with mock.patch.object(torch.accelerator, "get_memory_info", lambda: (0, 0)):
            Worker.sleep(self, level)

    @property
    def sleep_mode_backend(self):
        if self._sleep_mode_backend is None:
            models = torch.nn.ModuleList(filter(None, (self.get_model(), self.get_draft_model())))
            self._sleep_mode_backend = Poison(
                {"weights": lambda: model_tensors(models), "kv_cache": lambda: tensors_in(self.model_runner.kv_caches)}
            )
        return self._sleep_mode_backend
