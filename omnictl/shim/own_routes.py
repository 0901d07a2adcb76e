"""Runs an engine's own control calls through its replica, for frameworks that speak the engine's routes."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from omnictl.errors import Error, Reason
from omnictl.replica.engine_write import EngineWrite
from omnictl.replica.server import Replica
from omnictl.threads import repeat

T = TypeVar("T")

#: A write fails if its caller makes no call for so long.
_LEASE_SECONDS = 300


class Step(enum.Enum):
    """The part that one of the engine's calls plays in an update."""

    BEGINS = enum.auto()
    PART = enum.auto()
    ENDS = enum.auto()
    WHOLE = enum.auto()


class OwnRoutes:
    """Groups the engine's own write calls into updates, and passes its pause and sleep to the replica.

    The calls between one that begins an update and one that ends it make one version. So do the parts that come during
    the caller's own pause or sleep. Any other call is a version by itself.

    The methods block, so an event loop needs `asyncio.to_thread`.
    """

    #: The shim sets this once the replica exists.
    replica: Replica

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._write: EngineWrite | None = None
        #: The caller's own name for the version that is being written.
        self._label: str | None = None
        self._paused = False
        #: True between a call that begins an update and one that ends it.
        self._begun = False
        #: Whether any of the engine's own writes has ever failed.
        self.has_failed = False
        #: Set when a part has failed. The parts that follow it must not pass for a whole model.
        self._broken: Error | None = None

    def shown(self, version: int) -> str:
        """What the engine's responses call `version`. For `Engine.label`."""
        return self._label if self._write and self._label else str(version)

    def pause(self, in_flight: str) -> None:
        self.replica.pause(in_flight)
        self._paused = True
        if not self._begun:
            self._broken = None

    def resume(self) -> None:
        self._commit_parts()
        self._paused = False
        self.replica.resume()

    def sleep(self, level: int, tags: Sequence[str] | None, in_flight: str) -> None:
        self._commit_parts()
        self.replica.sleep(level, tags, in_flight=in_flight)

    def wake(self, tags: Sequence[str] | None) -> None:
        if not self._paused:
            self._commit_parts()
        self.replica.wake(tags)

    def write(self, step: Step, call: Callable[[], T], label: object = None) -> T:
        """Runs `call`, one of the engine's own writes, as a step of an update. `call` must raise if it fails."""
        with self._lock:
            write = self._open(step, "drain")
            try:
                with _renewing(write):
                    result = call()
            except BaseException as exception:
                self._failed(step, write, exception)
                raise
            self._succeeded(step, label)
            return result

    async def write_async(
        self, step: Step, call: Callable[[], Awaitable[T]], label: object = None, *, abort: bool = False
    ) -> T:
        """Like `write`. It runs to its end, even if its caller hangs up. `abort` ends running requests first."""
        loop = asyncio.get_running_loop()

        async def on_loop() -> T:
            return await call()

        def run() -> T:
            with self._lock:
                self._open(step, "abort" if abort else "drain")
                return self.write(step, lambda: asyncio.run_coroutine_threadsafe(on_loop(), loop).result(), label)

        return await asyncio.to_thread(run)

    def _open(self, step: Step, in_flight: str) -> EngineWrite:
        """Returns the write that is in progress, or begins one."""
        if self._write and not self._write.open:
            self._write = None
            self._broken = Error(Reason.ABORTED, f"no call came for {_LEASE_SECONDS} s")
        if step in (Step.BEGINS, Step.WHOLE):
            self._broken = None
        if self._broken and step is Step.PART:
            raise Error(Reason.WRONG_STATE, f"an earlier part failed ({self._broken}); pause, and send all parts again")
        if self._write is None:
            self._write = self.replica.begin_write(in_flight, lease=_LEASE_SECONDS)
            self._label = None
        self._write.renew()
        return self._write

    def _succeeded(self, step: Step, label: object) -> None:
        if label is not None:
            self._label = str(label)
        if step in (Step.BEGINS, Step.ENDS):
            self._begun = step is Step.BEGINS
        if self._broken and self._write:  # the engine has ended its own session, which lacks a part
            write, self._write = self._write, None
            write.fail(self._broken)
            raise Error(Reason.WRONG_STATE, f"a part of this update failed ({self._broken}); send all of it again")
        status = self.replica.status()
        more_may_come = step is Step.PART and (
            (self._paused and status.paused) or status.asleep or status.doubtful_count
        )
        if not (self._begun or more_may_come):
            self._commit()

    def _failed(self, step: Step, write: EngineWrite, exception: BaseException) -> None:
        in_parts = self._begun or self._paused
        self.has_failed = True
        self._write = None
        if step is Step.ENDS:
            self._begun = False
        changed = write.fail(exception)
        if changed or (in_parts and step is Step.PART):
            self._broken = Error(Reason.WRITE_FAILED, str(exception))

    def _commit_parts(self) -> None:
        """Commits the parts that came during a pause or a sleep, which no call of the engine's ends."""
        with self._lock:
            if self._write and self._write.open and not self._begun:
                self._commit()

    def _commit(self) -> None:
        assert self._write is not None
        try:
            self._write.commit(self._label)
        finally:
            self._write = None


@contextlib.contextmanager
def _renewing(write: EngineWrite) -> Iterator[None]:
    done = threading.Event()
    repeat("omnictl-renew", _LEASE_SECONDS / 10, write.renew, done)
    try:
        yield
    finally:
        done.set()
