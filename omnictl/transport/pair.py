"""Two processes, of which one sends bytes to the other. A failure costs only this pair."""

from __future__ import annotations

import abc
import logging
import re
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.shutdown import start_closing
from omnictl.threads import DaemonPool

#: The longest that connecting may take, and one send.
PATIENCE_SECONDS = 60.0
SENDER, RECEIVER = 0, 1

_log = logging.getLogger("omnictl")
_CHECK_SECONDS = 0.25
_T = TypeVar("_T")


class Pair(abc.ABC):
    """One end of a pair. Each end makes a handshake and connects with the other's; then both move buffers in step.

    A library's waits cannot be interrupted, so they run on the pair's own thread, which the caller can walk away
    from. That thread holds the buffer until the library lets go of it. A pair that has failed once is over.
    """

    #: The pair's name in `transport=`.
    name: str

    def __init__(self, rank: int, device: torch.device, host: str) -> None:
        """`rank` is SENDER or RECEIVER. `host` is the address at which the other end reaches this one."""
        self.rank = rank
        self.host = host
        #: Where buffers must lie.
        self.device = device
        #: The sender holds this lock from before it asks the other end to receive until its bytes have left.
        self.sending_lock = threading.Lock()
        self._thread = DaemonPool(1, f"omnictl-{self.name}")
        self._lock = threading.Lock()
        self._ended: futures.Future[str] = futures.Future()
        self._released = threading.Event()

    @property
    def ended(self) -> bool:
        return self._ended.done()

    def handshake(self, deadline: Deadline) -> bytes:
        """What the other end needs to know of this one."""
        return self._run("start", self._handshake, deadline)

    def connect(self, handshake: bytes) -> None:
        """Starts to connect with the other end's handshake. Later calls wait for the connection."""
        self._thread.submit(self._attempt, lambda: self._connect(handshake))

    def wait_until_connected(self, deadline: Deadline) -> None:
        self._run("connect", lambda: None, deadline)

    def move(self, buffer: torch.Tensor, deadline: Deadline) -> None:
        """Sends or fills contiguous bytes on `device`, which no queued work may still be using."""
        self._run("receive" if self.rank == RECEIVER else "send", lambda: self._move(buffer), deadline)

    def check_alive(self) -> None:
        if self.ended:
            raise self._failure("go on")

    def on_end(self, callback: Callable[[], object]) -> None:
        self._ended.add_done_callback(lambda _: callback())

    def wait_until_ended(self) -> None:
        self._ended.result()

    def abort(self, why: str = "the pair was closed") -> None:
        """Makes the call in progress fail, and every later one. Any thread may call it, and it does not wait."""
        try:
            self._ended.set_result(why)
        except futures.InvalidStateError:
            return
        start_closing(f"omnictl-{self.name}-abort", self._end)

    def close(self, seconds: float = 10.0) -> bool:
        """Aborts and waits. If it returns True, nothing will write to a buffer any more."""
        self.abort()
        return self._released.wait(seconds)

    @abc.abstractmethod
    def _handshake(self) -> bytes: ...

    @abc.abstractmethod
    def _connect(self, handshake: bytes) -> None: ...

    @abc.abstractmethod
    def _move(self, buffer: torch.Tensor) -> None: ...

    @abc.abstractmethod
    def _release(self) -> None:
        """Stops all traffic and frees the library's resources, perhaps while the pair's thread is in a call."""

    def _check(self) -> None:  # noqa: B027
        """Raises for a failure that the library reports only when asked."""

    def _run(self, verb: str, action: Callable[[], _T], deadline: Deadline) -> _T:
        """Runs `action` on the pair's thread and waits for it. Any failure ends the pair."""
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
                if not self.ended:  # an aborted transfer also returns, with part of the bytes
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
        """Runs `action`, and lets no exception out: its traceback would keep the buffer and the sockets."""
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
            _log.exception("a %s pair could not be released", self.name)
        self._thread.shutdown()


def _gist(exception: Exception) -> str:
    """The first sentence, without the place in the library's source."""
    return re.sub(r"^\[\S+\] ", "", re.split(r"\n|\. ", str(exception).strip())[0]) or type(exception).__name__
