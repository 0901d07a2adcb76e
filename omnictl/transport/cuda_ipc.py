"""CUDA IPC, with the driver's own handles. A handle covers a whole allocation, and GPUs are paired by UUID."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.transport.buffer import Arena, Buffer

_HANDLE_BYTES = 64


class _Span:
    """Device memory that torch can wrap. A tensor made from it keeps it alive."""

    def __init__(self, pointer: int, size: int) -> None:
        self.pointer, self.size = pointer, size
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}


# By handle: a process cannot open its own, and may open another's only once.
_spans: weakref.WeakValueDictionary[bytes, _Span] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def gpu_uuid(device: torch.device) -> str:
    """Empty where CUDA IPC cannot be used."""
    if device.type != "cuda" or _driver() is None:
        return ""
    return _uuid(torch.cuda.current_device() if device.index is None else device.index)


def device_of(wanted: str) -> torch.device | None:
    """This process's number for a GPU, whatever CUDA_VISIBLE_DEVICES says."""
    count = torch.cuda.device_count() if wanted and _driver() and torch.cuda.is_available() else 0
    return next((torch.device("cuda", index) for index in range(count) if _uuid(index) == wanted), None)


class DeviceArena(Arena):
    """It comes straight from the driver, since torch's expandable segments cannot be exported."""

    def __init__(self, size: int, device: torch.device) -> None:
        with _context(device):
            pointer = int(_call("cuMemAlloc", size))
            self._span = _Span(pointer, size)
            weakref.finalize(self._span, _release, "cuMemFree", pointer, device).atexit = False
            super().__init__(size, cuda=_export(self._span, device))
        self.tensor = torch.as_tensor(self._span, device=device)


class Segment(Buffer):
    """One of the trainer's own allocations."""

    def __init__(self, pointer: int, size: int, device: torch.device) -> None:
        self.pointer, self._span = pointer, _Span(pointer, size)
        super().__init__(size, cuda=_export(self._span, device))


class Segments:
    """Exports each allocation once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._exported: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()

    def epoch(self) -> int:
        """While this stays the same, an address lies in the allocation that it lay in before."""
        return torch.cuda.memory_stats_as_nested_dict(self._device)["segment"]["all"]["freed"]

    def holding(self, pointers: list[int]) -> dict[int, Segment] | None:
        """The allocation of each address. None if one cannot be exported."""
        if torch.cuda.get_allocator_backend() != "native":
            return None
        found, segment = {}, None
        attribute = _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        try:
            with _context(self._device):
                for pointer in sorted(pointers):
                    if segment is None or pointer >= segment.pointer + segment.size:
                        number = int(_call("cuPointerGetAttribute", attribute, pointer))
                        if (segment := self._exported.get(number)) is None:
                            start, size = _call("cuMemGetAddressRange", pointer)
                            segment = self._exported[number] = Segment(int(start), size, self._device)
                    found[pointer] = segment
        except Error:
            return None
        return found


def open_buffer(buffer: pb.Buffer) -> torch.Tensor:
    """The worker's view. It is unmapped when the last tensor that uses it is gone."""
    device, handle = device_of(buffer.cuda.gpu_uuid), buffer.cuda.ipc_handle
    if device is None or len(handle) != _HANDLE_BYTES:
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} is no CUDA memory on a GPU that this worker sees")
    with _lock, _context(device):
        span = _spans.get(handle)
        if span is None:
            raw = _driver().CUipcMemHandle()
            _bytes_of(raw)[:] = handle
            lazily = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            pointer = int(_call("cuIpcOpenMemHandle", raw, lazily))
            span = _spans[handle] = _Span(pointer, _call("cuMemGetAddressRange", pointer)[1])
            weakref.finalize(span, _release, "cuIpcCloseMemHandle", pointer, device).atexit = False
    if not 0 < buffer.size <= span.size:
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} has {span.size:,} bytes, not {buffer.size:,}")
    return torch.as_tensor(span, device=device)[: buffer.size]


def _export(span: _Span, device: torch.device) -> pb.CudaMemory:
    raw = _call("cuIpcGetMemHandle", span.pointer)
    handle = bytes(_bytes_of(raw))
    _spans[handle] = span
    return pb.CudaMemory(ipc_handle=handle, gpu_uuid=gpu_uuid(device))


def _bytes_of(handle: Any) -> memoryview:
    """Releases of the bindings differ in what they call the handle's one field, and in its type."""
    return memoryview((ctypes.c_char * _HANDLE_BYTES).from_address(handle.getPtr())).cast("B")


def _release(function: str, pointer: int, device: torch.device) -> None:
    with contextlib.suppress(Error), _context(device):
        _call(function, pointer)


@contextlib.contextmanager
def _context(device: torch.device) -> Iterator[None]:
    """The driver's calls need torch's context on this thread, which may never have used CUDA."""
    _call("cuCtxPushCurrent", _primary_context(device.index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


@functools.cache
def _primary_context(index: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _device(index))


@functools.cache
def _uuid(index: int) -> str:
    return str(uuid.UUID(bytes=bytes(_call("cuDeviceGetUuid", _device(index)).bytes)))


def _device(index: int) -> Any:
    _call("cuInit", 0)
    return _call("cuDeviceGet", index)


def _call(function: str, *args: Any) -> Any:
    status, *results = getattr(_driver(), function)(*args)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise Error(Reason.OUT_OF_MEMORY, "the GPU has no room for the transfer's buffer; lower max_staging_bytes")
    if status.name != "CUDA_SUCCESS":
        raise Error(Reason.TRANSFER_FAILED, f'{function} failed with {status.name}; try transport="shm"')
    return results[0] if len(results) == 1 else results


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        return None
    return driver if torch.version.cuda else None
