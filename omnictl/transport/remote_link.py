"""The owner's end of a link to a worker that shares no memory with it, over that worker's gRPC server."""

from __future__ import annotations

import logging
import queue
import secrets
import socket
import threading

from omnictl.credentials import Tls
from omnictl.deadline import DEFAULT_SECONDS, LONGEST_SECONDS, Deadline
from omnictl.errors import Error, Reason, from_failure, located, to_failure
from omnictl.fanout import Call
from omnictl.internal.v1 import link_pb2
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.rpc import address as addresses
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel
from omnictl.rpc.stubs import Reply, Request, Rpc
from omnictl.shutdown import start_thread
from omnictl.threads import DaemonPool
from omnictl.transport.link import Destination, Link
from omnictl.transport.sender import Sender

_log = logging.getLogger("omnictl")
#: Frames that can wait are posted all the same once they have so many bytes.
_MOST_HELD_BYTES = 1 << 20


class Remote:
    """A worker that shares no memory with the sender. It is kept from one update to the next."""

    def __init__(self, destination: Destination, token: str | None, tls: Tls | None) -> None:
        worker = destination.worker
        if addresses.is_local(worker.address) and worker.host != socket.gethostname():
            raise Error(
                Reason.NO_TRANSPORT,
                f"{destination.name}: the worker is on {worker.host}, and listens only on {worker.address}; give its "
                "replica's --listen that host's own IP address",
            )
        self.destination = destination
        self.channel = Channel(worker.address, token, destination.name, tls)
        #: The worker's latest survey.
        self.survey = pb.SurveyResponse()
        #: The sender's own address, as the worker sees it.
        self.sender_host = ""

    def surveyed(self, call: Call) -> None:
        """Takes the worker's answer to a survey. Raises if none came, or if another worker gave it."""
        destination = self.destination
        try:
            self.survey = call.result()
            self.sender_host = self.sender_host or addresses.own_host(destination.worker.address)
        except (OSError, Error) as cause:
            if isinstance(cause, Error) and cause.reason != Reason.UNREACHABLE:
                raise
            raise Error(
                Reason.NO_TRANSPORT,
                f"{destination.name}: the worker does not answer on {destination.worker.address}. It has died or "
                "frozen, or the trainer cannot reach that port; `omnictl doctor` tells more",
            ) from None
        if self.survey.incarnation != destination.worker.incarnation:
            raise Error(
                Reason.NO_TRANSPORT, f"{destination.name}: another worker answers on {destination.worker.address}"
            )


class RemoteLink(Link):
    """A link over gRPC, whose frames are posted in the background, in order."""

    def __init__(self, remote: Remote, sender: Sender) -> None:
        super().__init__(remote.destination)
        self.remote = remote
        self.sender = sender
        self.name = secrets.token_hex(16)
        #: The thread that brings the worker its payloads, and how many sends that thread has ordered.
        self.send_thread, self.serial = DaemonPool(1, "omnictl-send"), 0
        #: Whether the worker's last payload came from a relay, and the errors of this transfer's failed relays.
        self.relayed = False
        self.failed_relays: dict[str, str] = {}
        self._changed = threading.Condition(self._lock)
        self._waiting = pb.PostFramesRequest()
        self._opened = self._posting = False
        #: The bytes of the frames that have been held back since the last call.
        self._held_bytes = 0
        #: Whether a frame is under way that a payload must not overtake: one that frees buffers, or a transfer's first.
        self.unsettled = True
        self._inbox: queue.SimpleQueue[link_pb2.Receipt] = queue.SimpleQueue()
        self._stream = remote.channel.stream(stubs.OpenLink, pb.OpenLinkRequest(link=self.name), LONGEST_SECONDS)
        start_thread("omnictl-receipts", self._read)

    def begin(self, transfer_id: str) -> None:
        with self._changed:
            super().begin(transfer_id)
            self.unsettled = True
            self.failed_relays = {}
            self._send(link_pb2.Frame())  # from here on, the worker gives the update up if the owner dies

    def call(self, method: Rpc[Request, Reply], request: Request, deadline: Deadline) -> Call[Reply]:
        request.link = self.name  # type: ignore[attr-defined]
        return self.remote.channel.start(method, request, deadline.left())

    def fail(self, error: Error) -> None:
        """Takes the worker out of this transfer, and has its replica report why."""
        with self._changed:
            if not self.failure:
                self.failure = Error(error.reason, error.message.removeprefix(f"{self.destination.name}: "))
                self._waiting.failure.CopyFrom(to_failure(self.failure))
                self._flush()

    def settle(self, seconds: float) -> bool:
        """Waits until the worker has handled all that was sent, or is lost."""
        with self._changed:
            return self._changed.wait_for(lambda: self.broken or (self._opened and not self._posting), seconds)

    def check_open(self, deadline: Deadline) -> None:
        if not self.settle(deadline.left()):
            self._lose(Error(Reason.TIMEOUT, "timed out waiting for the worker; is it frozen?"))
        if self.broken and self.failure:
            raise located(self.failure, self.destination.name)

    def close(self) -> None:
        self._lose(Error(Reason.ABORTED, "the link is closed"))

    def _write(self, frame: link_pb2.Frame, descriptor: int | None) -> None:
        self.unsettled |= bool(frame.forget.buffers)
        self._waiting.frames.append(frame)
        # A worker begins only when it has all staged buckets, so one call tells it of them all.
        if frame.bucket.more_staged:
            self._held_bytes += frame.ByteSize()
            if self._held_bytes < _MOST_HELD_BYTES:
                return
        self._flush()

    def _receive(self, seconds: float) -> link_pb2.Receipt | None:
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None

    def _flush(self) -> None:
        if not self._posting and not self.broken and self._waiting.ByteSize():
            request, self._waiting, self._posting = self._waiting, pb.PostFramesRequest(), True
            self._held_bytes = 0
            self.call(stubs.PostFrames, request, Deadline(DEFAULT_SECONDS)).add_done_callback(self._posted)

    def _posted(self, call: Call) -> None:
        if isinstance(error := call.exception(), Error):
            self._lose(error)
        with self._changed:
            self._posting = False
            self._flush()
            self._changed.notify_all()

    def _read(self) -> None:
        try:
            for reply in self._stream:
                receipt = reply.receipt
                with self._changed:
                    self._opened = True
                    if receipt.HasField("failure") and receipt.transfer_id == self._transfer_id:
                        self.failure = self.failure or from_failure(receipt.failure)
                    self._changed.notify_all()
                self._inbox.put(receipt)
            self._lose(Error(Reason.UNREACHABLE, "the worker is shutting down"))
        except Error as error:
            self._lose(error)

    def _lose(self, error: Error) -> None:
        with self._changed:
            known, self.broken = self.broken, True
            self.failure = self.failure or Error(error.reason, error.message)
            self._changed.notify_all()
        self._stream.cancel()
        self.sender.close()
        self.send_thread.shutdown()
        if not known and self._transfer_id and error.reason != Reason.ABORTED:
            _log.warning("omnictl lost %s", located(error, self.destination.name))
