"""The sending end of a pair, in an owner or in a worker that relays."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Iterator

import torch

from omnictl.deadline import LONGEST_SECONDS, Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Call, wait
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.rpc import address as addresses
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel
from omnictl.transport.pair import SENDER, Pair

#: How often a waiting send looks for a failure. Success wakes it at once.
_POLL_SECONDS = 0.25
#: How long to wait for the receiver's account of a failure, which says more than the library's.
_ACCOUNT_SECONDS = 1.0


class Sender:
    """Sends to one worker. Its pair is made at the first send, and again after a failure."""

    def __init__(self, kind: type[Pair], device: torch.device, channel: Channel) -> None:
        self.kind = kind
        self._device = device
        self._channel = channel
        self._pair: Pair | None = None
        self._name = ""
        self._closed = False
        self._sending = threading.Lock()

    @property
    def stale(self) -> bool:
        """Whether the sender is idle, and has no pair that works."""
        return not self._sending.locked() and (self._pair is None or self._pair.ended)

    def send(self, data: torch.Tensor, payload: pb.Payload, deadline: Deadline) -> None:
        """Returns once the worker has the bytes. Several threads may call it."""
        with _holding(self._sending, deadline):
            if self._pair and not self._pair.ended:
                try:
                    return self._send(self._pair, data, payload, deadline)
                except Error as error:  # a pair that has lain idle may have been cut off unnoticed
                    if error.reason != Reason.TRANSFER_FAILED or not deadline.left():
                        raise
            self._send(self._open(deadline), data, payload, deadline)

    def interrupt(self) -> None:
        """Ends a send that is in progress. That costs the pair, so an idle pair is left alone."""
        if self._sending.locked() and self._pair:
            self._pair.abort("the update has ended")

    def close(self) -> None:
        self._closed = True
        if self._pair:
            self._pair.abort()

    def _open(self, deadline: Deadline) -> Pair:
        try:
            host = addresses.own_host(self._channel.address)
        except OSError as cause:
            raise Error(Reason.TRANSFER_FAILED, f"there is no route to {self._channel.address}: {cause}") from None
        pair = self._pair = self.kind(SENDER, self._device, host)
        self._name = secrets.token_hex(16)
        try:
            if self._closed:
                raise Error(Reason.ABORTED, "the link is closed")
            request = pb.OpenPairRequest(
                pair=self._name, transport=pair.name, host=host, handshake=pair.handshake(deadline)
            )
            stream = self._channel.stream(stubs.OpenPair, request, LONGEST_SECONDS)
            pair.on_end(stream.cancel)
            reply = next(iter(stream), None)
            if reply is None:
                raise Error(Reason.UNREACHABLE, "the worker is shutting down")
            stream.on_end(lambda: pair.abort("the worker has left"))
            pair.connect(reply.handshake)
            pair.wait_until_connected(deadline)
        except BaseException:
            pair.abort()
            raise
        return pair

    def _send(self, pair: Pair, data: torch.Tensor, payload: pb.Payload, deadline: Deadline) -> None:
        def heard(call: Call) -> None:
            if isinstance(error := call.exception(), Error):
                pair.abort(error.message)

        with _holding(pair.sending_lock, deadline):
            call = self._channel.start(
                stubs.Receive, pb.ReceiveRequest(pair=self._name, payload=payload), deadline.left()
            )
            call.add_done_callback(heard)
            try:
                pair.move(data, deadline)
            except Error:
                if not wait([call], _ACCOUNT_SECONDS):
                    raise
        while not wait([call], _POLL_SECONDS):
            if pair.ended and not wait([call], _ACCOUNT_SECONDS):
                pair.check_alive()
        call.result()


@contextlib.contextmanager
def _holding(lock: threading.Lock, deadline: Deadline) -> Iterator[None]:
    if not lock.acquire(timeout=deadline.left()):
        raise Error(Reason.TIMEOUT, "timed out behind other sends")
    try:
        yield
    finally:
        lock.release()
