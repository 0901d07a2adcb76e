"""What a checkpoint on disk and a generated client's offer share: a rank reads them at prepare, to check them."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.plan.plan import RankManifest
from omnictl.tensors.copy import INFINITE, Sums
from omnictl.tensors.inspect import check_flags
from omnictl.transport.host_memory import available
from omnictl.worker.offer import Bucket, MappedOffer
from omnictl.worker.program import Program
from omnictl.worker.source import PulledSource, closing_error

#: Every rank on the host may stage at once, so each takes only a small part of what is free.
_FRACTION_OF_FREE_MEMORY = 1 / 32
_ALIGNMENT = 64

_Piece = TypeVar("_Piece")


class CheckedSource(PulledSource, Generic[_Piece]):
    """Reads the pieces that the rank needs, and checks them. If they fit, it keeps them for the commit."""

    #: What errors call the source.
    name: str

    def __init__(self) -> None:
        self._manifest: RankManifest | None = None
        self._staged: tuple[list[_Piece], list[Bucket]] | None = None
        self._writing: Iterator[Bucket] | None = None
        self._infinite: list[int] = []

    def first(self, deadline: Deadline) -> list[Bucket]:
        """A bucket with no shards, since only `check` learns which shards to read."""
        self._require_open()
        return [Bucket(MappedOffer(pb.Offer(), {}), last=False, infinite=self._infinite)]

    def check(self, manifest: RankManifest, deadline: Deadline) -> None:
        pieces = self._needed(manifest, whole=False)
        stage = self._staged_bytes(pieces) <= available() * _FRACTION_OF_FREE_MEMORY
        sums = Sums(len(self.specs))
        kept = []
        for bucket in self._verified(self._buckets(pieces, manifest, reuse=not stage)):
            deadline.check(f"{self.name} to be read")
            Program(bucket.offer, manifest, writes=False).copier.run(bucket.offer.memory, None, sums)
            if stage:
                Program.of(bucket.offer, manifest)
                kept.append(bucket)
        self.digests, flags = sums.read()
        check_flags(flags, manifest.names, manifest.dtypes)
        manifest.check_ties(self.digests)
        self._infinite[:] = np.flatnonzero(flags & INFINITE).tolist()
        self._manifest = manifest
        self._staged = (pieces, kept) if stage else None
        self._require_open()

    def next(self, deadline: Deadline) -> Bucket | None:
        self._require_open()
        if self._writing is None:
            assert self._manifest is not None
            # The update's options, or a model that has changed since prepare, may need whole tensors after all.
            pieces = self._needed(self._manifest, whole=not self._manifest.plan.live.follow())
            staged, self._staged = self._staged, None
            if staged and staged[0] == pieces:
                self._writing = iter(staged[1])
            else:
                self._writing = self._buckets(pieces, self._manifest, reuse=True)
        return next(self._writing, None)

    def close(self, why: Error | None = None) -> None:
        self._closed = closing_error(why)
        self._staged = None
        self._writing = iter(())

    @abc.abstractmethod
    def _needed(self, manifest: RankManifest, *, whole: bool) -> list[_Piece]:
        """The pieces that the rank reads, or with `whole` those of all tensors."""

    @abc.abstractmethod
    def _staged_bytes(self, pieces: Sequence[_Piece]) -> int:
        """How much host memory it takes to keep the pieces."""

    @abc.abstractmethod
    def _buckets(self, pieces: Sequence[_Piece], manifest: RankManifest, *, reuse: bool) -> Iterator[Bucket]:
        """Reads the pieces a bucket at a time. With `reuse`, a bucket need last only until the next is asked for."""

    @abc.abstractmethod
    def _verified(self, buckets: Iterator[Bucket]) -> Iterator[Bucket]:
        """Passes on the buckets that `check` reads, and raises after the last if the source was not as it should be."""


def aligned(size: int) -> int:
    """The room that a piece of `size` bytes takes in a bucket."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT
