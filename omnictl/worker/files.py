"""A checkpoint on the engine's disk, as the owner of an update's tensors. A rank reads only its own slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.plan.plan import RankManifest
from omnictl.sources.checkpoint import read_checkpoint
from omnictl.sources.spelling import Spelling
from omnictl.tensors.boxes import Box
from omnictl.tensors.dtypes import to_wire
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.worker.checked import CheckedSource, aligned
from omnictl.worker.offer import Bucket, MappedOffer
from omnictl.worker.saved import Quantised, fitted

BUCKET_BYTES = 32 << 20

#: A tensor's index, and a box of it.
Slice = tuple[int, Box]


class FileSource(CheckedSource[Slice]):
    name = "the checkpoint"

    def __init__(self, path: str, component: str, roots: Sequence[str], spelling: Spelling) -> None:
        super().__init__()
        self._checkpoint = read_checkpoint(path, component=component, on_engine=True, roots=roots)
        try:
            self._tensors = list(fitted(self._checkpoint, spelling))
        except BaseException:
            self._checkpoint.close()
            raise
        self.specs = [
            TensorSpec(name=tensor.name, dtype=to_wire(tensor.dtype, tensor.name), shape=tensor.shape)
            for tensor in self._tensors
        ]

    def confirm(self, digests: np.ndarray, names: Sequence[str]) -> None:
        if changed := [names[index] for index in np.flatnonzero(digests != self.digests).tolist()]:
            raise Error(Reason.SOURCE_CHANGED, f"{listing(changed)} changed on disk during the update; load them again")

    def close(self, why: Error | None = None) -> None:
        super().close(why)
        self._checkpoint.close()

    def _verified(self, buckets: Iterator[Bucket]) -> Iterator[Bucket]:
        yield from buckets
        try:
            self._checkpoint.end_reading()
        finally:
            self._require_open()  # another thread may have closed the files meanwhile

    def _staged_bytes(self, slices: Sequence[Slice]) -> int:
        return sum(map(self._size, slices))

    def _needed(self, manifest: RankManifest, *, whole: bool) -> list[Slice]:
        slices: list[Slice] = []
        for index, (routes, boxes) in enumerate(zip(manifest.routes, manifest.boxes, strict=True)):
            if whole or not all(route.replayed for route in routes):  # the engine's loader takes whole tensors
                slices.append((index, Box.whole(manifest.shapes[index])))
            else:
                most = BUCKET_BYTES // self._tensors[index].dtype.itemsize
                slices += [(index, band) for box in boxes for band in box.bands(most)]
        return slices

    def _size(self, part: Slice) -> int:
        index, box = part
        return aligned(box.size * self._tensors[index].dtype.itemsize)

    def _buckets(self, slices: Sequence[Slice], manifest: RankManifest, *, reuse: bool) -> Iterator[Bucket]:
        groups: list[list[Slice]] = [[]]
        sizes = [0]
        for part in slices:
            if sizes[-1] and sizes[-1] + self._size(part) > BUCKET_BYTES:
                groups.append([])
                sizes.append(0)
            groups[-1].append(part)
            sizes[-1] += self._size(part)
        shared = _bytes(max(sizes)) if reuse else None
        for group, size in zip(groups, sizes, strict=True):
            offer = self._read(group, manifest, _bytes(size) if shared is None else shared)
            yield Bucket(offer, last=group is groups[-1], infinite=self._infinite)

    def _read(self, slices: Sequence[Slice], manifest: RankManifest, buffer: torch.Tensor) -> MappedOffer:
        shards, offset = [], 0
        try:
            for index, box in slices:
                tensor = self._tensors[index]
                dtype = self.specs[index].dtype
                into = buffer[offset : offset + box.size * tensor.dtype.itemsize]
                if isinstance(tensor, Quantised):
                    strides = tensor.read(self._checkpoint, box, into, manifest.plan.live)
                else:
                    strides = tensor.read(self._checkpoint, box, into)
                shards.append(
                    pb.Shard(
                        tensor=index, origin=box.origin, extent=box.extent, dtype=dtype, offset=offset, strides=strides
                    )
                )
                offset += self._size((index, box))
            self._checkpoint.check_unchanged()
        finally:
            self._require_open()  # another thread may have closed the files meanwhile
        return MappedOffer(pb.Offer(shards=shards), {0: buffer})


def _bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
