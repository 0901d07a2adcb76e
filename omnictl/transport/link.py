"""The owner's end of a link to one worker. Offers go one way, and receipts come back."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import select
import socket
import threading
import weakref
from collections.abc import Sequence

import torch.distributed as dist

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, from_failure
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.transport import wire
from omnictl.transport.base import Buffer, Offer
from omnictl.v1.engine_service_pb2 import WorkerStatus
from omnictl.v1.types_pb2 import Header

_HANG_UP_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Destination:
    """A worker, and the replica that it belongs to."""

    replica: Header
    worker: WorkerStatus

    @property
    def name(self) -> str:
        return f"{self.replica.replica}: stage {self.worker.rank.stage} rank {self.worker.rank.rank}"


class Link(abc.ABC):
    """The owner's connection to one worker.

    Its methods never raise: a worker that takes no more has a `failure` here, and its replica reports the cause. Any
    thread may send, and one at a time may listen.
    """

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        #: Set for good when the connection is lost.
        self.broken = False
        #: Why the worker has left the current transfer, and how many of its buckets it no longer needs.
        self.failure: Error | None = None
        self.receipts = 0
        self._transfer_id = ""
        self._answered = self._introduced = False
        self._lock = threading.RLock()
        #: The buffers and the offers that the worker has been shown, by id.
        self._buffers: dict[int, weakref.ref[Buffer]] = {}
        self._offers: dict[int, weakref.ref[Offer]] = {}

    def begin(self, transfer_id: str) -> None:
        with self._lock:
            self._transfer_id = transfer_id
            self.receipts = 0
            self.failure = self.failure if self.broken else None

    def show(self, buffer: Buffer) -> None:
        """Has the worker map a buffer, unless it has already."""
        with self._lock:
            shown = self._buffers.get(buffer.id)
            if shown is None or shown() is not buffer:
                self._buffers[buffer.id] = weakref.ref(buffer)
                self._send(pb.Frame(buffer=buffer.message), buffer.descriptor)

    def post(self, offer: Offer, buffers: Sequence[Buffer], bucket: pb.Bucket) -> None:
        """Says that the offer's bytes are in `buffers`, where they stay until their receipt or the transfer's end."""
        with self._lock:
            if self.failure:
                return
            frame = pb.Frame(bucket=bucket)
            known = offer.id in self._offers
            if not (known and offer.lent):
                for buffer in buffers:
                    self.show(buffer)
            frame.bucket.offer_id = offer.id
            if not known:
                self._offers[offer.id] = weakref.ref(offer)
                frame.bucket.offer.CopyFrom(offer.message)
            self._send(frame)

    def seal(self, seal: pb.Seal) -> None:
        if not self.failure:
            self._send(pb.Frame(seal=seal))

    def end(self) -> None:
        """Takes the memory back, so that a worker which still waits for buckets gives up. The worker also drops the
        offers and buffers that the owner has dropped.
        """
        with self._lock:
            if self._transfer_id:
                self._send(pb.Frame(end=True))
                self._transfer_id = ""
                self.failure = self.failure or Error(Reason.ABORTED, "the transfer has ended")
            offers = [number for number, offer in self._offers.items() if offer() is None]
            buffers = [number for number, buffer in self._buffers.items() if buffer() is None]
            if offers or buffers:
                self.forget(buffers, offers)

    def hide(self, buffer: Buffer) -> None:
        """Has the worker let go of a buffer, and waits briefly until it has."""
        if buffer.id in self._buffers:
            self.forget([buffer.id], [])
            self.catch_up()

    def catch_up(self) -> None:
        """Waits briefly until the worker has handled all that was sent."""
        self.ask(pb.Probe(), Deadline(_HANG_UP_SECONDS))

    def ask(self, probe: pb.Probe, deadline: Deadline) -> Error | None:
        """Waits until the worker has handled all that was sent, and has read what `probe` names."""
        self._answered = False
        self._send(pb.Frame(probe=probe))
        while not (self._answered or self.broken):
            if not deadline.left():
                return Error(Reason.TIMEOUT, "the worker did not answer in time; is it frozen?")
            self.listen(deadline.left(0.05))
        return self.failure

    def listen(self, seconds: float = 0) -> None:
        """Takes the receipts that have come, after waiting at most `seconds` for the first."""
        try:
            while not self.broken and (receipt := self._receive(seconds)):
                seconds = 0
                self._answered |= receipt.answers_probe
                if receipt.transfer_id == self._transfer_id:
                    self.receipts = max(self.receipts, receipt.buckets)
                    if receipt.HasField("failure"):
                        self.failure = self.failure or from_failure(receipt.failure)
        except (OSError, Error) as cause:
            self._break(cause)

    @abc.abstractmethod
    def close(self) -> None:
        """Waits briefly for the worker to let go of what it has mapped."""

    @abc.abstractmethod
    def _write(self, frame: pb.Frame, descriptor: int | None) -> None: ...

    @abc.abstractmethod
    def _receive(self, seconds: float) -> pb.Receipt | None:
        """Returns None if no receipt comes in time. Raises once the worker has hung up."""

    def forget(self, buffers: Sequence[int], offers: Sequence[int]) -> None:
        """Has the worker drop the buffers and the offers with these ids."""
        for number in buffers:
            self._buffers.pop(number, None)
        for number in offers:
            del self._offers[number]
        self._send(pb.Frame(forget=pb.Forget(buffers=buffers, offers=offers)))

    def _send(self, frame: pb.Frame, descriptor: int | None = None) -> None:
        with self._lock:
            frame.transfer_id = self._transfer_id
            if not self._introduced:
                frame.sender = _own_name()
                self._introduced = True
            try:
                if not self.broken:
                    self._write(frame, descriptor)
            except (OSError, Error) as cause:
                self._break(cause)

    def _break(self, cause: Exception) -> None:
        self.broken, self.failure = True, self.failure or Error(Reason.TRANSFER_FAILED, as_error(cause).message)
        self.close()


class LocalLink(Link):
    """A link to a worker of this user on this host. Making one to any other raises OSError."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination)
        self._connection = wire.connect(destination.worker.link)
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._connection:
            self._connection.shutdown(socket.SHUT_WR)
            self._connection.settimeout(_HANG_UP_SECONDS)
            while not self.broken and self._connection.recv(1 << 16):
                pass
        self.broken, self.failure = True, self.failure or Error(Reason.ABORTED, "the link is closed")

    def _write(self, frame: pb.Frame, descriptor: int | None) -> None:
        # A worker that hangs up says why first, so that is left for `listen` to find.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            wire.send(self._connection, frame, descriptor)

    def _receive(self, seconds: float) -> pb.Receipt | None:
        if not self._poll.poll(seconds * 1000):
            return None
        received = wire.receive(self._connection, pb.Receipt)
        if received is None:
            raise ConnectionResetError("the worker has hung up")
        return received[0]


def _own_name() -> str:
    rank = f"rank {dist.get_rank()}, " if dist.is_available() and dist.is_initialized() else ""
    return f"{rank}process {os.getpid()} on {socket.gethostname()}"
