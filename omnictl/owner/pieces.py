"""The boxes that one owner holds of an update's tensors, and those of them that it sends."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from omnictl.owner.base import check_tensor
from omnictl.owner.division import ManifestEntry, Part, Piece, Workload
from omnictl.owner.scales import Fp8Scales, Highest
from omnictl.shard import boxes_in, shards_in
from omnictl.sources.formats import require_zeros
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums
from omnictl.tensors.dtypes import to_wire


@dataclasses.dataclass(eq=False)
class Placement:
    """Where an owner's tensors lie within the manifest's tensors. The same object is used until that changes."""

    manifest: Sequence[ManifestEntry]
    #: For each tensor in memory: its index in the manifest and its box. None for one that is not sent itself.
    places: Sequence[tuple[int, Box] | None]
    scales: Fp8Scales | None


@dataclasses.dataclass
class OwnShards:
    """What one owner sends."""

    tensors: list[torch.Tensor]
    placement: Placement


class Pieces:
    """A mapping's tensors and shards, as boxes."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        self.described: list[Piece] = []
        self._tensors: list[torch.Tensor] = []
        for name, value in source.items():
            shards = shards_in(value)
            if not shards:
                check_tensor(name, value)
                self._add(name, tuple(value.shape), Box.whole(value.shape), value)
            for shard in shards:
                check_tensor(name, shard.tensor)
                for box, tensor in boxes_in(shard):
                    self._add(name, tuple(shard.shape), box, tensor)

    def view(self, part: Part) -> torch.Tensor:
        """Returns the values of a part of one of the pieces."""
        tensor, box = self._tensors[part.piece], self.described[part.piece].box
        if part.box == box:
            return tensor
        start = tensor.storage_offset() + box.offset(part.box, tensor.stride())
        return tensor.detach().as_strided(part.box.extent, tensor.stride(), start)

    def _add(self, name: str, shape: tuple[int, ...], box: Box, tensor: torch.Tensor) -> None:
        self.described.append(Piece(name, shape, to_wire(tensor.dtype, name), box))
        self._tensors.append(tensor)


class Assignment:
    """One rank's workload, with what has been compiled for it. It keeps none of the source's tensors."""

    def __init__(self, manifest: Sequence[ManifestEntry], workload: Workload) -> None:
        self.manifest = manifest
        self.workload = workload
        self._places = [(part.number, part.box) for part in workload.sends]
        self._quantises = any(entry.arithmetic for entry in manifest)
        #: Each of these two comes with the strides and devices of the tensors that it was compiled for.
        self._placement: tuple[object, Placement] | None = None
        self._reader: tuple[object, Copier] | None = None

    def overlap_digests(self, pieces: Pieces) -> np.ndarray:
        """Digests the boxes that other pieces hold too."""
        views = list(map(pieces.view, self.workload.overlaps))
        sums = Sums(len(views), flags=False)
        memory = Memory(views)
        geometry = _geometry(views)
        if self._reader is None or self._reader[0] != geometry:
            moves = []
            for slot, (view, (_, piece, box)) in enumerate(zip(views, self.workload.overlaps, strict=True)):
                source = Region(slot, 0, view.stride(), view.dtype)
                moves.append(Move(slot, pieces.described[piece].shape, *box, source, None, view.dtype))
            self._reader = geometry, Copier(moves, memory)
        self._reader[1].run(memory, None, sums)
        return sums.read()[0]

    def own(self, pieces: Pieces, highest: Highest) -> OwnShards:
        """Returns the shards that this rank sends. If the manifest has weights to quantise, it calls `highest` once."""
        for part in self.workload.zeros:
            require_zeros(self.manifest[part.number].name, pieces.view(part))
        views = list(map(pieces.view, self.workload.sends))
        geometry = _geometry(views) if self._quantises else None
        if self._placement is None or self._placement[0] != geometry:
            scales = Fp8Scales(self.manifest, self._places, Memory(views)) if self._quantises else None
            places = [*self._places, *[None] * len(scales.states), *scales.places] if scales else self._places
            self._placement = geometry, Placement(self.manifest, places, scales)
        placement = self._placement[1]
        if scales := placement.scales:
            scales.measure(views, highest)
            views += [*scales.states, *scales.sent]
        return OwnShards(views, placement)


def _geometry(tensors: Sequence[torch.Tensor]) -> object:
    return list(map(torch.Tensor.stride, tensors)), list(map(torch.Tensor.get_device, tensors))
