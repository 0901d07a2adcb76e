"""Ends omnictl's threads before Python shuts down.

Python kills a daemon thread where it next takes the GIL. If that is inside torch, even to free a tensor, the whole
process aborts, and a job that has succeeded is reported as crashed.

Python 3.12.0 to 3.12.2 raise RuntimeError for a thread that is started after the main one has ended, so closing must
work without new threads. Those releases are common: conda's `python==3.12` is 3.12.0.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from omnictl.deadline import Deadline

#: The longest that a process's exit is held up, as by a peer that has frozen half-way through a send.
EXIT_SECONDS = 10.0

_log = logging.getLogger("omnictl")
_T = TypeVar("_T")
#: The objects to close at exit, each with the function that closes it.
_closers: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
# A forked child has its parent's objects, but not the threads that closing them needs.
os.register_at_fork(after_in_child=_closers.clear)


class _AwaitedThread(threading.Thread):
    """A daemon thread that is waited for at exit."""


def start_thread(name: str, target: Callable[..., object], *args: object) -> None:
    """Starts a thread that may touch tensors. Some object given to `close_at_exit` must end it as it closes."""
    _AwaitedThread(target=target, args=args, name=name, daemon=True).start()


def start_closing(name: str, close: Callable[[], object]) -> None:
    """Calls `close` on a thread of its own, or on this one if Python refuses to start another."""
    try:
        start_thread(name, close)
    except RuntimeError:
        close()


def close_at_exit(subject: _T, close: Callable[[_T], None]) -> None:
    """Calls `close(subject)` at exit if the subject still exists, even if it is closed. Earlier subjects go first."""
    _closers[subject] = close


@atexit.register
def _end_threads() -> None:
    deadline = Deadline(EXIT_SECONDS)
    if _closers:
        start_closing("omnictl-exit", _close_all)
    while deadline.left() and (running := _running_threads()):
        running[0].join(deadline.left())


def _close_all() -> None:
    for reference in _closers.keyrefs():  # a copy, since other threads may add to them
        try:
            if (subject := reference()) is not None:
                _closers[subject](subject)
        except Exception:
            _log.exception("omnictl could not close at exit")


def _running_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, _AwaitedThread) and thread.is_alive()]
