"""Calls an object in another process, over a pipe."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Remote:
    """The caller's end. The first result says that the object has been made."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._unanswered = pipe, 1

    def __call__(self, method: str, *args: object) -> Any:
        while self._unanswered:  # left by a row that failed
            self._receive()
        self.start(method, *args)
        return self.result()

    def start(self, method: str, *args: object) -> None:
        self._pipe.send((method, args))
        self._unanswered += 1

    def result(self) -> Any:
        failure, value = self._receive()
        if failure:
            raise RuntimeError(f"in the other process: {failure}")
        return value

    def _receive(self) -> Any:
        reply = self._pipe.recv()
        self._unanswered -= 1
        return reply


def serve(pipe: Connection, make: Callable[..., Any], *args: object) -> None:
    """Answers calls to `make(*args)` until its `close` has been called."""
    try:
        target, method = make(*args), None
    except Exception:
        # Raising would wait for the processes that it has started before it showed anything.
        pipe.send((traceback.format_exc(), None))
        return
    pipe.send((None, None))
    while method != "close":
        method, args = pipe.recv()
        try:
            pipe.send((None, getattr(target, method)(*args)))
        except Exception as error:
            traceback.print_exc()
            pipe.send((repr(error), None))
