"""Threads that never keep their process alive: omnictl lives inside other people's programs."""

from __future__ import annotations

import contextvars
import logging
import queue
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from omnictl.deadline import Deadline
from omnictl.shutdown import close_at_exit, start_thread

_log = logging.getLogger("omnictl")
_T = TypeVar("_T")


class DaemonPool(ThreadPoolExecutor):
    """A pool of daemon threads.

    The standard pool is joined at exit without a deadline, so one open stream or stuck call would hang the engine.
    """

    def __init__(self, size: int, name: str) -> None:
        super().__init__(size)
        self._size, self._name = size, name
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._count_lock = threading.Lock()
        self._started = self._unfinished = 0
        self._closed = False
        close_at_exit(self, DaemonPool.shutdown)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        context = contextvars.copy_context()  # holds the caller's span
        with self._count_lock:
            if self._closed:
                future.cancel()
                return future
            if self._started < min(self._unfinished + 1, self._size):
                start_thread(self._name, self._work)
                self._started += 1
            self._unfinished += 1
            self._jobs.put((future, lambda: context.run(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        with self._count_lock:
            self._closed = True
            for _ in range(self._started):
                self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            _settle(*job)
            del job
            with self._count_lock:
                self._unfinished -= 1


def _settle(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as exception:
            future.set_exception(exception)


class SharedAnswers(Generic[_T]):
    """Works out one answer at a time, which all who waited for it with the same question get.

    No caller gets an answer that was begun before it asked.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        #: For each question that is waiting, the list that will hold its answer.
        self._waiting: dict[Hashable, list[_T]] = {}

    def get(self, question: Hashable, work_out: Callable[[], _T], deadline: Deadline) -> _T:
        answer = self._waiting.setdefault(question, [])
        while not self._turn.acquire(timeout=deadline.left()):
            deadline.check("an earlier call of this kind")
        try:
            if self._waiting.get(question) is answer:
                del self._waiting[question]
            if not answer:
                answer.append(work_out())
            return answer[0]
        finally:
            self._turn.release()


def repeat(name: str, seconds: float, action: Callable[[], None], stop: threading.Event) -> None:
    """Calls `action` in the background every `seconds` until `stop` is set."""

    def loop() -> None:
        while not stop.wait(seconds):
            try:
                action()
            except Exception:
                _log.exception("%s failed", name)

    threading.Thread(target=loop, name=name, daemon=True).start()
