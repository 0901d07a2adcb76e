"""Makes one call on many peers: a replica calls its workers this way, and a client its replicas."""

from __future__ import annotations

import collections
import contextlib
import queue
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.rpc.stubs import Reply, Request, Rpc

#: A call ends by itself at its deadline. One that has not ended this much later never will.
_OVERDUE_SECONDS = 2.0
#: How long `call_enough` waits for the other peers, once enough have replied.
_STRAGGLER_SECONDS = 10.0


class Call(Generic[Reply]):
    """A call in progress. Unlike a `Future`, it has no lock that Ctrl-C could leave held against gRPC's threads."""

    def __init__(self) -> None:
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._callbacks: collections.deque[Callable[[Call], object]] = collections.deque()

    def done(self) -> bool:
        return self._outcome is not None

    def exception(self) -> BaseException | None:
        """Waits for the call to end, and returns its error if it failed."""
        if self._outcome is None:
            wait([self], None)
        assert self._outcome is not None
        return self._outcome[1]

    def result(self) -> Reply:
        """Waits for the call to end, and returns its reply or raises its error."""
        if exception := self.exception():
            raise exception
        assert self._outcome is not None
        return self._outcome[0]

    def add_done_callback(self, callback: Callable[[Call], object]) -> None:
        self._callbacks.append(callback)
        if self._outcome is not None:
            self._run_callbacks()

    def settle(self, reply: Any = None, error: BaseException | None = None) -> Call:
        """Ends the call with a reply or an error. Only the first outcome counts."""
        if self._outcome is None:
            self._outcome = reply, error
            self._run_callbacks()
        return self

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # Another thread has taken the last callback.
                return
            callback(self)


def wait(calls: Iterable[Call], seconds: float | None, enough: Callable[[], bool] = lambda: False) -> bool:
    """Returns whether all calls have ended.

    It waits until they have, or the time is up, or `enough()` holds after one of them has ended.
    """
    open_calls = [call for call in calls if not call.done()]
    if not open_calls or seconds == 0:
        return not open_calls
    ended: queue.SimpleQueue[Call] = queue.SimpleQueue()
    for call in open_calls:
        call.add_done_callback(ended.put)
    deadline = None if seconds is None else Deadline(seconds)
    with contextlib.suppress(queue.Empty):
        for _ in open_calls:
            if ended.empty() and enough():  # `enough` may look at every call, so it waits until none is unread
                break
            ended.get(timeout=deadline.left() if deadline else None)
    return all(map(Call.done, open_calls))


class Peer(Protocol):
    """A server that can be called: over gRPC, in this process, or in the simulation."""

    #: The peer's name in error messages.
    name: str

    def call(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> Reply:
        """Returns the reply, or raises an `Error` that names the peer, within `seconds`."""

    def start(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> Call[Reply]:
        """Starts the same call as `call`, and does not wait for it."""

    def close(self) -> None: ...


class Calls(Generic[Reply]):
    """A call that has been started on each peer."""

    def __init__(
        self, peers: Iterable[Peer], method: Rpc[Request, Reply], request: Request, deadline: Deadline
    ) -> None:
        self._method = method
        self._limit = Deadline(deadline.left() + _OVERDUE_SECONDS)
        self._calls = {peer: peer.start(method, request, deadline.left()) for peer in peers}

    def open(self) -> list[Peer]:
        """The peers that have not answered yet."""
        return [peer for peer, call in self._calls.items() if not call.done()]

    def wait(self, seconds: float | None = None, enough: Callable[[], bool] = lambda: False) -> None:
        """Waits like the function `wait`. A call that is still open past its deadline ends with a timeout."""
        wait(self._calls.values(), self._limit.left() if seconds is None else self._limit.left(seconds), enough)
        if not self._limit.left():
            for peer in self.open():
                self._calls[peer].settle(error=no_answer(peer.name, self._method))

    def failed(self) -> bool:
        return any(call.done() and call.exception() for call in self._calls.values())

    def outcomes(
        self, *, stop_at_error: bool = False, seconds: float | None = None
    ) -> tuple[dict[Peer, Reply], dict[Peer, Error]]:
        """Waits, and returns the replies and the errors."""
        self.wait(seconds, lambda: stop_at_error and self.failed())
        replies, errors = {}, {}
        for peer, call in self._calls.items():
            if not call.done():
                continue
            if isinstance(error := call.exception(), Error):
                errors[peer] = error
            else:
                replies[peer] = call.result()
        return replies, errors


def no_answer(peer: str, method: str) -> Error:
    return Error(Reason.TIMEOUT, f"{peer}: no answer to {method} in time; check its status")


def call_each(
    peers: Iterable[Peer],
    method: Rpc[Request, Reply],
    request: Request,
    deadline: Deadline,
    *,
    stop_at_error: bool = False,
) -> tuple[dict[Peer, Reply], dict[Peer, Error]]:
    """Calls every peer, and returns the replies and the errors."""
    peers = list(peers)
    if len(peers) != 1:
        return Calls(peers, method, request, deadline).outcomes(stop_at_error=stop_at_error)
    try:  # A blocking call saves two thread switches.
        return {peers[0]: peers[0].call(method, request, deadline.left())}, {}
    except Error as error:
        return {}, {peers[0]: error}


def call_enough(
    peers: Sequence[Peer], method: Rpc[Request, Reply], request: Request, deadline: Deadline, enough: int
) -> tuple[dict[Peer, Reply], dict[Peer, Error]]:
    """Like `call_each`, but once `enough` peers have replied, the others get only a little longer.

    With `enough=0` it waits for all.
    """
    if not 0 < enough < len(peers):
        return call_each(peers, method, request, deadline)
    calls = Calls(peers, method, request, deadline)
    calls.wait(enough=lambda: len(calls.outcomes(seconds=0)[0]) >= enough)
    replies, errors = calls.outcomes(seconds=min(_STRAGGLER_SECONDS, deadline.left() / 4))
    late = [peer for peer in peers if peer not in replies and peer not in errors]
    return replies, errors | {peer: no_answer(peer.name, method) for peer in late}


def call_all(
    peers: Iterable[Peer],
    method: Rpc[Request, Reply],
    request: Request,
    deadline: Deadline,
    *,
    stop_at_error: bool = False,
) -> list[Reply]:
    """Returns every peer's reply, in order, or raises one error for all the peers that failed."""
    replies, errors = call_each(peers, method, request, deadline, stop_at_error=stop_at_error)
    if errors:
        raise combined(errors.values())
    return list(replies.values())


def combined(errors: Iterable[Error]) -> Error:
    """Merges errors into one, with the first one's reason. Peers that failed alike are named together."""
    errors = list(errors)
    places: dict[str, list[str]] = {}
    for error in errors:
        place, _, cause = error.message.partition(": ")
        places.setdefault(cause, []).append(place)
    parts = [f"{listing(who, 4)}: {cause}" if cause else listing(who, 4) for cause, who in places.items()]
    more = f"; and {len(parts) - 4} other errors" if len(parts) > 4 else ""
    return Error(errors[0].reason, "; ".join(parts[:4]) + more)
