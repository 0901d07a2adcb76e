"""Staging on other hosts: a whole update passes through two small slots here into one buffer on each worker."""

from __future__ import annotations

from typing import NamedTuple

from omnictl.internal.v1 import link_pb2 as pb
from omnictl.sender.cutting import ALIGNMENT, Cut, aligned, largest, piece
from omnictl.sender.link import Parcel
from omnictl.sender.source import Dtypes, Geometry
from omnictl.tensors.boxes import row_major
from omnictl.tensors.copy import Copier, Memory
from omnictl.transport.buffer import new_id
from omnictl.transport.mirror import Mirror


class RelayKey(NamedTuple):
    geometry: Geometry
    dtypes: Dtypes
    slot: int
    #: Where the workers keep it.
    on_host: bool
    #: Whether packing digests too.
    digests: bool


class Leg(NamedTuple):
    """What packs one slot, where that slot starts, and which of the mirror's bytes it fills."""

    copier: Copier
    start: int
    span: range


class Relay:
    """Each tensor lies in one piece in the mirror, however the slots cut it, so a worker never has to assemble one."""

    def __init__(self, key: RelayKey, source: Memory, slots: Memory) -> None:
        geometry, slot = key.geometry, key.slot
        self.key, self.mirror = key, Mirror(max(ALIGNMENT, geometry.size(key.dtypes)), key.on_host)
        pieces, offset = [], 0
        cuts: list[list[Cut]] = [[] for _ in range(0, self.mirror.size, slot)]
        for index, (shape, box, dtype) in enumerate(zip(geometry.shapes, geometry.boxes, key.dtypes, strict=True)):
            if box.size or 0 in shape:
                pieces.append(piece(index, shape, box, dtype, self.mirror.id, offset if box.size else 0))
            done, steps = 0, row_major(box.extent)
            while done < box.size:
                leg, used = divmod(offset + done * dtype.itemsize, slot)
                part = largest(box, steps, done, (slot - used) // dtype.itemsize)
                cuts[leg].append(Cut(leg, index, shape, part, dtype, leg % 2 * slot + used))
                done += part.size
            offset += aligned(box.size * dtype.itemsize)
        self.parcel = Parcel(pb.Offer(shards=pieces), [self.mirror], range(offset), new_id())
        copiers = [Copier(geometry.moves(its, digests=key.digests), source, slots) for its in cuts]
        self.legs = [
            Leg(copier, leg % 2 * slot, range(leg * slot, min(offset, (leg + 1) * slot)))
            for leg, copier in enumerate(copiers)
        ]
