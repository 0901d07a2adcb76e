"""NCCL and gloo as a transport: the owner broadcasts each bucket into a buffer that every worker keeps for it.

The owner and its workers are one group, which forms when it is needed, and again when a member comes or goes.
"""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, located
from omnictl.fanout import Call, wait
from omnictl.internal.v1 import link_pb2
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.transport import host_memory
from omnictl.transport.base import STAGING, Buffer, Transport, coarse
from omnictl.transport.group import LARGEST_BROADCAST, Group
from omnictl.transport.remote_link import RemoteLink

#: Large enough to hide a round of calls, and small enough that packing the first delays little.
LARGEST_BUCKET = {"cpu": 32 << 20, "cuda": LARGEST_BROADCAST}

_log = logging.getLogger("omnictl")
#: The most that stays allocated on a worker's GPU between updates. Host memory is slow to touch anew, and is all kept.
_KEPT_ON_DEVICE = 1 << 30
_POLL_SECONDS = 0.05
#: Longer than it takes to notice a frozen worker.
_ROLL_CALL_SECONDS = 10.0


class Broadcast(Transport):
    links: list[RemoteLink]  # type: ignore[assignment]

    def __init__(self, kind: type[Group], device: torch.device, host: str) -> None:
        """`host` is the owner's address, as its workers see it."""
        super().__init__(device)
        self.name, self.largest_bucket = kind.name, LARGEST_BUCKET[device.type]
        #: How many owners send to the same workers, and how many workers share the memory of each host name and node.
        self.owners, self.crowds = 1, collections.Counter[str]()
        self._kind, self._host = kind, host
        self._group: Group | None = None
        self._members: list[RemoteLink] = []
        self._busy = False

    def budget(self, size: int | None, source: torch.device) -> int:
        if size is not None:
            return max(self._room(on_host=True), self._room(on_host=False))
        if self.device.type == "cpu":
            return coarse(min(self._room(on_host=True), host_memory.available() // 4))
        return coarse(min(self._room(on_host=False), _KEPT_ON_DEVICE))

    def allocate(self, size: int, *, lazily: bool) -> Buffer:
        on_host = size > self._room(on_host=False)
        buffer = Buffer(link_pb2.Buffer(id=STAGING, size=size, mirror=link_pb2.Mirror(on_host=on_host)))
        buffer.temporary = not on_host and size > _KEPT_ON_DEVICE
        return buffer

    def carry(self, data: torch.Tensor, buffer: Buffer, offset: int, deadline: Deadline) -> None:
        for link in self._listening():
            link.show(buffer)
        for link in self._listening():
            while link.unsettled and not link.failure:
                deadline.check(f"{link.destination.name} to make room")
                link.unsettled = not link.settle(_POLL_SECONDS)
        for start in range(0, len(data), LARGEST_BROADCAST):
            part = data[start : start + LARGEST_BROADCAST].to(self.device)
            self._broadcast(part, offset + start, deadline)

    def interrupt(self) -> None:
        """This costs the group, so an idle one is left alone."""
        if self._busy:
            self.abort("the update has ended")

    def abort(self, why: str = "a worker was lost") -> None:
        if group := self._group:
            group.abort(why)

    def close(self) -> None:
        if self._group:
            self._group.close()
        super().close()

    def _listening(self) -> list[RemoteLink]:
        """The workers that still take part in the transfer."""
        return [link for link in self.links if not link.failure]

    def _room(self, on_host: bool) -> int:
        """The most that every worker can spare: half of its share of what is free."""
        if not on_host and self.device.type == "cpu":
            return 0
        rooms = []
        for link in self.links:
            survey = link.remote.survey
            of_host = survey.host_free // (self.crowds[link.destination.worker.host] or 1)
            of_node = survey.node_free // (self.crowds[survey.node] or 1)
            free = min(of_host, of_node) if on_host else survey.device_free
            rooms.append(free // self.owners // 2)
        return min(rooms, default=0)

    def _broadcast(self, data: torch.Tensor, offset: int, deadline: Deadline) -> None:
        """Afterwards each worker either has the bytes, or has a failure on its link."""
        while members := self._listening():
            group = self._group
            reused = group is not None and not group.ended and members == self._members
            self._busy = True
            try:
                if self.owners > 1 and self._kind.takes_turns:
                    self._take_turn(members, deadline)
                if group is None or not reused:
                    group = self._form(members, deadline)
                request = pb.LandRequest(buffer=STAGING, offset=offset, size=len(data))
                calls = self._ask(group, "Land", [request] * len(members), deadline)
                group.broadcast(data, deadline)
                self._replies(group, calls)
                return
            except Error as error:
                self._disband(members)
                for link in members:
                    if link.broken and link.failure and self._listening():
                        _log.warning("omnictl lost %s", located(link.failure, link.destination.name))
                # With nobody lost, a new group would fail as this one did, unless this one had gone stale.
                if not deadline.left() or not (reused or any(link.failure for link in members)):
                    for link in members:
                        link.fail(_explained(error, deadline))
            finally:
                self._busy = False

    def _take_turn(self, members: Sequence[RemoteLink], deadline: Deadline) -> None:
        """From the worker that the other owners ask too."""
        keeper = min(members, key=lambda link: link.destination.worker.incarnation)
        call = keeper.call("TakeTurn", pb.TakeTurnRequest(), deadline)
        while not wait([call], _POLL_SECONDS):
            if not self._listening():
                raise Error(Reason.ABORTED, "the update has ended")
        call.result()

    def _form(self, members: list[RemoteLink], deadline: Deadline) -> Group:
        name, size = self._kind.name, len(members) + 1
        if self._group and not self._group.close():
            raise Error(Reason.TRANSFER_FAILED, f"the trainer's last {name} group is stuck")
        group = self._group = self._kind(0, size, self.device, self._host)
        self._members = members
        if not self._listening():
            group.abort("the update has ended")
        offers = [
            pb.OfferGroupRequest(transport=name, rank=rank, size=size, sender_host=self._host)
            for rank in range(1, size)
        ]
        card = group.card(deadline)
        cards = [
            card,
            *(reply.card for reply in self._replies(group, self._ask(group, "OfferGroup", offers, deadline))),
        ]
        calls = self._ask(group, "FormGroup", [pb.FormGroupRequest(cards=cards)] * len(members), deadline)
        group.form(cards, deadline)
        self._replies(group, calls)
        return group

    def _ask(self, group: Group, method: str, requests: Sequence[Any], deadline: Deadline) -> list[Call]:
        calls = [link.call(method, request, deadline) for link, request in zip(self._members, requests, strict=True)]
        for link, call in zip(self._members, calls, strict=True):
            call.add_done_callback(_on_error(functools.partial(_member_failed, group, link)))
        return calls

    @staticmethod
    def _replies(group: Group, calls: Sequence[Call]) -> list[Any]:
        while not wait(calls, _POLL_SECONDS):
            group.check_alive()
        return [call.result() for call in calls]

    def _disband(self, members: Sequence[RemoteLink]) -> None:
        """Who has died or frozen shows by not answering, and its link is lost meanwhile."""
        self.abort("the group is forming again")
        deadline = Deadline(_ROLL_CALL_SECONDS)
        calls = {link: link.call("LeaveGroup", pb.LeaveGroupRequest(), deadline) for link in {*members, *self._members}}
        awaited = [call for link, call in calls.items() if not link.failure]
        while self._listening() and not wait(awaited, _POLL_SECONDS):
            pass
        for link, call in calls.items():
            if call.done() and isinstance(error := call.exception(), Error):
                link.fail(error)


def _on_error(action: Callable[[Error], None]) -> Callable[[Call], None]:
    return lambda call: action(error) if isinstance(error := call.exception(), Error) else None


def _member_failed(group: Group, link: RemoteLink, error: Error) -> None:
    # TRANSFER_FAILED is the group's failure, which every member reports, whoever caused it.
    if error.reason not in (Reason.TRANSFER_FAILED, Reason.TIMEOUT) and not group.ended:
        link.fail(error)
    group.abort(error.message)


def _explained(error: Error, deadline: Deadline) -> Error:
    advice = "the trainer and its workers must reach each other on any port"
    if not deadline.left():
        return Error(Reason.TIMEOUT, f"{error.message}; allow a longer timeout, and note that {advice}")
    return Error(Reason.TRANSFER_FAILED, f"{error.message}; {advice}")
