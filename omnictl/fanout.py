"""One call to many peers: a replica's to its workers, and a client's to its replicas."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent import futures
from typing import Any, Protocol

from omnictl.deadline import Deadline
from omnictl.errors import Error, listing


class Peer(Protocol):
    #: What errors call it.
    name: str

    def call(self, method: str, request: Any, seconds: float) -> Any:
        """Returns the reply, or raises an `Error` that names the peer, within `seconds`."""

    def start(self, method: str, request: Any, seconds: float) -> futures.Future[Any]:
        """The same, without waiting."""

    def close(self) -> None: ...


class Calls:
    """A call that has been started on each peer."""

    def __init__(self, peers: Iterable[Peer], method: str, request: Any, deadline: Deadline) -> None:
        self._futures = {peer: peer.start(method, request, deadline.left()) for peer in peers}

    def ended(self) -> list[Peer]:
        return [peer for peer, future in self._futures.items() if future.done()]

    def open(self) -> list[Peer]:
        return [peer for peer, future in self._futures.items() if not future.done()]

    def outcomes(
        self, *, stop_at_error: bool = False, seconds: float | None = None
    ) -> tuple[dict[Peer, Any], dict[Peer, Error]]:
        """Waits, at the longest until the calls' own deadline, and returns the replies and the errors."""
        until = futures.FIRST_EXCEPTION if stop_at_error else futures.ALL_COMPLETED
        futures.wait(self._futures.values(), seconds, until)
        replies, errors = {}, {}
        for peer in self.ended():
            try:
                replies[peer] = self._futures[peer].result()
            except Error as error:
                errors[peer] = error
        return replies, errors


def call_each(
    peers: Iterable[Peer], method: str, request: Any, deadline: Deadline, *, stop_at_error: bool = False
) -> tuple[dict[Peer, Any], dict[Peer, Error]]:
    peers = list(peers)
    if len(peers) != 1:
        return Calls(peers, method, request, deadline).outcomes(stop_at_error=stop_at_error)
    try:  # a blocking call saves two thread switches
        return {peers[0]: peers[0].call(method, request, deadline.left())}, {}
    except Error as error:
        return {}, {peers[0]: error}


def call_all(
    peers: Iterable[Peer], method: str, request: Any, deadline: Deadline, *, stop_at_error: bool = False
) -> list[Any]:
    """Every peer's reply, in order, or one error for all that failed."""
    replies, errors = call_each(peers, method, request, deadline, stop_at_error=stop_at_error)
    if errors:
        raise combined(errors.values())
    return list(replies.values())


def combined(errors: Iterable[Error]) -> Error:
    """One error with the first one's reason. Peers that say the same are named together."""
    errors = list(errors)
    places: dict[str, list[str]] = {}
    for error in errors:
        place, _, cause = error.message.partition(": ")
        places.setdefault(cause, []).append(place)
    parts = [f"{listing(who, 4)}: {cause}" if cause else listing(who, 4) for cause, who in places.items()]
    more = f"; and {len(parts) - 4} other errors" if len(parts) > 4 else ""
    return Error(errors[0].reason, "; ".join(parts[:4]) + more)
