"""What every way of sending one update's tensors has in common."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence

import numpy as np

from omnictl.deadline import Deadline
from omnictl.sender.carrier import Awaiting, Carrier
from omnictl.sender.link import Parcel
from omnictl.v1.types_pb2 import TensorSpec

#: Told the bytes sent so far, and the total if it is known.
Progress = Callable[[int, int | None], None]


class Transfer(abc.ABC):
    def __init__(self, carriers: Sequence[Carrier], budget: int | None, progress: Progress | None) -> None:
        self.carriers, self._asked_budget, self._progress = carriers, budget, progress
        self.wire_bytes = 0

    def begin(self, transfer_id: str, deadline: Deadline) -> None:
        for carrier in self.carriers:
            carrier.begin(transfer_id, deadline)

    @abc.abstractmethod
    def stage(self, wanted: Sequence[Sequence[int]], awaiting: Awaiting, deadline: Deadline) -> None:
        """Checks the values, and sends as much as the budget holds, while the engines still generate.

        `wanted` has the wire dtypes that the engines expect: a row for each distinct answer.
        """

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises SOURCE_CHANGED if memory that has yet to be read is no longer what was checked."""

    @abc.abstractmethod
    def finish(self, awaiting: Awaiting, deadline: Deadline) -> None:
        """Sends the rest, as fast as the workers take it."""

    def applied(self, update_id: str) -> None:  # noqa: B027
        """Called once the update has succeeded."""

    def end(self) -> None:
        for carrier in self.carriers:
            carrier.end()

    def _budget(self, carriers: Sequence[Carrier]) -> int:
        """For each of `carriers`. They all get the same buckets."""
        if self._asked_budget is None:
            return min(carrier.budget() for carrier in carriers)
        return max(32, self._asked_budget // len(carriers))

    def _ship(
        self, carrier: Carrier, parcel: Parcel, last: bool, deadline: Deadline, tensors: Sequence[TensorSpec] = ()
    ) -> None:
        carrier.ship(parcel, last, tensors, deadline)
        self.wire_bytes += len(parcel.span)

    def _seal(self, digests: np.ndarray) -> None:
        for carrier in self.carriers:
            carrier.seal(digests.astype("<u8").tobytes())

    def _report(self, done: int, total: int | None) -> None:
        if self._progress:
            self._progress(done, total)

    def _heard(self) -> bool:
        """Whether any worker still takes buckets."""
        return any(not link.failure for carrier in self.carriers for link in carrier.links)
