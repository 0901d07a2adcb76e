"""Where an update's buckets come from: senders, files on the engine's disk, a peer, or a generated client's offer."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np

from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.plan.plan import Share
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.worker.offer import Bucket


class Supply(abc.ABC):
    @abc.abstractmethod
    def first(self, deadline: Deadline) -> list[Bucket]:
        """The buckets that are here once every sender has begun. They stay in place for `next`."""

    @abc.abstractmethod
    def check(self, share: Share, deadline: Deadline) -> None:
        """Refuses values that must not be written."""

    @abc.abstractmethod
    def next(self, deadline: Deadline) -> Bucket | None:
        """None after the last. Raises if the memory is no longer lent."""

    @abc.abstractmethod
    def expected(self, deadline: Deadline) -> bytes:
        """The digests of the whole tensors, as their senders saw them. Empty if there are no senders."""

    @abc.abstractmethod
    def close(self, why: Error | None = None) -> None:
        """Lets go of the memory. Any thread may call it, and a wait in another then raises."""


class ReadSupply(Supply):
    """Tensors that have no sender. Each rank reads its slices by itself."""

    specs: list[TensorSpec]
    #: Of what this rank reads of each tensor, where `check` reads the values.
    digests: np.ndarray | None = None

    def expected(self, deadline: Deadline) -> bytes:
        return b""

    @abc.abstractmethod
    def confirm(self, digests: np.ndarray, names: Sequence[str]) -> None:
        """Raises unless the write has read the values that were to come."""
