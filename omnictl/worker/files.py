"""A checkpoint on the engine's disk, as the owner of an update's tensors. A rank reads only its own slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.plan.plan import Share
from omnictl.sources.checkpoint import read_checkpoint
from omnictl.sources.spelling import Spelling
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import INFINITE, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import check_flags
from omnictl.transport.host_memory import available
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.worker.offer import Bucket, Offer
from omnictl.worker.program import Program
from omnictl.worker.saved import Quantised, fitted
from omnictl.worker.supply import ReadSupply

BUCKET_BYTES = 32 << 20
#: Every rank on the host may stage at once, so each takes only a small part of what is free.
_SHARE_OF_FREE_MEMORY = 1 / 32
_ALIGNMENT = 64

#: A tensor's index, and a box of it.
Slice = tuple[int, Box]


class Files(ReadSupply):
    """Reads the slices once at prepare, to check them. If they fit, it keeps them, and the commit reads no file."""

    def __init__(self, path: str, component: str, roots: Sequence[str], spelling: Spelling) -> None:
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
        self._share: Share | None = None
        self._staged: tuple[list[Slice], list[Bucket]] | None = None
        self._writing: Iterator[Bucket] | None = None
        self._infinite: list[int] = []
        self._closed: Error | None = None

    def first(self, deadline: Deadline) -> list[Bucket]:
        """A bucket with no shards: which ones to read is known only to `check`."""
        self._require_open()
        return [Bucket(Offer(pb.Offer(), {}), last=False, infinite=self._infinite)]

    def check(self, share: Share, deadline: Deadline) -> None:
        slices, sums, kept = self._slices(share), Sums(len(self.specs)), []
        stage = sum(map(self._size, slices)) <= available() * _SHARE_OF_FREE_MEMORY
        for bucket in self._buckets(slices, share, reuse=not stage):
            deadline.check("the checkpoint to be read")
            Program(bucket.offer, share, writes=False).copier.run(bucket.offer.memory, None, sums)
            if stage:
                Program.of(bucket.offer, share)
                kept.append(bucket)
        try:
            self._checkpoint.end_reading()
        finally:
            self._require_open()  # another thread may have closed the files meanwhile
        self.digests, flags = sums.read()
        check_flags(flags, share.names, share.dtypes)
        share.check_ties(self.digests)
        self._infinite[:] = np.flatnonzero(flags & INFINITE).tolist()
        self._share, self._staged = share, (slices, kept) if stage else None
        self._require_open()

    def next(self, deadline: Deadline) -> Bucket | None:
        self._require_open()
        if self._writing is None:
            assert self._share is not None
            # The update's options, or a model that has changed since prepare, may need whole tensors after all.
            slices = self._slices(self._share, whole=not self._share.plan.live.follow())
            staged, self._staged = self._staged, None
            kept = staged[1] if staged and staged[0] == slices else None
            self._writing = self._buckets(slices, self._share, reuse=True) if kept is None else iter(kept)
        return next(self._writing, None)

    def confirm(self, digests: np.ndarray, names: Sequence[str]) -> None:
        if changed := [names[index] for index in np.flatnonzero(digests != self.digests).tolist()]:
            raise Error(Reason.SOURCE_CHANGED, f"{listing(changed)} changed on disk during the update; load them again")

    def close(self, why: Error | None = None) -> None:
        self._closed = why or Error(Reason.ABORTED, "the update has ended")
        self._staged, self._writing = None, iter(())
        self._checkpoint.close()

    def _require_open(self) -> None:
        if self._closed:
            raise self._closed

    def _slices(self, share: Share, whole: bool = False) -> list[Slice]:
        slices: list[Slice] = []
        for index, (routes, boxes) in enumerate(zip(share.routes, share.boxes, strict=True)):
            if whole or not all(route.replayed for route in routes):  # the engine's loader takes whole tensors
                slices.append((index, Box.whole(share.shapes[index])))
            else:
                most = BUCKET_BYTES // self._tensors[index].dtype.itemsize
                slices += [(index, band) for box in boxes for band in box.bands(most)]
        return slices

    def _size(self, part: Slice) -> int:
        index, box = part
        return -(-box.size * self._tensors[index].dtype.itemsize // _ALIGNMENT) * _ALIGNMENT

    def _buckets(self, slices: Sequence[Slice], share: Share, reuse: bool) -> Iterator[Bucket]:
        """With `reuse`, each bucket is valid only until the next is asked for."""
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
            offer = self._read(group, share, _bytes(size) if shared is None else shared)
            yield Bucket(offer, last=group is groups[-1], infinite=self._infinite)

    def _read(self, slices: Sequence[Slice], share: Share, buffer: torch.Tensor) -> Offer:
        shards, offset = [], 0
        try:
            for index, box in slices:
                tensor, dtype = self._tensors[index], self.specs[index].dtype
                into = buffer[offset : offset + box.size * tensor.dtype.itemsize]
                if isinstance(tensor, Quantised):
                    strides = tensor.read(self._checkpoint, box, into, share.plan.live)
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
        return Offer(pb.Offer(shards=shards), {0: buffer})


def _bytes(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
