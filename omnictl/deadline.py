"""The moment by which a call must end."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from omnictl.errors import Error, Reason

Clock = Callable[[], float]

DEFAULT_SECONDS = 600.0
#: For waits that end when a connection does. Much longer, and lock timeouts overflow.
LONGEST_SECONDS = 30 * 86400.0


class Deadline:
    def __init__(self, seconds: float, clock: Clock = time.monotonic) -> None:
        if not isinstance(seconds, (int, float)) or math.isnan(seconds) or seconds < 0:
            raise Error(Reason.INVALID_ARGUMENT, f"timeout must be a number of seconds, not {seconds!r}")
        self._clock = clock
        self._end = clock() + min(seconds, LONGEST_SECONDS)

    def left(self, at_most: float = math.inf) -> float:
        """The seconds that are left, from 0 up to `at_most`."""
        return max(0.0, min(self._end - self._clock(), at_most))

    def check(self, waiting_for: str) -> None:
        if not self.left():
            raise Error(Reason.TIMEOUT, f"timed out waiting for {waiting_for}; allow a longer timeout")

    def sooner(self) -> Deadline:
        """A slightly earlier deadline for an inner wait, whose more exact error should reach the caller in time."""
        left = self.left()
        return Deadline(left - min(0.5, left / 10), self._clock)
