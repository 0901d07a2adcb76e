"""A checkpoint on the engine's disk, as the owner of an update's tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.plan.plan import Share
from omnictl.sources.checkpoint import read_checkpoint
from omnictl.tensors.copy import Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import check_flags
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.worker.offer import Bucket, Offer
from omnictl.worker.program import Program
from omnictl.worker.supply import Supply


class Files(Supply):
    def __init__(self, path: str, component: str, roots: Sequence[str]) -> None:
        self._checkpoint = read_checkpoint(path, component=component, on_engine=True, roots=roots)
        tensors = self._checkpoint.tensors
        self.specs = [
            TensorSpec(name=name, dtype=to_wire(it.dtype, name), shape=it.shape) for name, it in tensors.items()
        ]
        shards = [pb.Shard(tensor=index, buffer=index, dtype=spec.dtype) for index, spec in enumerate(self.specs)]
        self._buckets = [Bucket(Offer(pb.Offer(shards=shards), dict(enumerate(tensors.values()))))]
        self._digests: np.ndarray | None = None
        self._closed: Error | None = None

    def first(self, deadline: Deadline) -> list[Bucket]:
        if self._closed:
            raise self._closed
        self._checkpoint.check_unchanged()
        return list(self._buckets)

    def check(self, share: Share, deadline: Deadline) -> None:
        offer, sums = self.first(deadline)[0].offer, Sums(len(self.specs))
        Program(offer, share, writes=False).copier.run(offer.memory, None, sums)
        self._digests, flags = sums.read()
        check_flags(flags, share.names, share.dtypes)
        share.check_ties(self._digests)

    def next(self, deadline: Deadline) -> Bucket | None:
        if not self._buckets and not self._closed:
            return None
        bucket, self._buckets = self.first(deadline)[0], []
        return bucket

    def expected(self, deadline: Deadline) -> bytes:
        return b""

    def confirm(self, digests: np.ndarray, names: Sequence[str]) -> None:
        if changed := [names[index] for index in np.flatnonzero(digests != self._digests).tolist()]:
            raise Error(
                Reason.DIGEST_MISMATCH, f"{listing(changed)} changed on disk during the update; load them again"
            )

    def close(self, why: Error | None = None) -> None:
        self._closed, self._buckets = why or Error(Reason.ABORTED, "the update has ended"), []
        self._checkpoint.close()
