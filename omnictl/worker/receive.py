"""The worker's end of the links: it maps what senders lend, and queues their buckets for the engine's thread."""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import os
import socket
import threading
from collections.abc import Callable, Iterable

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, listing, to_failure
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.plan.plan import RankManifest
from omnictl.shutdown import start_thread
from omnictl.tensors.inspect import digests_of
from omnictl.transport import cuda_ipc, shm, wire
from omnictl.transport.base import STAGING, use_device
from omnictl.worker.offer import Bucket, MappedOffer, malformed
from omnictl.worker.source import BucketSource, closing_error

_REMEMBERED = 64
_MOST_LINKS = 1024
_MOST_WAITING_BUCKETS = 4096
_MOST_TENSORS = 1 << 24


class Delivery(BucketSource):
    """The buckets and the digests of one transfer, from all of its senders."""

    def __init__(self) -> None:
        self.senders = 1
        self._changed = threading.Condition()
        self._buckets: collections.deque[Bucket] = collections.deque()
        self._in_order = True
        self._links: set[IncomingLink] = set()
        self._begun: set[IncomingLink] = set()
        self._finished = 0
        #: The links whose last bucket has not come.
        self._unfinished: set[IncomingLink] = set()
        #: How many senders have sealed their shards, and the sum of their digests.
        self._seals, self._digests = 0, np.zeros(0, "<u8")

    def first(self, deadline: Deadline) -> list[Bucket]:
        with self._changed:
            self._wait(lambda: len(self._begun) >= self.senders, deadline)
            return list(self._buckets)

    def check(self, manifest: RankManifest, deadline: Deadline) -> None:
        if manifest.ties:
            manifest.check_ties(np.frombuffer(self.expected(deadline), "<u8"))

    def next(self, deadline: Deadline) -> Bucket | None:
        with self._changed:
            self._wait(lambda: bool(self._buckets) or self._finished >= self.senders, deadline)
            # A repacked layer waits for all earlier ones, so the owners are kept level.
            if self.senders > 1 and not self._in_order:
                self._buckets = collections.deque(sorted(self._buckets, key=lambda bucket: bucket.offer.first_tensor))
                self._in_order = True
            return self._buckets.popleft() if self._buckets else None

    def expected(self, deadline: Deadline) -> bytes:
        with self._changed:
            self._wait(lambda: self._seals >= self.senders, deadline)
            return self._digests.tobytes()

    def close(self, why: Error | None = None) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = closing_error(why)
            links, self._links, self._begun = self._links, set(), set()
            self._buckets.clear()
            self._unfinished.clear()
            self._changed.notify_all()
        if why:
            for link in links:
                link.refuse(self, self._closed)

    def expect(self, link: IncomingLink) -> None:
        with self._changed:
            if not self._closed:
                self._unfinished.add(link)

    def receive(self, link: IncomingLink, bucket: Bucket | None = None, seal: pb.Seal | None = None) -> None:
        with self._changed:
            if self._closed:
                link.refuse(self, self._closed)
                return
            self._links.add(link)
            if len(self._buckets) + self._seals > _MOST_WAITING_BUCKETS * len(self._links):
                raise Error(Reason.LIMIT_EXCEEDED, "the sender does not wait for its receipts")
            if bucket:
                if not bucket.more_staged:
                    self._begun.add(link)
                self._buckets.append(bucket)
                self._in_order = False
                if bucket.last:
                    self._finished += 1
                    self._unfinished.discard(link)
            if seal is not None:
                self._add_seal(seal)
            self._changed.notify_all()

    def _add_seal(self, seal: pb.Seal) -> None:
        if len(seal.digests) % 8 or (seal.tensors and len(seal.digests) != 2 * len(seal.indices)):
            raise malformed("digests have 8 bytes each, and their indices 4")
        digests = np.frombuffer(seal.digests, "<u8")
        indices = np.frombuffer(seal.indices, "<u4") if seal.tensors else np.arange(len(digests))
        count = seal.tensors or len(digests)
        if count > _MOST_TENSORS or (indices >= count).any():
            raise malformed("a digest belongs to no tensor")
        if not self._seals:
            self._digests = np.zeros(count, "<u8")
        elif count != len(self._digests):
            raise malformed("its ranks have different numbers of tensors")
        self._digests[indices] += digests
        self._seals += 1

    def _wait(self, arrived: Callable[[], bool], deadline: Deadline) -> None:
        if not self._changed.wait_for(lambda: self._closed or arrived(), deadline.left()):
            late = self._unfinished - self._begun or self._unfinished
            names = listing(sorted(link.sender for link in late), 3) or "the sender"
            raise Error(Reason.TIMEOUT, f"timed out waiting for the tensors of {names}; is it frozen?")
        self._require_open()


