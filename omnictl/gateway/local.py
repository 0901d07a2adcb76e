"""Calls a gateway in this process as if over a channel."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.fanout import Call
from omnictl.rpc.channel import Connection
from omnictl.rpc.stubs import Reply, Request, Rpc
from omnictl.threads import DaemonPool


class LocalChannel(Connection):
    def __init__(self, service: object, name: str, on_call: Callable[[], None], on_close: Callable[[], None]) -> None:
        super().__init__(name)
        self.address = name
        self._service, self._on_call, self._on_close = service, on_call, on_close
        # The pool has no limit, or calls that wait could crowd out a resume.
        self._pool = DaemonPool(sys.maxsize, "omnictl-gateway-call")

    def call(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> Reply:
        """Runs the call on another thread, so that Ctrl-C cannot leave a step of the gateway half done."""
        return self.start(method, request, seconds).result()

    def start(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> Call[Reply]:
        call: Call[Reply] = Call()
        try:
            self.check_usable()
        except Error as error:
            return call.settle(error=error)
        self._on_call()
        if self._pool.submit(self._answer, call, method, copy.deepcopy(request), Deadline(seconds)).cancelled():
            call.settle(error=Error(Reason.WRONG_STATE, f"{self.name}: this connection is closed; connect again"))
        return call

    def _answer(self, call: Call, method: Rpc[Request, Reply], request: Request, deadline: Deadline) -> None:
        try:
            call.settle(getattr(self._service, method)(request, deadline))
        except Exception as exception:
            call.settle(error=as_error(exception))

    def stream(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> _Stream:
        replies: Any = self.call(method, request, seconds)  # A streaming handler returns an iterator.
        return _Stream(replies, Deadline(seconds), method)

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
