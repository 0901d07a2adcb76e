"""CUDA IPC: a worker maps memory of the owner's GPU, which is its own GPU or one that it has peer access to."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.transport import cuda
from omnictl.transport.base import STAGING, Buffer, Packed, Transport, coarse, new_id

#: The most that is staged by default, and kept. A GPU takes long to switch between processes, so buckets are large.
LARGEST_BUFFER = 2 << 30

_HANDLE_BYTES = 64

#: Allocations by IPC handle. A process cannot open a handle of its own, and may open another's only once.
_allocations: weakref.WeakValueDictionary[bytes, cuda.Allocation] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class CudaIpc(Transport):
    """Lends the owner's GPU memory as it lies where it can, and otherwise stages in an exported buffer."""

    name = "cuda-ipc"
    largest_bucket = 2 << 30

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        #: The owner's own allocations that have been exported, by the driver's id for each.
        self._exported: weakref.WeakValueDictionary[int, _Exported] = weakref.WeakValueDictionary()

    def budget(self, size: int | None, source: torch.device) -> int:
        half = torch.cuda.mem_get_info(self.device)[0] // 2
        if size and size <= half and source.type == "cpu":  # or the engine would be paused while it crosses the bus
            return half
        return min(LARGEST_BUFFER, coarse(half))

    def allocate(self, size: int, *, lazily: bool) -> Buffer:
        allocation = cuda.allocate(size, self.device)
        buffer = _Exported(STAGING, allocation)
        buffer.tensor, buffer.temporary = allocation.tensor(self.device), size > LARGEST_BUFFER and not lazily
        return buffer

    def carry(self, bucket: Packed, buffer: Buffer, deadline: Deadline) -> None:
        assert buffer.tensor is not None
        data, offset = bucket.data, bucket.offset
        cuda.copy_aside(buffer.tensor[offset : offset + len(data)], data)

    def lend(self, pointers: Sequence[int]) -> list[tuple[Buffer, int]] | None:
        if torch.cuda.get_allocator_backend() != "native":
            return None
        places: dict[int, tuple[Buffer, int]] = {}
        segment = None
        try:
            with cuda.context(self.device):
                for pointer in sorted(pointers):
                    if segment is None or pointer >= segment.allocation.pointer + segment.size:
                        segment = self._segment(pointer)
                    places[pointer] = segment, pointer - segment.allocation.pointer
        except Error:  # torch's expandable segments cannot be exported
            return None
        return [places[pointer] for pointer in pointers]

    def _segment(self, pointer: int) -> _Exported:
        """The driver's allocation that `pointer` lies in, exported."""
        attribute = cuda.driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        number = int(cuda.call("cuPointerGetAttribute", attribute, pointer))
        segment = self._exported.get(number)
        if segment is None:
            start, size = cuda.call("cuMemGetAddressRange", pointer)
            segment = self._exported[number] = _Exported(new_id(), cuda.Allocation(int(start), size, self.device))
        return segment


class _Exported(Buffer):
    def __init__(self, number: int, allocation: cuda.Allocation) -> None:
        handle = export(allocation)
        super().__init__(pb.Buffer(id=number, size=allocation.size, cuda=pb.CudaMemory(ipc_handle=handle)))
        self.allocation = _allocations[handle] = allocation


def export(allocation: cuda.Allocation) -> bytes:
    with cuda.context(allocation.device):
        handle = cuda.call("cuIpcGetMemHandle", allocation.pointer)
    return bytes(_bytes_of(handle))


def open_buffer(buffer: pb.Buffer, device: torch.device) -> torch.Tensor:
    """The view that a worker on `device` has of an owner's buffer. It is unmapped when its last view is gone."""
    handle = buffer.cuda.ipc_handle
    if not cuda.usable(device) or len(handle) != _HANDLE_BYTES:
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} is no CUDA memory that this worker can map")
    driver = cuda.driver()
    with _lock, cuda.context(device):
        allocation = _allocations.get(handle)
        if allocation is None:
            raw = driver.CUipcMemHandle()
            _bytes_of(raw)[:] = handle
            pointer = int(
                cuda.call("cuIpcOpenMemHandle", raw, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
            )
            size = cuda.call("cuMemGetAddressRange", pointer)[1]
            allocation = _allocations[handle] = cuda.Allocation(pointer, size, device, "cuIpcCloseMemHandle")
        # This fails for memory that the device's kernels cannot reach, where a kernel would end the whole process.
        reachable = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        cuda.call("cuPointerGetAttribute", reachable, allocation.pointer)
    if not 0 < buffer.size <= allocation.size:
        raise Error(Reason.INVALID_ARGUMENT, f"buffer {buffer.id} has {allocation.size:,} bytes, not {buffer.size:,}")
    return allocation.tensor(device)[: buffer.size]


def _bytes_of(handle: Any) -> memoryview:
    """A handle's bytes, by address. Releases of the bindings differ in the name and the type of its one field."""
    return memoryview((ctypes.c_char * _HANDLE_BYTES).from_address(handle.getPtr())).cast("B")
