"""Compiles a bucket against a rank's plan, so that running it takes no Python for each tensor."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from omnictl.plan.parameters import Slot
from omnictl.plan.plan import Group, RankManifest
from omnictl.plan.recorder import region_of
from omnictl.plan.routes import Route
from omnictl.tensors.boxes import Box, row_major
from omnictl.tensors.copy import Copier, Memory, Move, Region
from omnictl.worker.offer import MappedOffer, Shard

#: What a scratch tensor stands for: a layer's blank parameter, or a whole tensor on its way to the loader.
Scratch = Slot | Route


class GroupCopies(NamedTuple):
    """A bucket's copies into one group's scratch memory."""

    copier: Copier
    #: The tensors of the copier's target memory, on the meta device. They are allocated when they are first written.
    targets: dict[Scratch, torch.Tensor]


class Program:
    """The copiers that write one offer into the model.

    It keeps no tensor of the offer, whose memory may change between runs.
    """

    def __init__(self, offer: MappedOffer, manifest: RankManifest, *, writes: bool = True) -> None:
        """Without `writes`, the program only digests what the rank would read."""
        if manifest.generation != manifest.plan.generation:
            manifest.regroup()
        self._manifest = manifest
        self._generation = manifest.generation
        #: How many bytes go straight into the model, and how many pass the engine's loader or its processing.
        self.replayed_bytes = self.reloaded_bytes = 0
        #: Whether `copier` changes the model.
        self.touches = False
        #: The dtype that each tensor comes in, for those that cannot be read back.
        self.dtypes: dict[int, torch.dtype] = {}
        self._moves: list[Move] = []
        self._grouped: dict[Group, tuple[list[Move], dict[Scratch, tuple[int, torch.Tensor]]]] = {}
        shards = offer.shards(manifest.specs)
        #: For each shard: its tensor, how many elements it has, and how many of them the rank reads.
        self.tensors = np.array([shard.tensor for shard in shards], np.int64)
        self.sizes = np.array([shard.box.size for shard in shards], np.int64)
        self.reads = np.array([self._add(shard, writes) for shard in shards], np.int64)
        #: Makes the copies into the model itself, and digests whatever the groups' copiers do not.
        self.copier = Copier(self._moves, offer.memory, manifest.plan.live.memory)
        self.groups: dict[Group, GroupCopies] = {}
        for group, (moves, scratch) in self._grouped.items():
            targets = {key: form for key, (_, form) in scratch.items()}
            memory = Memory(list(targets.values()))
            memory.devices = [manifest.plan.device] * len(targets)
            self.groups[group] = GroupCopies(Copier(moves, offer.memory, memory), targets)
        del self._moves, self._grouped

    @classmethod
    def of(cls, offer: MappedOffer, manifest: RankManifest) -> Program:
        """The offer's program, compiled anew only if the manifest or the plan has changed."""
        kept = offer.program
        if not isinstance(kept, cls) or kept._manifest is not manifest or kept._generation != manifest.plan.generation:
            offer.program = cls(offer, manifest)
        return offer.program

    def _add(self, shard: Shard, writes: bool) -> int:
        """Adds the moves of one shard. Returns how many of its elements the rank reads."""
        manifest = self._manifest
        index = shard.tensor
        dtype = shard.region.dtype
        shape = manifest.shapes[index]
        live = manifest.plan.live
        undigested = {box: part for box in manifest.boxes[index] if (part := box.overlap(shard.box))}
        read = sum(part.size for part in undigested.values())
        routes = manifest.writes[index] if writes else []
        for route in routes:
            written = 0
            for copy in route.copies:
                part = copy.box.overlap(shard.box)
                written += part.size if part else 0
                if not (part and route.replayed):
                    continue
                slot = copy.span.slot
                if slot in route.model_plan.blank_of:
                    moves, base = self._scratch(route, slot, route.model_plan.blank_of[slot])
                else:
                    moves = self._moves
                    base = live.index[slot]
                    self.touches = True
                digest = index if undigested.pop(copy.box, None) else -1
                moves.append(Move(digest, shape, *part, shard.at(part), region_of(copy, part, base), dtype))
            if not route.replayed:
                moves, base = self._scratch(route, route, torch.empty(shape, dtype=route.dtype, device="meta"))
                whole = Box.whole(shape)
                strides = row_major(shape)
                target = Region(base, whole.offset(shard.box, strides) * route.dtype.itemsize, strides, route.dtype)
                digest = index if undigested.pop(whole, None) else -1
                moves.append(Move(digest, shape, *shard.box, shard.region, target, dtype))
            if route.readable:
                self.replayed_bytes += written * route.dtype.itemsize
            else:
                self.reloaded_bytes += (shard.box.size if route.computed else written) * route.dtype.itemsize
                self.dtypes[index] = dtype
        self._moves += [Move(index, shape, *part, shard.at(part), None, dtype) for part in undigested.values()]
        return read

    def _scratch(self, route: Route, key: Scratch, form: torch.Tensor) -> tuple[list[Move], int]:
        """The moves of the route's group, and the scratch tensor's number in their target memory."""
        moves, scratch = self._grouped.setdefault(self._manifest.group_of[route], ([], {}))
        return moves, scratch.setdefault(key, (len(scratch), form))[0]
