"""Compiles a bucket against a rank's plan, so that running it takes no Python for each tensor."""

from __future__ import annotations

import numpy as np

from omnictl.plan.plan import Plan, Share
from omnictl.plan.recorder import Copy
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Move, Region
from omnictl.worker.offer import Offer, Shard


class Program:
    def __init__(self, offer: Offer, share: Share, *, writes: bool = True) -> None:
        """Without `writes` it only digests what the rank would read."""
        self._share, self._generation = share, share.plan.generation
        #: The shards of tensors that go through the engine's loader.
        self.reloaded: list[Shard] = []
        self.replayed_bytes = self.reloaded_bytes = 0
        #: How many elements of each tensor it reads.
        self.reads = np.zeros(len(share.specs), np.int64)
        self._moves: list[Move] = []
        self._predictions: list[Move] = []
        for shard in offer.shards(share.specs):
            self._add(shard, writes)
        self.copier = Copier(self._moves, offer.memory, share.plan.live.memory)
        #: Digests what the unchecked routes would write, to compare with what the loader does write.
        self.predictor = Copier(self._predictions, offer.memory) if self._predictions else None
        del self._moves, self._predictions

    @classmethod
    def of(cls, offer: Offer, share: Share) -> Program:
        kept = offer.program
        if kept is None or kept._share is not share or kept._generation != share.plan.generation:
            offer.program = cls(offer, share)
        return offer.program

    def _add(self, shard: Shard, writes: bool) -> None:
        share, index, dtype = self._share, shard.tensor, shard.region.dtype
        shape = share.shapes[index]
        undigested = {box: part for box in share.boxes[index] if (part := box.overlap(shard.box))}
        self.reads[index] += sum(part.size for part in undigested.values())
        routes = share.routes[index] if writes else []
        for route in routes:
            parts = [(copy, part) for copy in route.copies if (part := copy.box.overlap(shard.box))]
            size = (shard.box.size if route.computed else sum(part.size for _, part in parts)) * route.dtype.itemsize
            if route.replayed:
                self.replayed_bytes += size
                for copy, part in parts:
                    slot = index if undigested.pop(copy.box, None) else -1
                    self._moves.append(Move(slot, shape, *part, shard.at(part), target(share.plan, copy, part), dtype))
            else:
                self.reloaded_bytes += size
                for copy, part in parts if route.replayable else ():
                    self._predictions.append(Move(index, shape, *part, shard.at(part), None, copy.landing.dtype))
        self._moves += [Move(index, shape, *part, shard.at(part), None, dtype) for part in undigested.values()]
        if not all(route.replayed for route in routes):
            self.reloaded.append(shard)


def target(plan: Plan, copy: Copy, part: Box) -> Region:
    """Where a part of a copy's box lies in the model."""
    landing = copy.landing
    offset = landing.offset + copy.box.offset(part, copy.strides) * landing.dtype.itemsize
    return Region(plan.live.index[landing.slot], offset, copy.strides, landing.dtype)
