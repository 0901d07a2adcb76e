"""The carriers for workers on the sender's own host."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from omnictl.internal.v1 import link_pb2 as pb
from omnictl.sender.carrier import Carrier
from omnictl.sender.cutting import LARGEST_SLOT, piece
from omnictl.sender.link import Parcel
from omnictl.sender.source import Geometry, Source
from omnictl.transport import cuda_ipc, shm
from omnictl.transport.buffer import Arena, Buffer, new_id

_KEPT_LOANS = 4
_LEAST_BUDGET = 2 << 20


def host_budget() -> int:
    """A quarter of what is free, in coarse steps, so that the arena seldom changes."""
    return coarse(shm.available() // 4)


def device_budget(device: torch.device) -> int:
    return min(2 * LARGEST_SLOT, coarse(torch.cuda.mem_get_info(device)[0] // 2))


class ShmCarrier(Carrier):
    name = "shm"

    def default_budget(self) -> int:
        return host_budget()

    def new_arena(self, size: int) -> Arena:
        return shm.SharedArena(size)

    def borrow(self, source: Source) -> Parcel | None:
        """A checkpoint's files."""
        checkpoint, geometry = source.checkpoint, source.geometry
        if checkpoint is None or not checkpoint.places.keys() >= set(geometry.names):
            return None
        buffers = [Buffer(size, descriptor=descriptor) for descriptor, size in checkpoint.files]
        pieces = []
        for index, name in enumerate(geometry.names):
            file, offset = checkpoint.places[name]
            dtype = geometry.dtypes[index]
            if offset % dtype.itemsize:
                return None
            pieces.append(piece(index, geometry.shapes[index], geometry.boxes[index], dtype, buffers[file].id, offset))
        return Parcel(pb.Offer(shards=pieces), buffers, range(geometry.size(geometry.dtypes)))


class _Loan(NamedTuple):
    pointers: np.ndarray
    epoch: int
    parcel: Parcel


class CudaIpcCarrier(Carrier):
    """Mapping a trainer's memory costs more than copying it through an arena, so it is borrowed only to be kept."""

    name = "cuda-ipc"

    def __init__(self, device: torch.device, resident: bool) -> None:
        super().__init__(device)
        self._resident = resident
        self._segments = cuda_ipc.Segments(device)
        self._loans: dict[Geometry, _Loan] = {}

    def default_budget(self) -> int:
        return device_budget(self.device)

    def new_arena(self, size: int) -> Arena:
        return cuda_ipc.DeviceArena(size, self.device)

    def borrow(self, source: Source) -> Parcel | None:
        geometry, pointers = source.geometry, source.memory.pointers
        if not self._resident or geometry.devices != {self.device}:
            return None
        loan, epoch = self._loans.pop(geometry, None), self._segments.epoch()
        if loan is None or loan.epoch != epoch or not np.array_equal(loan.pointers, pointers):
            held = {index: pointer for index, pointer in enumerate(pointers.tolist()) if geometry.boxes[index].size}
            segments = self._segments.holding(list(held.values()))
            if segments is None:
                return None
            parcel = _lent(geometry, held, segments)
            loan = _Loan(pointers, epoch, loan.parcel if loan and loan.parcel.layout == parcel.layout else parcel)
        self._loans = dict([*list(self._loans.items())[1 - _KEPT_LOANS :], (geometry, loan)])
        return loan.parcel

    def loans(self) -> Collection[Parcel]:
        return [loan.parcel for loan in self._loans.values()]

    def close(self) -> None:
        super().close()
        self._loans = {}


def _lent(geometry: Geometry, held: dict[int, int], segments: dict[int, cuda_ipc.Segment]) -> Parcel:
    buffers = list(dict.fromkeys(segments.values()))
    pieces = []
    for index, (shape, box, dtype) in enumerate(zip(geometry.shapes, geometry.boxes, geometry.dtypes, strict=True)):
        if index in held:
            segment = segments[held[index]]
            pieces.append(piece(index, shape, box, dtype, segment.id, held[index] - segment.pointer))
            pieces[-1].strides.extend(geometry.strides[index])
        elif 0 in shape:
            pieces.append(piece(index, shape, box, dtype, buffers[0].id, 0))
    return Parcel(pb.Offer(shards=pieces), buffers, range(geometry.size(geometry.dtypes)), new_id())


def coarse(size: int) -> int:
    return max(_LEAST_BUDGET, 1 << size.bit_length() >> 1)
