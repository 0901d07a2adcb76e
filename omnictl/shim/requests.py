"""A request on an event loop, which the gate may abort before the engine even knows of it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from omnictl.replica.gate import Ticket

#: The abort tasks that are running. An event loop holds its tasks only weakly.
_aborting: set[asyncio.Task[None]] = set()


class AsyncRequest:
    """Holds one request's ticket, and aborts the request when the gate asks.

    Give `abort` to the gate, keep the result in `ticket`, and call `submitted` once the engine has the request.
    """

    ticket: Ticket

    def __init__(self) -> None:
        self.aborted = False
        self._loop = asyncio.get_running_loop()
        self._end: Callable[[], Awaitable[object]] | None = None
        self._closed = False

    @property
    def is_submitted(self) -> bool:
        return self._end is not None

    def submitted(self, end: Callable[[], Awaitable[object]]) -> None:
        """Notes that the engine has the request.

        `end` aborts it there, and runs no sooner than the caller next waits.
        """
        self._end = end
        self._end_if_due()

    def abort(self) -> None:
        """Aborts the request now, or as soon as the engine has it. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._begin_abort)

    def close(self) -> None:
        self._closed = True
        self.ticket.close()

    def _begin_abort(self) -> None:
        if not self.aborted:
            self.aborted = True
            self._end_if_due()

    def _end_if_due(self) -> None:
        if self.aborted and self._end is not None:
            task = self._loop.create_task(self._run(self._end))
            _aborting.add(task)
            task.add_done_callback(_aborting.discard)

    async def _run(self, end: Callable[[], Awaitable[object]]) -> None:
        if not self._closed:  # another request may have its id by now
            try:
                await end()
            finally:
                self.close()
