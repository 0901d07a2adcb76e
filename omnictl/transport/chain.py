"""Passes each parcel along a chain of workers. The owner sends it to the first, and tells each to relay it to the next.

Every worker has a thread in the owner that brings it its parcels in order, so all hops of a chain work at once, on
successive parcels. A worker whose relay is lost gets the parcel from the owner, or from an earlier relay.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Sequence

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.fanout import wait
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.rpc import stubs
from omnictl.transport.remote_link import RemoteLink

_POLL_SECONDS = 0.05
#: After so many relays have failed to reach a worker, the owner sends to it for the rest of the transfer.
_MOST_FAILED_RELAYS = 2


@dataclasses.dataclass(eq=False)
class Parcel:
    message: pb.Parcel
    #: The owner's copy. It is let go once the loss of one worker cannot cost the others the parcel.
    data: torch.Tensor | None
    chain: Sequence[RemoteLink]
    #: The workers that have it, and how many of the chain have neither got it nor failed.
    holders: list[RemoteLink] = dataclasses.field(default_factory=list)
    waiting: int = 0
    #: Whether every worker but the first got its last parcel from a relay.
    proved: bool = False


def in_chain_order(links: Sequence[RemoteLink]) -> list[RemoteLink]:
    """The same for every owner. A host's workers follow each other, but the first two are on different hosts."""

    def place(link: RemoteLink) -> tuple[str, str, int, int]:
        worker = link.destination.worker
        return worker.host, link.destination.replica.replica, worker.rank.stage, worker.rank.rank

    ordered = sorted(links, key=place)
    return ordered[-1:] + ordered[:-1] if len({place(link)[0] for link in links}) > 1 else ordered


class Chains:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        #: Parcels, and what is to be done once those before it have arrived.
        self._queue: collections.deque[Parcel | Callable[[], None]] = collections.deque()

    def send(self, parcel: Parcel, deadline: Deadline) -> None:
        """Returns at once. In the end each worker either has the parcel, or has a failure on its link."""
        parcel.waiting, parcel.proved = len(parcel.chain), all(link.relayed for link in parcel.chain[1:])
        with self._changed:
            self._queue.append(parcel)
        turn = threading.Event()
        turn.set()
        for link in parcel.chain:
            following = threading.Event()
            job = link.courier.submit(self._bring, parcel, link, turn, following, deadline)
            if job.cancelled():  # the link has been closed
                self._passed(parcel)
            else:
                turn = following

    def then(self, action: Callable[[], None]) -> None:
        """Runs `action` once every parcel so far has arrived, perhaps on another thread."""
        with self._changed:
            self._queue.append(action)
            self._advance()

    def settle(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, seconds)

    def wait_for_release(self, parcels: Sequence[Parcel], deadline: Deadline) -> None:
        """Waits until the owner's copies may be overwritten."""
        with self._changed:
            if not self._changed.wait_for(lambda: all(parcel.data is None for parcel in parcels), deadline.left()):
                deadline.check("the workers to take the tensors")

    def _bring(
        self, parcel: Parcel, link: RemoteLink, turn: threading.Event, following: threading.Event, deadline: Deadline
    ) -> None:
        try:
            turn.wait()  # the worker before has the same deadline
            while link.unsettled and not link.failure:
                deadline.check("the worker to make room")
                link.unsettled = not link.settle(_POLL_SECONDS)
            if not link.failure:
                _fetch(parcel, link, deadline)
        except Exception as exception:
            link.fail(_explained(as_error(exception, Reason.TRANSFER_FAILED), deadline))
        finally:
            self._passed(parcel)
            following.set()

    def _passed(self, parcel: Parcel) -> None:
        with self._changed:
            parcel.waiting -= 1
            if parcel.data is not None and (not parcel.waiting or (parcel.proved and len(parcel.holders) > 1)):
                parcel.data = None
                self._changed.notify_all()
            self._advance()

    def _advance(self) -> None:
        queue = self._queue
        while queue and not (isinstance(queue[0], Parcel) and queue[0].waiting):
            if callable(item := queue.popleft()):
                item()
        if not queue:
            self._changed.notify_all()


def _fetch(parcel: Parcel, link: RemoteLink, deadline: Deadline) -> None:
    """Tries the nearest relay, then the owner, then other relays."""
    data, relays = parcel.data, _relays(parcel, link)
    sources: list[RemoteLink | torch.Tensor] = [*relays]
    if data is not None:
        sources = [*relays[:1], data] if len(link.failed_relays) < _MOST_FAILED_RELAYS else [data]
    error = Error(Reason.TRANSFER_FAILED, "the workers that were to relay its tensors have been lost")
    for source in sources:
        link.serial += 1
        message = pb.Parcel(link=link.name, serial=link.serial)
        message.MergeFrom(parcel.message)
        try:
            if isinstance(source, RemoteLink):
                _relay(source, link, message, deadline)
            else:
                link.sender.send(source, message, deadline)
        except Error as failure:
            error = Error(failure.reason, failure.message)  # a traceback would keep the owner's memory
            if link.failure or not deadline.left():
                break
            if isinstance(source, RemoteLink):
                link.failed_relays[source.destination.name] = error.message
        else:
            link.relayed = isinstance(source, RemoteLink)
            parcel.holders.append(link)
            return
    raise error


def _relays(parcel: Parcel, link: RemoteLink) -> list[RemoteLink]:
    """A few workers that could relay the parcel, nearest first. NCCL cannot join two processes on one GPU."""
    gpu = link.remote.survey.nccl_gpu if link.sender.kind.name == "nccl" else None
    relays: list[RemoteLink] = []
    for holder in reversed(parcel.holders):
        if not (holder.broken or holder.destination.name in link.failed_relays or holder.remote.survey.nccl_gpu == gpu):
            relays.append(holder)
        if len(relays) > _MOST_FAILED_RELAYS:
            break
    return relays


def _relay(source: RemoteLink, link: RemoteLink, parcel: pb.Parcel, deadline: Deadline) -> None:
    request = pb.RelayRequest(transport=link.sender.kind.name, address=link.destination.worker.address, parcel=parcel)
    call = source.call(stubs.Relay, request, deadline)
    while not wait([call], _POLL_SECONDS):
        if lost := link.failure or (source.broken and source.failure):
            raise Error(lost.reason, lost.message)
    call.result()


def _explained(error: Error, deadline: Deadline) -> Error:
    advice = "the trainer and its workers must reach each other on any port"
    if not deadline.left():
        return Error(Reason.TIMEOUT, f"{error.message}; allow a longer timeout, and note that {advice}")
    return Error(error.reason, f"{error.message}; {advice}") if error.reason == Reason.TRANSFER_FAILED else error
