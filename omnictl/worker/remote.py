"""The worker's end of links from other hosts: frames come by gRPC, and bytes by broadcast into its own buffers."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, from_failure
from omnictl.internal.v1 import link_pb2
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.rpc import address as addresses
from omnictl.transport import cuda, nccl
from omnictl.transport.base import allocate, use_device
from omnictl.transport.group import LARGEST_BROADCAST, Group
from omnictl.transport.survey import GROUPS, survey
from omnictl.worker.offer import malformed
from omnictl.worker.receive import Delivery, Inbox, Link

_CPU = torch.device("cpu")
_LARGEST_GROUP = 4096
_POLL_SECONDS = 0.2


class Turn:
    """Lets the ranks of a sharded trainer broadcast one at a time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[RemoteLink] = []

    def take(self, link: RemoteLink, deadline: Deadline) -> None:
        with self._changed:
            if link not in self._queue and not link.closed:
                self._queue.append(link)
            self._changed.wait_for(lambda: link not in self._queue[1:], deadline.left())
            if self._queue[:1] != [link]:
                self.give_up(link)
                raise Error(Reason.TRANSFER_FAILED, "its turn to send did not come")

    def give_up(self, link: RemoteLink) -> None:
        with self._changed:
            self._queue = [waiting for waiting in self._queue if waiting is not link]
            self._changed.notify_all()


class RemoteLink(Link):
    def __init__(self, inbox: Inbox, device: torch.device) -> None:
        super().__init__(inbox)
        self.receipts: queue.SimpleQueue[link_pb2.Receipt] = queue.SimpleQueue()
        self._device = device
        self._lock = threading.Lock()
        self._group: Group | None = None
        self._bounce: torch.Tensor | None = None
        self._landing = self.closed = False

    def post(self, request: pb.PostFramesRequest) -> None:
        with self._lock:
            self._check_open()
            try:
                for frame in request.frames:
                    self._handle(frame, None)
                    if frame.end:
                        self._bounce = None
            except Exception as exception:  # what the sender thinks is here no longer holds, so it will hang up
                self._end_transfer(as_error(exception, Reason.TRANSFER_FAILED))
                raise
            if request.HasField("failure") and self._delivery:
                self._delivery.close(from_failure(request.failure))

    def offer(self, request: pb.OfferGroupRequest, deadline: Deadline) -> bytes:
        if request.transport not in GROUPS or not 0 < request.rank < request.size <= _LARGEST_GROUP:
            raise malformed(f"there is no rank {request.rank} of {request.size} in {request.transport!r}")
        if request.transport == "nccl" and (obstacle := nccl.obstacle(self._device)):
            raise Error(Reason.NO_TRANSPORT, f"the worker cannot use nccl: {obstacle}")
        if self._group and not self._group.close():  # it might still write to a buffer
            raise Error(Reason.ENGINE_FAILED, f"its last {self._group.name} group is stuck; check its GPU")
        host = addresses.split(addresses.facing(addresses.join(request.sender_host, 1)))[0]
        with self._lock:
            self._check_open()
            self.leave()
            group = self._group = GROUPS[request.transport](request.rank, request.size, self._device, host)
        return group.card(deadline)

    def form(self, request: pb.FormGroupRequest, deadline: Deadline) -> None:
        self._joined().form(list(request.cards), deadline)

    def land(self, request: pb.LandRequest, deadline: Deadline) -> None:
        group, buffer = self._joined(), self._buffers.get(request.buffer)
        if buffer is None or not 0 < request.size <= min(LARGEST_BROADCAST, len(buffer) - request.offset):
            raise malformed(f"{request.size:,} bytes at {request.offset:,} do not fit buffer {request.buffer}")
        target = buffer[request.offset : request.offset + request.size]
        self._landing = True
        try:
            if target.device.type == group.device.type:
                group.broadcast(target, deadline)
            else:  # the update is staged in host memory, which NCCL cannot write
                bounce = self._bounce
                if bounce is None or len(bounce) < len(target):
                    bounce = self._bounce = allocate(len(target), group.device)
                group.broadcast(bounce[: len(target)], deadline)
                cuda.copy_aside(target, bounce[: len(target)])
        finally:
            self._landing = False

    def leave(self, why: str = "the sender has left the group") -> None:
        if group := self._group:
            group.abort(why)

    def refuse(self, delivery: Delivery, why: Error) -> None:
        super().refuse(delivery, why)
        if self._landing and delivery is self._delivery:  # the engine would wait behind a kernel that waits for bytes
            self.leave(why.message)

    def close(self) -> None:
        with self._lock:
            self.closed, self._bounce = True, None
            self.leave()
            self._release(Error(Reason.TRANSFER_FAILED, "the sender has died, frozen or been cut off"))

    def _open(self, buffer: link_pb2.Buffer, descriptor: int | None) -> torch.Tensor:
        if not buffer.HasField("mirror") or not buffer.size:
            raise malformed(f"buffer {buffer.id} is on another host, or empty")
        return allocate(buffer.size, _CPU if buffer.mirror.on_host else self._device)

    def _reply(self, receipt: link_pb2.Receipt) -> None:
        self.receipts.put(receipt)

    def _joined(self) -> Group:
        if self._group is None:
            raise Error(Reason.WRONG_STATE, "this link has been offered no group")
        return self._group

    def _check_open(self) -> None:
        if self.closed:
            raise _closed()


