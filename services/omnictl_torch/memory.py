"""Gives a module's memory up and takes it back."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch


def accelerators(module: torch.nn.Module) -> set[torch.device]:
    devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    return {device for device in devices if device.type not in ("cpu", "meta")}


@dataclass
class _Allocation:
    """One storage, and the tensors that live in it, each with the view that it had."""

    storage: torch.UntypedStorage
    size: int
    views: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    holds_buffer: bool = False
    saved: torch.UntypedStorage | None = None


class Memory:
    """Puts a module's tensors to sleep, and wakes them.

    Buffers are never discarded, since no update brings the derived ones back.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._asleep: list[_Allocation] = []

    @property
    def discarded(self) -> bool:
        return any(allocation.saved is None for allocation in self._asleep)

    def leave_files(self) -> None:
        """Copies the weights that a loader left mapped from its checkpoint. Saving over that would kill the process."""
        mapped = _private_mappings()
        for allocation in self._allocations():
            if allocation.storage.device.type == "cpu" and any(
                allocation.storage.data_ptr() in span for span in mapped
            ):
                own = allocation.storage.clone()
                for tensor, view in allocation.views:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = _same_view(view, own)

    def sleep(self, discard: bool) -> None:
        devices = accelerators(self._module)
        allocations = []
        # Everything is saved before anything is freed, so that a host out of memory leaves the module whole.
        for allocation in self._allocations():
            if allocation.holds_buffer or not discard:
                if allocation.storage.device.type == "cpu":
                    continue
                allocation.saved = allocation.storage.cpu()
            allocations.append(allocation)
        for allocation in allocations:
            _free(allocation)
        self._asleep = allocations
        for device in devices:
            torch.get_device_module(device).empty_cache()

    def wake(self) -> None:
        """Takes the memory back. If the device runs out, what is left stays asleep for the next call."""
        while self._asleep:
            _refill(self._asleep[-1])
            self._asleep.pop()

    def _allocations(self) -> list[_Allocation]:
        allocations: dict[tuple[torch.device, int], _Allocation] = {}
        for tensor in (*self._module.parameters(), *self._module.buffers()):
            storage = tensor.untyped_storage()
            if storage.nbytes() and not tensor.is_meta:
                allocation = allocations.setdefault(
                    (tensor.device, storage.data_ptr()), _Allocation(storage, storage.nbytes())
                )
                allocation.views.append((tensor, tensor.data))
                allocation.holds_buffer |= not isinstance(tensor, torch.nn.Parameter)
        return list(allocations.values())


def _private_mappings() -> list[range]:
    """The addresses at which this process has its own view of a file."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [line.split() for line in maps]
    spans = (fields[0].split(b"-") for fields in lines if fields[1].endswith(b"p") and fields[4] != b"0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _free(allocation: _Allocation) -> None:
    if not allocation.storage.resizable():
        # A mapped checkpoint or a numpy array. All we can do is to let go of it.
        allocation.storage = torch.UntypedStorage(allocation.size, device=allocation.storage.device)
        allocation.views = [(tensor, _same_view(view, allocation.storage)) for tensor, view in allocation.views]
    for tensor, view in allocation.views:
        # Reading a tensor with no storage can crash the process, so it shows one element in its old shape.
        element = torch.full((), torch.nan if view.is_floating_point() else 0, device=view.device).to(view.dtype)
        tensor.data = element.expand(view.shape)
    # Emptying the storage frees it even while others, such as a traced plan, hold views of it.
    allocation.storage.resize_(0)


def _refill(allocation: _Allocation) -> None:
    allocation.storage.resize_(allocation.size)
    if allocation.saved is None:
        torch.empty(0, dtype=torch.uint8, device=allocation.storage.device).set_(allocation.storage).zero_()
    else:
        allocation.storage.copy_(allocation.saved)
    for tensor, view in allocation.views:
        tensor.data = view


def _same_view(view: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())
