"""Calls into an engine that may be busy or dead."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import logging
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from omnictl.shim.errors import Error, Reason

T = TypeVar("T")

_log = logging.getLogger("omnictl")
_BLOCKED_SECONDS = 5


def on_loop(loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]], stopped: Callable[[], bool]) -> T:
    """Runs `call` on `loop`, and waits for as long as the engine lives.

    An engine that dies leaves its calls unanswered.
    """
    begun = threading.Event()

    async def run() -> T:
        begun.set()
        return await call()

    future = None if loop.is_closed() else asyncio.run_coroutine_threadsafe(run(), loop)
    for seconds in itertools.count(1):
        if future is not None and concurrent.futures.wait([future], timeout=1).done:
            return future.result()
        if loop.is_closed() or stopped():
            break
        if seconds == _BLOCKED_SECONDS and not begun.is_set():
            _log.warning(
                "omnictl waits for the engine's event loop, which has stood still for %d s. If a coroutine on it "
                "calls omnictl's client, each waits for the other: make that call through asyncio.to_thread",
                seconds,
            )
    raise Error(Reason.WORKER_LOST, "the engine or its event loop has stopped; see its log")


def resume_unattended(resume: Callable[[], None]) -> None:
    """Resumes the engine from a new thread, for a replica that closes while paused.

    The closing thread cannot wait for that, since it may be the thread that the call needs.
    """

    def run() -> None:
        try:
            resume()
        except Exception as error:
            _log.warning("omnictl was closed during a pause, and the engine did not resume: %s", error)

    threading.Thread(target=run, name="omnictl-resume", daemon=True).start()