class IncomingLink(abc.ABC):
    """One sender's connection. What the sender has lent stays mapped until it takes that back, or is gone."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self.sender = "the sender"
        self._buffers: dict[int, torch.Tensor] = {}
        self._offers: dict[int, MappedOffer] = {}
        #: Set where the staging buffer is a copy, which this worker fills itself.
        self._fetch: shm.Fetch | None = None
        self._transfer_id = ""
        self._received = 0
        self._delivery: Delivery | None = None

    def refuse(self, delivery: Delivery, why: Error) -> None:
        """Tells the sender why the worker takes no more of a transfer, if it is still the link's current one."""
        transfer_id = self._transfer_id
        if delivery is self._delivery:
            self._reply(pb.Receipt(transfer_id=transfer_id, failure=to_failure(why)))

    def _handle(self, frame: pb.Frame, descriptor: int | None) -> None:
        kind = frame.WhichOneof("kind")
        if frame.sender:
            self.sender = f"the sender ({frame.sender[:200]})"
        if frame.transfer_id != self._transfer_id or kind == "end":
            self._end_transfer(Error(Reason.ABORTED, "the sender has taken its memory back"))
            if frame.transfer_id and kind != "end":
                self._transfer_id = frame.transfer_id
                self._delivery = self._inbox.delivery(frame.transfer_id)
                self._delivery.expect(self)
        if kind == "buffer":
            self._forget([frame.buffer.id])
            self._buffers[frame.buffer.id] = self._open(frame.buffer, descriptor)
        elif kind == "forget":
            for offer in frame.forget.offers:
                self._offers.pop(offer, None)
            self._forget(frame.forget.buffers)
        elif kind == "probe":
            self._answer(frame.probe)
        elif kind == "bucket":
            bucket = self._bucket(frame.bucket)
            if self._delivery:
                self._delivery.receive(self, bucket=bucket)
        elif kind == "seal" and self._delivery:
            self._delivery.receive(self, seal=frame.seal)

    def _bucket(self, message: pb.Bucket) -> Bucket:
        offer = (
            MappedOffer(message.offer, self._buffers)
            if message.HasField("offer")
            else self._offers.get(message.offer_id)
        )
        if offer is None:
            raise malformed(f"offer {message.offer_id} was not sent")
        if not offer.is_bound:
            offer = offer.bound(self._buffers)
        self._offers[message.offer_id] = offer
        self._received += 1
        if self._fetch and STAGING in offer.needs:
            self._fetch(offer.start, message.size)
        bucket = Bucket(
            offer,
            message.tensors,
            message.last,
            departs_at=message.departs_at if message.HasField("departs_at") else None,
            streamed=message.streamed,
            infinite=message.infinite,
            more_staged=message.more_staged,
        )
        if not (message.last or message.skips_receipt):
            receipt = pb.Receipt(transfer_id=self._transfer_id, buckets=self._received)
            bucket.release = functools.partial(self._reply, receipt)
        return bucket

    def _forget(self, buffers: Iterable[int]) -> None:
        """Lets go of buffers. The offers that lay in them are kept for the buffers that take their place."""
        gone = {number for number in buffers if self._buffers.pop(number, None) is not None}
        if not gone:
            return
        if STAGING in gone:
            self._fetch = None
        for number, offer in self._offers.items():
            if offer.is_bound and offer.needs & gone:
                self._offers[number] = offer.bound(None)

    def _answer(self, probe: pb.Probe) -> None:
        receipt = pb.Receipt(transfer_id=self._transfer_id, answers_probe=True)
        if probe.size:
            if probe.buffer not in self._buffers:
                raise malformed("there is no buffer to probe")
            if self._fetch:
                self._fetch(0, probe.size)
            if int(digests_of([self._buffers[probe.buffer][: probe.size]])[0]) != probe.digest:
                receipt.failure.CopyFrom(
                    to_failure(Error(Reason.DIGEST_MISMATCH, "other bytes arrived than were sent"))
                )
        self._reply(receipt)

    def _end_transfer(self, why: Error) -> None:
        delivery, self._delivery, self._transfer_id, self._received = self._delivery, None, "", 0
        if delivery:
            delivery.close(why)

    def _release(self, why: Error) -> None:
        self._end_transfer(why)
        self._offers.clear()
        self._buffers.clear()
        self._fetch = None

    @abc.abstractmethod
    def _open(self, buffer: pb.Buffer, descriptor: int | None) -> torch.Tensor: ...

    @abc.abstractmethod
    def _reply(self, receipt: pb.Receipt) -> None: ...