class RemoteService:
    def __init__(self, inbox: Inbox, device: torch.device, incarnation: str) -> None:
        self._inbox, self._device, self._incarnation = inbox, device, incarnation
        self._links: dict[str, RemoteLink] = {}
        self._turn = Turn()

    def Survey(self, request: pb.SurveyRequest, _: Deadline) -> pb.SurveyResponse:
        use_device(self._device)
        found = survey(self._device, request.details)
        found.incarnation = self._incarnation
        return found

    def OpenLink(self, request: pb.OpenLinkRequest, _: Deadline) -> Iterator[pb.OpenLinkResponse | None]:
        link = RemoteLink(self._inbox, self._device)
        if self._links.setdefault(request.link, link) is not link:
            raise Error(Reason.BUSY, "a link of this name is open")
        try:
            yield pb.OpenLinkResponse()
            while True:
                try:
                    receipt = link.receipts.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    receipt = None
                yield pb.OpenLinkResponse(receipt=receipt) if receipt else None
        finally:
            del self._links[request.link]
            use_device(self._device)
            link.close()
            self._turn.give_up(link)

    def PostFrames(self, request: pb.PostFramesRequest, _: Deadline) -> pb.PostFramesResponse:
        link = self._link(request.link)
        link.post(request)
        if any(frame.end for frame in request.frames):
            self._turn.give_up(link)
        return pb.PostFramesResponse()

    def TakeTurn(self, request: pb.TakeTurnRequest, deadline: Deadline) -> pb.TakeTurnResponse:
        self._turn.take(self._link(request.link), deadline)
        return pb.TakeTurnResponse()

    def OfferGroup(self, request: pb.OfferGroupRequest, deadline: Deadline) -> pb.OfferGroupResponse:
        return pb.OfferGroupResponse(card=self._link(request.link).offer(request, deadline))

    def FormGroup(self, request: pb.FormGroupRequest, deadline: Deadline) -> pb.FormGroupResponse:
        self._link(request.link).form(request, deadline)
        return pb.FormGroupResponse()

    def Land(self, request: pb.LandRequest, deadline: Deadline) -> pb.LandResponse:
        link = self._link(request.link)
        try:
            link.land(request, deadline)
        finally:
            self._turn.give_up(link)
        return pb.LandResponse()

    def LeaveGroup(self, request: pb.LeaveGroupRequest, _: Deadline) -> pb.LeaveGroupResponse:
        link = self._link(request.link)
        link.leave()
        self._turn.give_up(link)
        return pb.LeaveGroupResponse()

    def _link(self, name: str) -> RemoteLink:
        if (link := self._links.get(name)) is None:
            raise _closed()
        use_device(self._device)
        return link


def _closed() -> Error:
    return Error(Reason.ABORTED, "the worker has closed the link")
