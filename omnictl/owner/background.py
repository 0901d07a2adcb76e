"""The thread on which an owner checks and sends buckets while it packs the next."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable

import torch

from omnictl.errors import Error, Reason, as_error
from omnictl.shutdown import start_thread
from omnictl.transport.base import use_device


class Background:
    """A thread that runs jobs in order, and skips them after a failure. Ctrl-C cannot leave its queues locked."""

    def __init__(self) -> None:
        self.failure: Error | None = None
        self._submitted = self._finished = 0
        self._jobs: queue.SimpleQueue[tuple[torch.device, Callable[[], None]] | None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        start_thread("omnictl-send", self._work)

    def submit(self, device: torch.device, job: Callable[[], None]) -> None:
        self._submitted += 1
        self._jobs.put((device, job))

    def idle(self) -> bool:
        return self._finished == self._submitted

    def wait(self, seconds: float) -> None:
        """Returns when a job has ended since the last call, or after `seconds`."""
        with contextlib.suppress(queue.Empty):
            self._news.get(timeout=seconds)

    def stop(self) -> None:
        self.failure = Error(Reason.ABORTED, "the connection is closed")
        self._jobs.put(None)

    def _work(self) -> None:
        while queued := self._jobs.get():
            try:
                if not self.failure:
                    use_device(queued[0])
                    queued[1]()
            except Exception as exception:
                error = as_error(exception, Reason.TRANSFER_FAILED)
                self.failure = Error(error.reason, error.message)  # a traceback would keep the memory
            del queued
            self._finished += 1
            if self._news.empty():
                self._news.put(None)
