"""The CUDA driver, for memory that torch's allocator cannot give: exportable, mapped from elsewhere, or pinned."""

from __future__ import annotations

import contextlib
import functools
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from omnictl.errors import Error, Reason


class Allocation:
    """Memory that the driver has handed out. `release` names the driver's function that gives it back."""

    def __init__(self, pointer: int, size: int, device: torch.device, release: str = "", keep: object = None) -> None:
        self.pointer, self.size, self.device = pointer, size, device
        if release:
            weakref.finalize(self, _release, release, pointer, device, keep).atexit = False

    def tensor(self, device: torch.device) -> torch.Tensor:
        """The bytes as kernels on `device` see them, wherever they lie. The tensor's views keep the allocation."""
        # torch's public constructors would ask the driver where the bytes lie, and copy them if that is elsewhere.
        storage: Any = torch._C._construct_storage_from_data_pointer(self.pointer, device, self.size)
        storage.allocation = self
        with torch.inference_mode(False):
            return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def usable(device: torch.device) -> bool:
    return device.type == "cuda" and driver() is not None


def gpu_uuid(device: torch.device) -> str:
    """The GPU's UUID. Empty where the driver cannot be called."""
    if not usable(device):
        return ""
    return _uuid(torch.cuda.current_device() if device.index is None else device.index)


def device_of(wanted: str) -> torch.device | None:
    """This process's number for a GPU, whatever CUDA_VISIBLE_DEVICES says."""
    count = torch.cuda.device_count() if wanted and driver() and torch.cuda.is_available() else 0
    return next((torch.device("cuda", index) for index in range(count) if _uuid(index) == wanted), None)


def allocate(size: int, device: torch.device) -> Allocation:
    """Memory that can be exported, unlike torch's expandable segments, and that is free as soon as it is dropped."""
    with context(device):
        return Allocation(int(call("cuMemAlloc", size)), size, device, "cuMemFree")


def pin(tensor: torch.Tensor, device: torch.device) -> torch.Tensor | None:
    """Pins host memory for as long as the result lives, which is the same bytes as a tensor on `device`.

    Returns None where that cannot be done. The memory then still works, at a fraction of the speed.
    """
    if not usable(device):
        return None
    pointer, flags = tensor.data_ptr(), driver().CU_MEMHOSTREGISTER_PORTABLE | driver().CU_MEMHOSTREGISTER_DEVICEMAP
    with contextlib.suppress(Error), context(device):
        call("cuMemHostRegister", pointer, tensor.nbytes, flags)
        pinned = Allocation(pointer, tensor.nbytes, device, "cuMemHostUnregister", keep=tensor)
        if int(call("cuMemHostGetDevicePointer", pointer, 0)) == pointer:
            return pinned.tensor(device)
    return None


def copy_aside(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies bytes that are ready, without queueing behind the trainer's or the engine's kernels, and waits."""
    device = source.device if source.is_cuda else target.device
    if device.type != "cuda":
        target.copy_(source)
        return
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        target.copy_(source, non_blocking=True)
    stream.synchronize()


@contextlib.contextmanager
def context(device: torch.device) -> Iterator[None]:
    """Makes torch's context current, as the driver's calls need: this thread may never have used CUDA."""
    call("cuCtxPushCurrent", _primary_context(device.index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def call(function: str, *args: Any) -> Any:
    """Calls a function of the driver, and returns its results. Raises for any status but success."""
    status, *results = getattr(driver(), function)(*args)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise Error(Reason.OUT_OF_MEMORY, "the GPU has no room for the transfer's buffer; lower max_staging_bytes")
    if status.name != "CUDA_SUCCESS":
        raise Error(Reason.TRANSFER_FAILED, f"{function} failed with {status.name}; `omnictl doctor` tells more")
    return results[0] if len(results) == 1 else results


@functools.cache
def driver() -> Any:
    """The driver's bindings. None without the `cuda` extra."""
    try:
        from cuda.bindings import driver as bindings
    except ImportError:
        return None
    return bindings if torch.version.cuda else None


def _release(function: str, pointer: int, device: torch.device, _kept: object) -> None:
    with contextlib.suppress(Error), context(device):
        call(function, pointer)


@functools.cache
def _primary_context(index: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", _device(index))


@functools.cache
def _uuid(index: int) -> str:
    return str(uuid.UUID(bytes=bytes(call("cuDeviceGetUuid", _device(index)).bytes)))


def _device(index: int) -> Any:
    call("cuInit", 0)
    return call("cuDeviceGet", index)