class LocalIncomingLink(IncomingLink):
    """A link from a sender on this host, over a unix socket."""

    def __init__(self, connection: socket.socket, inbox: Inbox) -> None:
        super().__init__(inbox)
        self._connection = connection
        self._sending = threading.Lock()

    def serve(self) -> None:
        why = None
        try:
            use_device(self._inbox.device)
            while received := wire.receive(self._connection, pb.Frame, patient=True):
                frame, descriptor = received
                try:
                    self._handle(frame, descriptor)
                finally:
                    if descriptor is not None:
                        os.close(descriptor)
        except Exception as exception:  # what the sender thinks is mapped no longer holds, so the link ends
            why = as_error(exception, Reason.TRANSFER_FAILED)
            self._reply(pb.Receipt(transfer_id=self._transfer_id, failure=to_failure(why)))
        finally:
            self._release(why or Error(Reason.TRANSFER_FAILED, f"{self.sender} has died or hung up"))
            with self._sending:
                self._connection.close()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _open(self, buffer: pb.Buffer, descriptor: int | None) -> torch.Tensor:
        if buffer.HasField("cuda"):
            return cuda_ipc.open_buffer(buffer, self._inbox.device)
        tensor, self._fetch = shm.open_buffer(buffer, descriptor, self._inbox.device)
        return tensor

    def _reply(self, receipt: pb.Receipt) -> None:
        with self._sending:
            try:
                wire.send(self._connection, receipt)
            except OSError:
                self.hang_up()


class Inbox:
    """Accepts the links of senders on this host, and holds the deliveries of all senders."""

    def __init__(self, device: torch.device) -> None:
        #: Where the worker's model is.
        self.device = device
        self._listener, self.name = wire.listen()
        self._lock = threading.Lock()
        self._links: set[LocalIncomingLink] = set()
        self._deliveries: dict[str, Delivery] = {}
        self._closed = False
        start_thread("omnictl-inbox", self._accept)

    def delivery(self, transfer_id: str) -> Delivery:
        """The delivery of a transfer, made by whichever of the sender and the replica asks first.

        Ended deliveries are remembered, so that a latecomer fails at once.
        """
        with self._lock:
            if transfer_id not in self._deliveries:
                self._deliveries[transfer_id] = Delivery()
                ended = [key for key, delivery in self._deliveries.items() if delivery._closed]
                for key in ended[:-_REMEMBERED]:
                    del self._deliveries[key]
            return self._deliveries[transfer_id]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for link in self._links:
                link.hang_up()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._listener.close()

    def _accept(self) -> None:
        while connection := wire.accept(self._listener):
            with self._lock:
                if self._closed or len(self._links) >= _MOST_LINKS:
                    connection.close()
                    continue
                link = LocalIncomingLink(connection, self)
                self._links.add(link)
            start_thread("omnictl-link", self._serve, link)

    def _serve(self, link: LocalIncomingLink) -> None:
        link.serve()
        with self._lock:
            self._links.discard(link)
