"""Who may touch the module now: any number of steps, or one command."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Turns:
    """A command waits for the open steps and holds new ones back, so that overlapping steps cannot starve it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._steps = 0
        self._commands = 0
        self._commanding = False
        self._paused = False

    def begin_step(self, check: Callable[[], None]) -> None:
        """Waits for a turn. `check` may raise to give up; it runs first, and again after each `notify`."""
        with self._changed:
            check()
            while self._paused or self._commands:
                self._changed.wait()
                check()
            self._steps += 1

    def end_step(self) -> None:
        with self._changed:
            self._steps -= 1
            self._changed.notify_all()

    @contextlib.contextmanager
    def command(self) -> Iterator[None]:
        with self._changed:
            self._commands += 1
            self._changed.wait_for(lambda: not self._steps and not self._commanding)
            self._commanding = True
        try:
            yield
        finally:
            with self._changed:
                self._commands -= 1
                self._commanding = False
                self._changed.notify_all()

    def hold(self, paused: bool) -> None:
        """While paused, no step begins, not even between two commands."""
        with self._changed:
            self._paused = paused
            self._changed.notify_all()

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
