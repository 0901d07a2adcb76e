"""The sender's end of a link to one worker."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import select
import socket
from collections.abc import Collection, Sequence

from omnictl.errors import Error, Reason, as_error, from_failure
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.transport import wire
from omnictl.transport.buffer import Buffer
from omnictl.v1.engine_service_pb2 import WorkerStatus
from omnictl.v1.types_pb2 import Header, TensorSpec

_HANG_UP_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Target:
    """A worker, and the replica that it belongs to."""

    replica: Header
    worker: WorkerStatus

    @property
    def name(self) -> str:
        return f"{self.replica.replica}: stage {self.worker.rank.stage} rank {self.worker.rank.rank}"


@dataclasses.dataclass(eq=False)
class Parcel:
    """A bucket's description. A worker keeps one that has an `id`, with what it has compiled for it."""

    layout: pb.Offer
    buffers: Sequence[Buffer]
    #: The bytes of an arena that it covers. Of borrowed memory, only their number counts.
    span: range
    id: int = 0


class Link(abc.ABC):
    """It never raises. A worker that takes no more has a `failure`, and its replica reports the cause."""

    def __init__(self, target: Target) -> None:
        self.target = target
        #: Set for good when the connection is lost.
        self.broken = False
        #: These two are of the current transfer.
        self.failure: Error | None = None
        self.receipts = 0
        self._transfer_id = ""
        self._buffers: set[int] = set()
        self._layouts: set[int] = set()

    def begin(self, transfer_id: str) -> None:
        self._transfer_id, self.receipts = transfer_id, 0
        self.failure = self.failure if self.broken else None

    def ship(self, parcel: Parcel, last: bool, tensors: Sequence[TensorSpec] = ()) -> None:
        if self.failure:
            return
        known = parcel.id in self._layouts
        for buffer in () if known else parcel.buffers:
            if buffer.id not in self._buffers:
                self._buffers.add(buffer.id)
                self.send(pb.Frame(buffer=buffer.message), buffer.descriptor)
        if parcel.id:
            self._layouts.add(parcel.id)
        layout = None if known else parcel.layout
        self.send(pb.Frame(bucket=pb.Bucket(offer_id=parcel.id, offer=layout, tensors=tensors, last=last)))

    def seal(self, digests: bytes) -> None:
        if not self.failure:
            self.send(pb.Frame(seal=pb.Seal(digests=digests)))

    def end(self) -> None:
        """Takes the memory back. A worker that still waits for buckets gives up."""
        if self._transfer_id:
            self.send(pb.Frame(end=True))
            self._transfer_id = ""
            self.failure = self.failure or Error(Reason.ABORTED, "the transfer has ended")

    def keep_only(self, parcels: Collection[Parcel], buffers: Collection[int]) -> None:
        """Has the worker drop all else."""
        layouts, unused = self._layouts - {parcel.id for parcel in parcels}, self._buffers.difference(buffers)
        if layouts or unused:
            self._layouts -= layouts
            self._buffers -= unused
            self.send(pb.Frame(forget=pb.Forget(buffers=unused, offers=layouts)))

    def send(self, frame: pb.Frame, descriptor: int | None = None) -> None:
        frame.transfer_id = self._transfer_id
        try:
            if not self.broken:
                self._send(frame, descriptor)
        except (OSError, Error) as cause:
            self._break(cause)
        except BaseException as interruption:  # half a frame may have gone
            self._break(interruption)
            raise

    def listen(self, seconds: float = 0) -> None:
        """Takes the receipts that have come, after waiting at most `seconds` for the first."""
        try:
            while not self.broken and (receipt := self._receive(seconds)):
                seconds = 0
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
    def _send(self, frame: pb.Frame, descriptor: int | None) -> None: ...

    @abc.abstractmethod
    def _receive(self, seconds: float) -> pb.Receipt | None:
        """None if none comes in time. Raises once the worker has hung up."""

    def _break(self, cause: BaseException) -> None:
        self.broken, self.failure = True, self.failure or Error(Reason.TRANSFER_FAILED, as_error(cause).message)
        self.close()


class LocalLink(Link):
    """To a worker of this user on this host. Raises OSError for any other."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._connection = wire.connect(target.worker.link)
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._connection:
            self._connection.shutdown(socket.SHUT_WR)
            self._connection.settimeout(_HANG_UP_SECONDS)
            while not self.broken and self._connection.recv(1 << 16):
                pass
        self.broken = True

    def _send(self, frame: pb.Frame, descriptor: int | None) -> None:
        wire.send(self._connection, frame, descriptor)

    def _receive(self, seconds: float) -> pb.Receipt | None:
        if not self._poll.poll(seconds * 1000):
            return None
        if (received := wire.receive(self._connection, pb.Receipt)) is None:
            raise ConnectionResetError("the worker has hung up")
        return received[0]
