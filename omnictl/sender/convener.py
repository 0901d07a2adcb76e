"""Keeps one group of the sender and its workers: forms it when needed, and again when a member comes or goes."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, located
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.sender.remote import RemoteLink
from omnictl.transport.buffer import Buffer
from omnictl.transport.group import Group

_log = logging.getLogger("omnictl")
_POLL_SECONDS = 0.05
#: Longer than it takes to notice a frozen worker.
_ROLL_CALL_SECONDS = 10.0


class Convener:
    """One thread broadcasts. Any other may `stop` or `abort`."""

    def __init__(self, kind: type[Group], device: torch.device, host: str) -> None:
        self._kind, self._device, self._host = kind, device, host
        self._group: Group | None = None
        self._members: list[RemoteLink] = []
        self._busy = False
        #: Whether other senders have groups with the same workers.
        self.shared = False
        #: Set by `stop`, and cleared by its caller.
        self.stopped = False

    def broadcast(
        self, links: Sequence[RemoteLink], data: torch.Tensor, mirror: Buffer, offset: int, deadline: Deadline
    ) -> None:
        """Afterwards each link either has the bytes in its mirror, or has a failure."""
        while (members := [link for link in links if not link.failure]) and not self.stopped:
            group = self._group
            reused = group is not None and not group.ended and members == self._members
            try:
                with self._working():
                    if self.shared and self._kind.takes_turns:
                        self._take_turn(members, deadline)
                    if group is None or not reused:
                        group = self._form(members, deadline)
                    request = pb.LandRequest(buffer=mirror.id, offset=offset, size=len(data))
                    calls = self._ask(group, "Land", [request] * len(members), deadline)
                    group.broadcast(data, deadline)
                    self._replies(group, calls)
                return
            except Error as error:
                self._disband(members)
                for link in members:
                    if link.broken and link.failure and not self.stopped:
                        _log.warning("omnictl lost %s", located(link.failure, link.target.name))
                # With nobody lost, a new group would fail as this one did, unless this one had gone stale.
                hopeless = not deadline.left() or not (reused or any(link.failure for link in members))
                if hopeless and not self.stopped:
                    failure = _explained(error, deadline)
                    for link in members:
                        link.fail(failure)

    def stop(self) -> None:
        """Ends the broadcast in progress, at the cost of the group. An idle group is kept."""
        self.stopped = True
        if self._busy:
            self.abort("the update has ended")

    def abort(self, why: str = "a worker was lost") -> None:
        if group := self._group:
            group.abort(why)

    def close(self) -> bool:
        """False if the library may still read what it was given."""
        return self._group is None or self._group.close()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._busy = True
        try:
            if self.stopped:
                raise Error(Reason.ABORTED, "the update has ended")
            yield
        finally:
            self._busy = False

    def _take_turn(self, members: Sequence[RemoteLink], deadline: Deadline) -> None:
        """From the worker that the other senders ask too."""
        keeper = min(members, key=lambda link: link.target.worker.incarnation)
        call = keeper.call("TakeTurn", pb.TakeTurnRequest(), deadline)
        while futures.wait([call], _POLL_SECONDS).not_done:
            if self.stopped:
                raise Error(Reason.ABORTED, "the update has ended")
        call.result()

    def _form(self, members: list[RemoteLink], deadline: Deadline) -> Group:
        name, size = self._kind.name, len(members) + 1
        if not self.close():
            raise Error(Reason.TRANSFER_FAILED, f"the trainer's last {name} group is stuck")
        group = self._group = self._kind(0, size, self._device, self._host)
        self._members = members
        if self.stopped:
            group.abort("the update has ended")
        offers = [
            pb.OfferGroupRequest(transport=name, rank=rank, size=size, sender_host=self._host)
            for rank in range(1, size)
        ]
        card = group.card(deadline)
        cards = [card, *(it.card for it in self._replies(group, self._ask(group, "OfferGroup", offers, deadline)))]
        calls = self._ask(group, "FormGroup", [pb.FormGroupRequest(cards=cards)] * len(members), deadline)
        group.form(cards, deadline)
        self._replies(group, calls)
        return group

    def _ask(self, group: Group, method: str, requests: Sequence[Any], deadline: Deadline) -> list[futures.Future[Any]]:
        calls = [link.call(method, request, deadline) for link, request in zip(self._members, requests, strict=True)]
        for link, call in zip(self._members, calls, strict=True):
            call.add_done_callback(_on_error(functools.partial(_member_failed, group, link)))
        return calls

    @staticmethod
    def _replies(group: Group, calls: Sequence[futures.Future[Any]]) -> list[Any]:
        while futures.wait(calls, _POLL_SECONDS).not_done:
            group.check_alive()
        return [call.result() for call in calls]

    def _disband(self, members: Sequence[RemoteLink]) -> None:
        """Who has died or frozen shows by not answering, and its link is lost meanwhile."""
        self.abort("the group is forming again")
        deadline = Deadline(_ROLL_CALL_SECONDS)
        calls = {link: link.call("LeaveGroup", pb.LeaveGroupRequest(), deadline) for link in {*members, *self._members}}
        awaited = [call for link, call in calls.items() if not link.failure]
        while not self.stopped and futures.wait(awaited, _POLL_SECONDS).not_done:
            pass
        for link, call in calls.items():
            if call.done() and isinstance(error := call.exception(), Error):
                link.fail(error)


def _on_error(action: Callable[[Error], None]) -> Callable[[futures.Future[Any]], None]:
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
