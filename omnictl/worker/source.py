"""Where an update's buckets come from: senders, files on the engine's disk, a peer, or a generated client's offer."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.plan.plan import RankManifest
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.worker.offer import Bucket


class BucketSource(abc.ABC):
    """The buckets of one update, as a rank takes them."""

    #: Why the source was closed. None while it is open.
    _closed: Error | None = None

    @abc.abstractmethod
    def first(self, deadline: Deadline) -> list[Bucket]:
        """The buckets that are here once every sender has begun. They stay in place for `next`."""

    @abc.abstractmethod
    def check(self, manifest: RankManifest, deadline: Deadline) -> None:
        """Refuses values that must not be written."""

    @abc.abstractmethod
    def next(self, deadline: Deadline) -> Bucket | None:
        """The next bucket, or None after the last. Raises if the memory is no longer lent."""

    @abc.abstractmethod
    def expected(self, deadline: Deadline) -> bytes:
        """The digests of the whole tensors, as their senders saw them. Empty if there are no senders."""

    @abc.abstractmethod
    def close(self, why: Error | None = None) -> None:
        """Lets go of the memory. Any thread may call it, and a wait in another then raises."""

    def _require_open(self) -> None:
        if self._closed:
            raise closing_error(self._closed)


class PulledSource(BucketSource):
    """Tensors that have no sender. Each rank reads its slices by itself."""

    specs: list[TensorSpec]
    #: The digest of what this rank reads of each tensor, where `check` reads the values.
    digests: np.ndarray | None = None

    def expected(self, deadline: Deadline) -> bytes:
        return b""

    @abc.abstractmethod
    def confirm(self, digests: np.ndarray, names: Sequence[str]) -> None:
        """Raises unless the write has read the values that were to come."""


def closing_error(why: Error | None) -> Error:
    """A new exception for `why`, whose own traceback has frames that would keep the sender's memory mapped."""
    return Error(why.reason, why.message) if why else Error(Reason.ABORTED, "the update has ended")
