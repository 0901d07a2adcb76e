"""The transport interface. A carrier takes buckets to all the workers that are reached one way."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import torch

from omnictl.deadline import Deadline
from omnictl.sender.link import Link, Parcel
from omnictl.sender.source import Dtypes, Source
from omnictl.tensors.copy import Copier, Memory, Sums
from omnictl.transport.buffer import Arena
from omnictl.v1.types_pb2 import TensorSpec

#: The incarnations of the replicas that still want tensors. It raises if the transfer should stop.
Awaiting = Callable[[], Collection[str]]
#: Told how many bytes have arrived.
Report = Callable[[int], None]

_KEPT_PACKINGS = 4
_REHEARSAL_BYTES = 1 << 20
_POLL_SECONDS = 0.05


class Packed(NamedTuple):
    """One bucket of a source: what packs it, and what the workers are told."""

    copier: Copier
    parcel: Parcel


class Carrier(abc.ABC):
    #: What `transport` calls it.
    name: str

    def __init__(self, device: torch.device) -> None:
        #: Where its arena is.
        self.device = device
        self.links: list[Link] = []
        self.arena: Arena | None = None
        self.memory = Memory([])
        self._packings: dict[Hashable, list[Packed]] = {}

    @abc.abstractmethod
    def default_budget(self) -> int:
        """How much to stage at most, given what is free now."""

    @abc.abstractmethod
    def new_arena(self, size: int) -> Arena: ...

    def borrow(self, source: Source) -> Parcel | None:
        """Describes the source's own memory, if the workers can read it where it is."""
        return None

    def loans(self) -> Collection[Parcel]:
        """What was borrowed and stays mapped between updates."""
        return ()

    def stages(self) -> int:
        """The size of the largest update that would be staged by default."""
        return self.budget()

    def rehearse(self, deadline: Deadline) -> None:
        """Tries what an update needs, outside any transfer. It raises, or leaves failures on the links."""
        self.room(_REHEARSAL_BYTES, _REHEARSAL_BYTES).reserve(0, _REHEARSAL_BYTES)

    def relays(self, size: int, budget: int | None) -> bool:
        """Whether the workers can stage `size` bytes in memory of their own. `budget` is the caller's, if any."""
        return False

    def relay(
        self, source: Source, dtypes: Dtypes, sums: Sums | None, report: Report, awaiting: Awaiting, deadline: Deadline
    ) -> Parcel:
        """Moves the whole source there, digesting it into `sums`, and returns what to ship."""
        raise NotImplementedError

    def serve(self, links: list[Link]) -> None:
        """Closes any others that it had."""
        self.dismiss(lambda link: link not in links)
        self.links = links

    def dismiss(self, unwanted: Callable[[Link], bool]) -> None:
        for link in filter(unwanted, self.links):
            link.close()
        self.links = [link for link in self.links if not unwanted(link)]

    def begin(self, transfer_id: str, deadline: Deadline) -> None:
        for link in self.links:
            link.begin(transfer_id)

    def budget(self) -> int:
        return max(self.default_budget(), self.arena.size if self.arena else 0)

    def room(self, size: int, budget: int) -> Arena:
        """An arena of `size` to `budget` bytes. It is kept, as mapping a new one costs more than a copy."""
        if self.arena is None or not size <= self.arena.size <= max(size, budget):
            self.arena, self.memory, self._packings = None, Memory([]), {}
            self._tidy()
            self.arena = self.new_arena(size)
            self.memory = Memory([self.arena.tensor])
        return self.arena

    def packing(self, key: Hashable, compile_it: Callable[[], list[Packed]]) -> list[Packed]:
        packing = self._packings.pop(key, None) or compile_it()
        self._packings = dict([*list(self._packings.items())[1 - _KEPT_PACKINGS :], (key, packing)])
        return packing

    def ship(self, parcel: Parcel, last: bool, tensors: Sequence[TensorSpec], deadline: Deadline) -> None:
        """The parcel's bytes are in place, and stay until its receipts have come or the transfer has ended."""
        for link in self.links:
            link.ship(parcel, last, tensors)

    def seal(self, digests: bytes) -> None:
        for link in self.links:
            link.seal(digests)

    def wait(self, buckets: int, awaiting: Awaiting, deadline: Deadline) -> None:
        """Until every worker that still takes part is done with the first `buckets` buckets."""
        for link in self.links:
            while not link.failure and link.receipts < buckets:
                if link.target.replica.incarnation in awaiting():
                    deadline.check(f"{link.target.name} to take the tensors")
                    link.listen(deadline.left(_POLL_SECONDS))
                else:
                    link.end()

    def end(self) -> None:
        for link in self.links:
            link.end()
        self._tidy()

    def close(self) -> None:
        for link in self.links:
            link.close()
        self.links, self.arena, self.memory, self._packings = [], None, Memory([]), {}

    def _tidy(self) -> None:
        loans = self.loans()
        parcels = [*loans, *(packed.parcel for packing in self._packings.values() for packed in packing)]
        buffers = [buffer.id for loan in loans for buffer in loan.buffers] + ([self.arena.id] if self.arena else [])
        for link in self.links:
            link.keep_only(parcels, buffers)
