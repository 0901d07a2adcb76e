"""A sender and its workers on other hosts, between which bytes move by broadcast. Rank 0 is the sender."""

from __future__ import annotations

import abc
import logging
import re
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.threads import DaemonPool

#: The longest that forming a group may take, and one broadcast.
PATIENCE_SECONDS = 60.0
#: Bounds what is sent again when a member is lost.
LARGEST_BROADCAST = 256 << 20

_log = logging.getLogger("omnictl")
_CHECK_SECONDS = 0.05
_T = TypeVar("_T")


class Group(abc.ABC):
    """One member's end. Each member makes a card, all are given all the cards, and then they broadcast in step.

    A library's waits cannot be interrupted, so they run on the group's own thread, which the caller can walk away
    from. That thread holds the buffer until the library lets go of it. A group that has failed once is over.
    """

    #: What `transport=` calls it.
    name: str
    #: Whether groups that share members can deadlock unless they broadcast one at a time.
    takes_turns = False

    def __init__(self, rank: int, size: int, device: torch.device, host: str) -> None:
        """`device` is the member's own, and `host` is the address at which the others reach it."""
        self.rank, self.size, self.host = rank, size, host
        #: Where buffers must lie.
        self.device = device
        self._thread = DaemonPool(1, f"omnictl-{self.name}")
        self._lock = threading.Lock()
        self._ended: futures.Future[str] = futures.Future()
        self._released = threading.Event()

    @property
    def ended(self) -> bool:
        return self._ended.done()

    def card(self, deadline: Deadline) -> bytes:
        """What the other members need to know of this one."""
        return self._run("start", self._card, deadline)

    def form(self, cards: Sequence[bytes], deadline: Deadline) -> None:
        if len(cards) != self.size:
            raise Error(Reason.INVALID_ARGUMENT, f"a group of {self.size} cannot form from {len(cards)} cards")
        self._run("connect", lambda: self._form(cards), deadline)

    def broadcast(self, buffer: torch.Tensor, deadline: Deadline) -> None:
        """Sends or fills contiguous bytes on `device`, which no queued work may still be using."""
        self._run("broadcast", lambda: self._broadcast(buffer), deadline)

    def check_alive(self) -> None:
        if self.ended:
            raise self._failure("go on")

    def abort(self, why: str = "the group was closed") -> None:
        """Makes the call in progress fail, and every later one. Any thread may call it, and it does not wait."""
        with self._lock:
            if self.ended:
                return
            self._ended.set_result(why)
        threading.Thread(target=self._end, name=f"omnictl-{self.name}-abort", daemon=True).start()

    def close(self, seconds: float = 10.0) -> bool:
        """Aborts and waits. If it returns True, nothing will write to a buffer any more."""
        self.abort()
        return self._released.wait(seconds)

    @abc.abstractmethod
    def _card(self) -> bytes: ...

    @abc.abstractmethod
    def _form(self, cards: Sequence[bytes]) -> None: ...

    @abc.abstractmethod
    def _broadcast(self, buffer: torch.Tensor) -> None: ...

    @abc.abstractmethod
    def _release(self) -> None:
        """Stops all traffic and frees the library's resources, perhaps while one of the three above runs."""

    def _check(self) -> None:  # noqa: B027
        """Raises for a failure that the library reports only when asked."""

    def _run(self, verb: str, action: Callable[[], _T], deadline: Deadline) -> _T:
        deadline = Deadline(deadline.left(PATIENCE_SECONDS))
        try:
            if not self.ended:
                job = self._thread.submit(self._attempt, action)
                awaited: list[futures.Future] = [job, self._ended]
                while not futures.wait(awaited, deadline.left(_CHECK_SECONDS), futures.FIRST_COMPLETED).done:
                    self._check()
                    if not deadline.left():
                        raise TimeoutError("timed out")
                self._check()
                if not self.ended:  # an aborted broadcast also returns, with part of the bytes
                    return job.result()
        except Exception as exception:
            self.abort(_gist(exception))
        except BaseException:
            self.abort("it was interrupted")
            raise
        raise self._failure(verb)

    def _failure(self, verb: str) -> Error:
        return Error(Reason.TRANSFER_FAILED, f"{self.name} could not {verb}: {self._ended.result()}")

    def _attempt(self, action: Callable[[], _T]) -> _T | None:
        """No exception leaves the thread: its traceback would keep the buffer and the sockets."""
        try:
            return action()
        except Exception as exception:
            self.abort(_gist(exception))
            return None

    def _end(self) -> None:
        try:
            self._release()
            self._released.set()
        except Exception:
            _log.exception("a %s group could not be released", self.name)
        self._thread.shutdown()


def _gist(exception: Exception) -> str:
    """The first sentence, without the place in the library's source."""
    return re.sub(r"^\[\S+\] ", "", re.split(r"\n|\. ", str(exception).strip())[0]) or type(exception).__name__
