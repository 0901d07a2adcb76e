"""Passes each payload along a chain of workers. The owner sends it to the first, and each relays it to the next.

Every worker has a thread in the owner that brings it its payloads in order, so all hops of a chain work at once, on
successive payloads. A worker whose relay is lost gets the payload from the owner, or from an earlier relay.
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

#: How often a waiting thread looks for a failure. Success wakes it at once, and an owner has a thread for each worker.
_POLL_SECONDS = 0.25
#: After so many relays have failed to reach a worker, the owner sends to it for the rest of the transfer.
_MOST_FAILED_RELAYS = 2


@dataclasses.dataclass(eq=False)
class Payload:
    """The part of a bucket that goes to one chain of workers in one send each."""

    message: pb.Payload
    #: The owner's copy. It is let go once the loss of one worker cannot cost the others the payload.
    data: torch.Tensor | None
    chain: Sequence[RemoteLink]
    #: The workers that have the payload, and how many of the chain have neither got it nor failed.
    holders: list[RemoteLink] = dataclasses.field(default_factory=list)
    waiting: int = 0
    #: Whether every worker but the first got its last payload from a relay.
    proved: bool = False


def in_chain_order(links: Sequence[RemoteLink]) -> list[RemoteLink]:
    """Sorts links into an order that is the same for every owner.

    A host's workers follow each other, but the first two workers are on different hosts.
    """

    def place(link: RemoteLink) -> tuple[str, str, int, int]:
        worker = link.destination.worker
        return worker.host, link.destination.replica.replica, worker.rank.stage, worker.rank.rank

    ordered = sorted(links, key=place)
    return ordered[-1:] + ordered[:-1] if len({place(link)[0] for link in links}) > 1 else ordered


class Chains:
    """The payloads that are on their way, in the order in which they were sent."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        #: Payloads, and what is to be done once those before it have arrived.
        self._queue: collections.deque[Payload | Callable[[], None]] = collections.deque()

    def send(self, payload: Payload, deadline: Deadline) -> None:
        """Starts to send a payload. In the end each worker either has it, or has a failure on its link."""
        payload.waiting = len(payload.chain)
        payload.proved = all(link.relayed for link in payload.chain[1:])
        with self._changed:
            self._queue.append(payload)
        turn = threading.Event()
        turn.set()
        for link in payload.chain:
            following = threading.Event()
            job = link.send_thread.submit(self._bring, payload, link, turn, following, deadline)
            if job.cancelled():  # the link has been closed
                self._passed(payload)
            else:
                turn = following

    def then(self, action: Callable[[], None]) -> None:
        """Runs `action` once every payload so far has arrived, perhaps on another thread."""
        with self._changed:
            self._queue.append(action)
            self._advance()

    def settle(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, seconds)

    def wait_for_release(self, payloads: Sequence[Payload], deadline: Deadline) -> None:
        """Waits until the owner's copies may be overwritten."""
        with self._changed:
            if not self._changed.wait_for(lambda: all(payload.data is None for payload in payloads), deadline.left()):
                deadline.check("the workers to take the tensors")

    def _bring(
        self, payload: Payload, link: RemoteLink, turn: threading.Event, following: threading.Event, deadline: Deadline
    ) -> None:
        """Gets the payload to one worker, once the worker before it has set `turn`. Then sets `following`."""
        try:
            turn.wait()  # no timeout, since the thread of the worker before keeps the same deadline
            while link.unsettled and not link.failure:
                deadline.check("the worker to make room")
                link.unsettled = not link.settle(_POLL_SECONDS)
            if not link.failure:
                _fetch(payload, link, deadline)
        except Exception as exception:
            link.fail(_explained(as_error(exception, Reason.TRANSFER_FAILED), deadline))
        finally:
            self._passed(payload)
            following.set()

    def _passed(self, payload: Payload) -> None:
        """Notes that one more worker has got the payload, or has failed to."""
        with self._changed:
            payload.waiting -= 1
            if payload.data is not None and (not payload.waiting or (payload.proved and len(payload.holders) > 1)):
                payload.data = None
                self._changed.notify_all()
            self._advance()

    def _advance(self) -> None:
        """Drops the payloads at the head of the queue that have arrived, and runs the actions between them."""
        queue = self._queue
        while queue and not (isinstance(queue[0], Payload) and queue[0].waiting):
            item = queue.popleft()
            if callable(item):
                item()
        if not queue:
            self._changed.notify_all()


def _fetch(payload: Payload, link: RemoteLink, deadline: Deadline) -> None:
    """Has the payload sent to a worker: by the nearest relay, or else by the owner, or else by other relays."""
    data, relays = payload.data, _relays(payload, link)
    sources: list[RemoteLink | torch.Tensor] = [*relays]
    if data is not None:
        sources = [*relays[:1], data] if len(link.failed_relays) < _MOST_FAILED_RELAYS else [data]
    error = Error(Reason.TRANSFER_FAILED, "the workers that were to relay its tensors have been lost")
    for source in sources:
        link.serial += 1
        message = pb.Payload(link=link.name, serial=link.serial)
        message.MergeFrom(payload.message)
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
            payload.holders.append(link)
            return
    raise error


def _relays(payload: Payload, link: RemoteLink) -> list[RemoteLink]:
    """A few workers that could relay the payload, nearest first. NCCL cannot join two processes on one GPU."""
    gpu = link.remote.survey.nccl_gpu if link.sender.kind.name == "nccl" else None
    relays: list[RemoteLink] = []
    for holder in reversed(payload.holders):
        if not (holder.broken or holder.destination.name in link.failed_relays or holder.remote.survey.nccl_gpu == gpu):
            relays.append(holder)
        if len(relays) > _MOST_FAILED_RELAYS:
            break
    return relays


def _relay(source: RemoteLink, link: RemoteLink, payload: pb.Payload, deadline: Deadline) -> None:
    request = pb.RelayRequest(transport=link.sender.kind.name, address=link.destination.worker.address, payload=payload)
    call = source.call(stubs.Relay, request, deadline)
    while not wait([call], _POLL_SECONDS):
        lost = link.failure or (source.failure if source.broken else None)
        if lost:
            raise Error(lost.reason, lost.message)
    call.result()


def _explained(error: Error, deadline: Deadline) -> Error:
    advice = "the trainer and its workers must reach each other on any port"
    if not deadline.left():
        return Error(Reason.TIMEOUT, f"{error.message}; allow a longer timeout, and note that {advice}")
    return Error(error.reason, f"{error.message}; {advice}") if error.reason == Reason.TRANSFER_FAILED else error
