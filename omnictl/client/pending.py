"""An update that goes on in the background."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any

from omnictl.client.results import Report
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, printable

_log = logging.getLogger("omnictl")


class PendingUpdate:
    """An update in the background. Call `result`, or await the object, for its `Report` or its `Error`."""

    def __init__(self, finish: Callable[[], Report], copied_bytes: dict[str, int] | None) -> None:
        """Without `copied_bytes` there is no copy of the source, and the update ends before this returns."""
        #: The memory that this process's copy of the source takes until the update ends, by device.
        self.copied_bytes = copied_bytes or {}
        self._future: futures.Future[Report] = futures.Future()
        self._future.set_running_or_notify_cancel()  # a task that is cancelled while it awaits does not end the update
        if copied_bytes is None:
            try:
                self._future.set_result(finish())
            except Error as error:
                self._fail(error)
            return
        torch = sys.modules.get("torch")
        gpu = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None
        # The thread is no daemon, or a trainer that exits would leave its replicas half written.
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._run, finish, gpu), name="omnictl-update", daemon=False).start()

    def done(self) -> bool:
        return self._future.done()

    def result(self, timeout: float | None = None) -> Report:
        """Waits for the report.

        If `timeout` ends before the update's own, this raises TIMEOUT and the update goes on.
        """
        if timeout is not None:
            self._wait(Deadline(timeout))
        return self._future.result()

    def __await__(self) -> Generator[Any, None, Report]:
        return asyncio.wrap_future(self._future).__await__()

    def _wait(self, deadline: Deadline | None) -> None:
        if not futures.wait([self._future], deadline.left() if deadline else None).done:
            raise Error(Reason.TIMEOUT, "the update that was started earlier is still running; allow a longer timeout")

    def _run(self, finish: Callable[[], Report], gpu: int | None) -> None:
        try:
            with _own_stream(gpu):
                report = finish()
        except BaseException as exception:
            self._fail(as_error(exception, Reason.TRANSFER_FAILED))
        else:
            self._future.set_result(report)

    def _fail(self, error: Error) -> None:
        _log.warning("omnictl: an update failed in the background: %s", printable(str(error)))
        self._future.set_exception(Error(error.reason, error.message))  # a traceback would keep the source's copy


@contextlib.contextmanager
def _own_stream(gpu: int | None) -> Iterator[None]:
    """Runs a block on a new CUDA stream. On the trainer's, each bucket would wait for the training step."""
    if gpu is None:
        yield
        return
    cuda = sys.modules["torch"].cuda
    cuda.set_device(gpu)
    with cuda.stream(cuda.Stream()):
        yield
