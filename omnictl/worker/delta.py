"""Turns a delta into ordinary buckets: each window is packed from the live weights, and then patched."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from omnictl.manifest import no_base
from omnictl.plan.plan import Share
from omnictl.plan.recorder import region_of
from omnictl.tensors import sparse
from omnictl.tensors.copy import Copier, Move, Sums
from omnictl.worker.offer import Offer, Shard, malformed

_LARGEST_WINDOW = 1 << 30


class Delta:
    def __init__(self, offer: Offer, share: Share) -> None:
        """Raises MANIFEST_UNKNOWN if a tensor cannot be read back, so that the sender tries again with whole ones."""
        assert offer.delta is not None
        message, self._patches = offer.delta
        if not 0 < message.window_bytes <= _LARGEST_WINDOW or 24 * len(message.windows) > len(self._patches):
            raise malformed("its delta's windows are too large or too many")
        self._share, self._generation = share, share.plan.generation
        self._scratch = share.plan.scratch(message.window_bytes + message.window_bytes % 2)
        self.windows = [Offer(window, {0: self._scratch}) for window in message.windows]
        patchable, live = share.patchable(), share.plan.live.memory
        self._packers = []
        for window in self.windows:
            shards = window.shards(share.specs)
            if not all(patchable[shard.tensor] for shard in shards):
                raise no_base()
            self._packers.append(Copier([move for shard in shards for move in self._moves(shard)], live, window.memory))

    @classmethod
    def of(cls, offer: Offer, share: Share) -> Delta:
        kept = offer.expansion
        if kept is None or kept._share is not share or kept._generation != share.plan.generation:
            offer.expansion = cls(offer, share)
        return offer.expansion

    def patched(self) -> Iterator[Offer]:
        """Each window in turn, in the same memory. Where this rank holds no part of a tensor, it holds rubbish."""
        patches, device, unused = self._patches, self._scratch.device, Sums(0, flags=False)
        table = patches[: 24 * len(self.windows)].view(torch.int64).view(-1, 3).tolist()
        for window, packer, (offset, values, gaps) in zip(self.windows, self._packers, table, strict=True):
            if min(offset, values, gaps) < 0 or offset % 2 or offset + values + gaps > len(patches):
                raise malformed("a patch lies outside its buffer")
            packer.run(self._share.plan.live.memory, window.memory, unused)
            patch = patches[offset : offset + values + gaps].to(device)
            if gaps and not sparse.apply(self._scratch.view(torch.int16), patch[:values], patch[values:]):
                raise malformed("a patch does not fit its window")
            yield window

    def _moves(self, shard: Shard) -> Iterator[Move]:
        share = self._share
        for copy in {copy.box: copy for route in share.routes[shard.tensor] for copy in route.copies}.values():
            if part := copy.box.overlap(shard.box):
                source = region_of(copy, part, share.plan.live.index[copy.span.slot])
                yield Move(-1, share.shapes[shard.tensor], *part, source, shard.at(part), source.dtype)
