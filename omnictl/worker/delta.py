"""Turns a delta into ordinary buckets: each window is packed from the live weights, and then patched."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from omnictl.manifest import no_base
from omnictl.plan.plan import RankManifest
from omnictl.plan.recorder import region_of
from omnictl.tensors import sparse
from omnictl.tensors.copy import Copier, Move, Sums
from omnictl.worker.offer import MappedOffer, Shard, malformed

_LARGEST_WINDOW = 1 << 30
#: The patches begin with a table that has three int64 for each window.
_ROW_BYTES = 24


class Delta:
    """The windows of an offer's delta, with the copiers that pack each from the live weights."""

    def __init__(self, offer: MappedOffer, manifest: RankManifest) -> None:
        """Raises MANIFEST_UNKNOWN if a tensor cannot be read back, so that the sender tries again with whole ones."""
        assert offer.delta is not None
        message, self._patches = offer.delta
        if not 0 < message.window_bytes <= _LARGEST_WINDOW or _ROW_BYTES * len(message.windows) > len(self._patches):
            raise malformed("its delta's windows are too large or too many")
        self._manifest = manifest
        self._generation = manifest.plan.generation
        self._scratch = manifest.plan.scratch(message.window_bytes + message.window_bytes % 2)
        self.windows = [MappedOffer(window, {0: self._scratch}) for window in message.windows]
        patchable = manifest.patchable()
        live = manifest.plan.live.memory
        self._packers = []
        for window in self.windows:
            shards = window.shards(manifest.specs)
            if not all(patchable[shard.tensor] for shard in shards):
                raise no_base()
            self._packers.append(Copier([move for shard in shards for move in self._moves(shard)], live, window.memory))

    @classmethod
    def of(cls, offer: MappedOffer, manifest: RankManifest) -> Delta:
        """The offer's delta, made anew only if the manifest or the plan has changed."""
        kept = offer.expansion
        if kept is None or kept._manifest is not manifest or kept._generation != manifest.plan.generation:
            offer.expansion = cls(offer, manifest)
        return offer.expansion

    def patched(self) -> Iterator[MappedOffer]:
        """Yields each window in turn, in the same memory. What this rank does not hold of a tensor is rubbish there."""
        patches = self._patches
        device = self._scratch.device
        unused = Sums(0, flags=False)
        table = patches[: _ROW_BYTES * len(self.windows)].view(torch.int64).view(-1, 3).tolist()
        for window, packer, (offset, values, gaps) in zip(self.windows, self._packers, table, strict=True):
            if min(offset, values, gaps) < 0 or offset % 2 or offset + values + gaps > len(patches):
                raise malformed("a patch lies outside its buffer")
            packer.run(self._manifest.plan.live.memory, window.memory, unused)
            patch = patches[offset : offset + values + gaps].to(device)
            if gaps and not sparse.apply(self._scratch.view(torch.int16), patch[:values], patch[values:]):
                raise malformed("a patch does not fit its window")
            yield window

    def _moves(self, shard: Shard) -> Iterator[Move]:
        manifest = self._manifest
        for copy in {copy.box: copy for route in manifest.routes[shard.tensor] for copy in route.copies}.values():
            if part := copy.box.overlap(shard.box):
                source = region_of(copy, part, manifest.plan.live.index[copy.span.slot])
                yield Move(-1, manifest.shapes[shard.tensor], *part, source, shard.at(part), source.dtype)
