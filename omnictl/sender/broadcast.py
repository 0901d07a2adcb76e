"""The carrier for workers on other hosts. Its own thread broadcasts one bucket while the caller packs the next."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from concurrent import futures

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Reason, as_error
from omnictl.sender.carrier import Awaiting, Carrier, Report
from omnictl.sender.convener import Convener
from omnictl.sender.cutting import ALIGNMENT
from omnictl.sender.link import Parcel, Target
from omnictl.sender.local import coarse, device_budget, host_budget
from omnictl.sender.relay import Relay, RelayKey
from omnictl.sender.remote import Remote, RemoteLink
from omnictl.sender.source import Dtypes, Source
from omnictl.tensors.copy import Sums
from omnictl.threads import DaemonPool
from omnictl.transport.buffer import Arena, Buffer
from omnictl.transport.group import LARGEST_BROADCAST, Group
from omnictl.transport.mirror import MirroredArena
from omnictl.v1.types_pb2 import TensorSpec

#: Large enough to hide a round of calls, and small enough that packing the first delays little.
_RELAYED_SLOT = {"cpu": 32 << 20, "cuda": LARGEST_BROADCAST}
_POLL_SECONDS = 0.05
_STOP_SECONDS = 15.0


class BroadcastCarrier(Carrier):
    def __init__(self, kind: type[Group], device: torch.device, host: str) -> None:
        super().__init__(device)
        self.name = kind.name
        self._senders, self._crowds = 1, collections.Counter[str]()
        self._convener = Convener(kind, device, host)
        self._thread = DaemonPool(1, "omnictl-send")
        self._jobs: collections.deque[futures.Future[None]] = collections.deque()
        self._relay: Relay | None = None
        self._settled = False

    def link_to(self, remote: Remote) -> RemoteLink:
        return RemoteLink(remote, self._convener.abort)

    def share(self, senders: int, workers: Sequence[Target]) -> None:
        """A worker's memory is divided among the senders, and a host's among its workers."""
        self._senders, self._crowds = senders, collections.Counter(it.worker.host for it in workers)
        self._convener.shared = senders > 1

    def default_budget(self) -> int:
        on_host = self.device.type == "cpu"
        return min(host_budget() if on_host else device_budget(self.device), coarse(self._room(on_host)))

    def new_arena(self, size: int) -> Arena:
        return MirroredArena(size, self.device)

    def loans(self) -> Collection[Parcel]:
        """Touching fresh host memory takes as long as the transfer, so it is kept. A GPU's is given back."""
        return [self._relay.parcel] if self._relay and self._relay.mirror.on_host else ()

    def begin(self, transfer_id: str, deadline: Deadline) -> None:
        self._convener.stopped = self._settled = False
        super().begin(transfer_id, deadline)

    def stages(self) -> int:
        return max(self._room(on_host=True), self._room(on_host=False))

    def rehearse(self, deadline: Deadline) -> None:
        super().rehearse(deadline)
        assert self.arena is not None
        self._land(self.arena.tensor, self.arena, 0, deadline)

    def relays(self, size: int, budget: int | None) -> bool:
        return size <= (self.stages() if budget is None else budget)

    def relay(
        self, source: Source, dtypes: Dtypes, sums: Sums | None, report: Report, awaiting: Awaiting, deadline: Deadline
    ) -> Parcel:
        size = max(ALIGNMENT, source.geometry.size(dtypes))
        largest = min(_RELAYED_SLOT[self.device.type], self.budget() // 2)
        slot = size if size <= largest else min(largest, size // 2) // ALIGNMENT * ALIGNMENT
        arena = self.room(min(size, 2 * slot), size)
        key = RelayKey(source.geometry, dtypes, slot, size > self._room(on_host=False), sums is not None)
        if self._relay is None or self._relay.key != key:
            self._relay = None
            self._tidy()
            self._relay = Relay(key, source.memory, self.memory)
        relay, sums = self._relay, sums or Sums(0, flags=False)
        for number, (copier, start, span) in enumerate(relay.legs):
            self._wait_for_jobs(1, awaiting, deadline)
            if number > 1:
                report(relay.legs[number - 2].span.stop)
            if source.checkpoint:
                source.checkpoint.check_unchanged()
            copier.run(source.memory, self.memory, sums)
            copier.wait()
            self._later(self._land, arena.tensor[start : start + len(span)], relay.mirror, span.start, deadline)
        self._wait_for_jobs(0, awaiting, deadline)
        return relay.parcel

    def ship(self, parcel: Parcel, last: bool, tensors: Sequence[TensorSpec], deadline: Deadline) -> None:
        """The frame follows once all have the bytes, so a broadcast that breaks can be repeated."""
        if (arena := self.arena) in parcel.buffers and arena:
            self._later(
                self._land, arena.tensor[parcel.span.start : parcel.span.stop], arena, parcel.span.start, deadline
            )
        self._later(super().ship, parcel, last, list(tensors), deadline)

    def end(self) -> None:
        self._stop()
        super().end()

    def close(self) -> None:
        self._stop()
        self._convener.close()
        self._thread.shutdown()
        self._relay = None
        super().close()

    @property
    def remote_links(self) -> list[RemoteLink]:
        return [link for link in self.links if isinstance(link, RemoteLink)]

    def _room(self, on_host: bool) -> int:
        """The most that every worker can spare: half of what it has free, its share of a host's."""
        if not on_host and self.device.type == "cpu":
            return 0
        kept, rooms = self._relay.mirror if on_host and self._relay else None, []
        for link in self.remote_links:
            survey, crowd = link.remote.survey, self._crowds[link.target.worker.host] or 1
            free = survey.host_free // crowd if on_host else survey.device_free
            rooms.append((free // self._senders + (kept.size if kept and link.holds(kept) else 0)) // 2)
        return min(rooms, default=0)

    def _land(self, data: torch.Tensor, mirror: Buffer, offset: int, deadline: Deadline) -> None:
        links = [link for link in self.remote_links if not link.failure]
        if any([link.show(mirror) for link in links]) or not self._settled:  # noqa: C419
            # A broadcast does not queue behind frames, and must not overtake these or the last transfer's.
            for link in links:
                while not (link.settle(_POLL_SECONDS) or link.failure or self._convener.stopped):
                    deadline.check(f"{link.target.name} to make room")
            self._settled = True
        for start in range(0, len(data), LARGEST_BROADCAST):
            self._convener.broadcast(links, data[start : start + LARGEST_BROADCAST], mirror, offset + start, deadline)

    def _later(self, action: Callable[..., None], *arguments: object) -> None:
        def job() -> None:
            try:
                if not self._convener.stopped:
                    action(*arguments)
            except Exception as exception:
                for link in self.remote_links:
                    link.fail(as_error(exception, Reason.TRANSFER_FAILED))

        while self._jobs and self._jobs[0].done():
            self._jobs.popleft()
        self._jobs.append(self._thread.submit(job))

    def _wait_for_jobs(self, at_most: int, awaiting: Awaiting, deadline: Deadline) -> None:
        while True:
            wanted = awaiting()
            for link in self.links:
                if link.target.replica.incarnation not in wanted:
                    link.end()
            if len(self._jobs) <= at_most:
                return
            deadline.check("the workers to take the tensors")
            if futures.wait([self._jobs[0]], _POLL_SECONDS).done:
                self._jobs.popleft()

    def _stop(self) -> None:
        self._convener.stop()
        if futures.wait(self._jobs, _STOP_SECONDS).not_done:  # it must not go on in the next transfer
            for link in self.links:
                link.close()
        self._jobs.clear()
