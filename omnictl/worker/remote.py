"""The worker's end of links from other hosts: frames come by gRPC, and payloads by NCCL or gloo."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, from_failure
from omnictl.internal.v1 import link_pb2
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.plan.plan import Plan
from omnictl.rpc.server import OnEnd
from omnictl.transport.base import allocate, use_device
from omnictl.transport.pair import Pair
from omnictl.transport.survey import survey
from omnictl.worker.offer import malformed
from omnictl.worker.pairs import Pairs
from omnictl.worker.receive import Delivery, Inbox, IncomingLink
from omnictl.worker.slices import SliceTable

#: Each owner has a link, a pair and a few calls open.
MOST_OWNERS = 4096

_CPU = torch.device("cpu")
_LARGEST_PAYLOAD = 1 << 40


class RemoteIncomingLink(IncomingLink):
    """A link from a sender on another host, with the buffers that its payloads arrive in."""

    def __init__(self, inbox: Inbox) -> None:
        super().__init__(inbox)
        #: The receipts to send. A None among them ends the link.
        self.receipts: queue.SimpleQueue[link_pb2.Receipt | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        #: The pair on which a payload is arriving, and the buffer that takes it.
        self._arriving: tuple[Pair, int] | None = None
        self._serial = 0
        self._closed = False

    def post(self, request: pb.PostFramesRequest) -> None:
        with self._lock:
            self._check_open()
            try:
                for frame in request.frames:
                    if frame.end:
                        self._give_up_payload("the update has ended")
                    self._handle(frame, None)
            except Exception as exception:  # what the sender thinks is here no longer holds, so it will hang up
                self._end_transfer(as_error(exception, Reason.TRANSFER_FAILED))
                raise
            if request.HasField("failure") and self._delivery:
                self._delivery.close(from_failure(request.failure))

    @contextlib.contextmanager
    def receiving(self, payload: pb.Payload, pair: Pair) -> Iterator[torch.Tensor]:
        """The memory that a payload is to arrive in."""
        with self._lock:
            self._check_open()
            if payload.serial < self._serial:  # from a relay that was frozen
                raise Error(Reason.ABORTED, "the payload has come another way")
            self._give_up_payload("the payload is coming another way")
            buffer = self._buffer_for(payload)
            arrival = (pair, payload.buffer)
            self._serial = payload.serial
            self._arriving = arrival
        try:
            yield buffer[: payload.size]
        except BaseException:
            with self._lock:
                if self._arriving is arrival:
                    self._give_up_payload("the payload could not be received")
            raise
        with self._lock:
            if self._arriving is not arrival:
                raise Error(Reason.ABORTED, "the payload is no longer wanted")
            self._arriving = None

    def payload(self, payload: pb.Payload) -> torch.Tensor:
        """The bytes of a payload that has arrived."""
        buffer = self._buffers.get(payload.buffer)
        if buffer is None or not 0 < payload.size <= len(buffer):
            raise Error(Reason.TRANSFER_FAILED, "the relay no longer has the payload")
        return buffer[: payload.size]

    def refuse(self, delivery: Delivery, why: Error) -> None:
        super().refuse(delivery, why)
        arriving = self._arriving
        if arriving and delivery is self._delivery:  # the engine would wait behind a kernel that waits for bytes
            arriving[0].abort(why.message)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._give_up_payload("the sender is gone")
            self._release(Error(Reason.TRANSFER_FAILED, f"{self.sender} has died, frozen or been cut off"))

    def _buffer_for(self, payload: pb.Payload) -> torch.Tensor:
        if not 0 < payload.size <= _LARGEST_PAYLOAD:
            raise malformed(f"a payload cannot have {payload.size:,} bytes")
        device = _CPU if payload.on_host else self._inbox.device
        held = self._buffers.get(payload.buffer)
        if held is None or len(held) < payload.size or held.device.type != device.type:
            # A delta's size differs each time, and new memory means compiling the copy again.
            size = payload.size if held is None else max(payload.size, len(held) * 5 // 4)
            del held
            self._forget([payload.buffer])
            self._buffers[payload.buffer] = allocate(size, device)
        return self._buffers[payload.buffer]

    def _give_up_payload(self, why: str) -> None:
        """Aborts the payload that is arriving.

        Its buffer goes too, since the library may write to it for a moment longer.
        """
        if self._arriving:
            (pair, buffer), self._arriving = self._arriving, None
            pair.abort(why)
            self._forget([buffer])

    def _open(self, buffer: link_pb2.Buffer, descriptor: int | None) -> torch.Tensor:
        raise malformed(f"buffer {buffer.id} is on another host")

    def _reply(self, receipt: link_pb2.Receipt) -> None:
        self.receipts.put(receipt)

    def _check_open(self) -> None:
        if self._closed:
            raise _closed()


class RemoteService:
    """Serves the senders on other hosts; see remote.proto."""

    def __init__(self, inbox: Inbox, pairs: Pairs, plan: Callable[[], Plan], incarnation: str) -> None:
        self._inbox = inbox
        self._pairs = pairs
        self._plan = plan
        self._incarnation = incarnation
        self._links: dict[str, RemoteIncomingLink] = {}
        self._slices = SliceTable()

    def close(self) -> None:
        self._pairs.close()
        for link in list(self._links.values()):
            link.receipts.put(None)

    def Survey(self, request: pb.SurveyRequest, _: Deadline) -> pb.SurveyResponse:
        use_device(self._inbox.device)
        found = survey(self._inbox.device, request.details)
        found.incarnation = self._incarnation
        found.slices = self._slices.of(self._plan()).id
        return found

    def ListSlices(self, _request: pb.ListSlicesRequest, _: Deadline) -> pb.ListSlicesResponse:
        return pb.ListSlicesResponse(slices=self._slices.of(self._plan()))

    @contextlib.contextmanager
    def linked(self, name: str) -> Iterator[RemoteIncomingLink]:
        """A link on which payloads can arrive."""
        link = RemoteIncomingLink(self._inbox)
        if self._links.setdefault(name, link) is not link:
            raise Error(Reason.BUSY, "a link of this name is open")
        try:
            yield link
        finally:
            del self._links[name]
            use_device(self._inbox.device)
            link.close()
            if not self._links:
                self._pairs.stop_relaying(everywhere=True)
                self._pairs.end_transfer()

    def OpenLink(self, request: pb.OpenLinkRequest, _: Deadline) -> Iterator[pb.OpenLinkResponse | OnEnd]:
        with self.linked(request.link) as link:
            yield OnEnd(functools.partial(link.receipts.put, None))
            yield pb.OpenLinkResponse()
            while receipt := link.receipts.get():
                yield pb.OpenLinkResponse(receipt=receipt)

    def PostFrames(self, request: pb.PostFramesRequest, _: Deadline) -> pb.PostFramesResponse:
        self._link(request.link).post(request)
        if any(frame.end for frame in request.frames):
            self._pairs.stop_relaying(everywhere=False)
            self._pairs.end_transfer()
        return pb.PostFramesResponse()

    def OpenPair(self, request: pb.OpenPairRequest, deadline: Deadline) -> Iterator[pb.OpenPairResponse | OnEnd]:
        with self._pairs.opened(request) as pair:
            yield OnEnd(functools.partial(pair.abort, "the sender has died, frozen or left"))
            handshake = pair.handshake(deadline)
            pair.connect(request.handshake)
            yield pb.OpenPairResponse(handshake=handshake)
            pair.wait_until_ended()

    def Receive(self, request: pb.ReceiveRequest, deadline: Deadline) -> pb.ReceiveResponse:
        link = self._link(request.payload.link)
        pair = self._pairs.named(request.pair)
        with link.receiving(request.payload, pair) as target:
            self._pairs.receive(pair, target, deadline)
        return pb.ReceiveResponse()

    def Relay(self, request: pb.RelayRequest, deadline: Deadline) -> pb.RelayResponse:
        self._pairs.relay(request, self._link(request.link).payload(request.payload), deadline)
        return pb.RelayResponse()

    def _link(self, name: str) -> RemoteIncomingLink:
        if (link := self._links.get(name)) is None:
            raise _closed()
        use_device(self._inbox.device)
        return link


def _closed() -> Error:
    return Error(Reason.ABORTED, "the worker has closed the link")
