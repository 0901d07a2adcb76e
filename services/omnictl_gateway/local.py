"""Calls a gateway in this process as if over a channel."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.rpc.channel import Connection
from omnictl.threads import DaemonPool

_THREADS = 64


class LocalChannel(Connection):
    def __init__(self, service: object, name: str, on_close: Callable[[], None] = lambda: None) -> None:
        super().__init__(name)
        self.address = name
        self._service, self._on_close = service, on_close
        self._pool = DaemonPool(_THREADS, "omnictl-gateway-call")

    def call(self, method: str, request: Any, seconds: float) -> Any:
        self.check_usable()
        return getattr(self._service, method)(copy.deepcopy(request), Deadline(seconds))

    def start(self, method: str, request: Any, seconds: float) -> Future[Any]:
        try:
            self.check_usable()
        except Error as error:
            future: Future[Any] = Future()
            future.set_exception(error)
            return future
        return self._pool.submit(self.call, method, request, seconds)

    def stream(self, method: str, request: Any, seconds: float) -> _Stream:
        return _Stream(self.call(method, request, seconds), Deadline(seconds), method)

    def _release(self) -> None:
        self._pool.shutdown()
        self._on_close()


class _Stream:
    def __init__(self, replies: Iterator[Any], deadline: Deadline, method: str) -> None:
        self._replies, self._deadline, self._method = replies, deadline, method
        self._cancelled = False

    def __iter__(self) -> Iterator[Any]:
        for reply in self._replies:
            if self._cancelled:
                return
            self._deadline.check(self._method)
            if reply is not None:
                yield reply

    def cancel(self) -> None:
        self._cancelled = True
