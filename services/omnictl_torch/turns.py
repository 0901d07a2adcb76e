"""Who may touch the module now: any number of steps, or one command."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from omnictl.shim.errors import Error

#: Gives the reason why a step may not begin any more, if there is one.
Refusal = Callable[[], Error | None]


class Turns:
    """A command waits for the open steps and holds new ones back, so that overlapping steps cannot starve it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._steps: set[Future[None]] = set()
        self._waiting: dict[Future[None], Refusal] = {}
        self._commands = 0
        self._commanding = False
        self._paused = False

    def begin_step(self, refusal: Refusal, *, nested: bool) -> Future[None]:
        """Returns a future that ends when the step may run.

        A `nested` step never waits, since a command may be waiting for the outer one.
        """
        turn: Future[None] = Future()
        with self._changed:
            if nested and self._steps:
                self._steps.add(turn)
                turn.set_result(None)
            else:
                self._waiting[turn] = refusal
                self.notify()
        return turn

    def end_step(self, turn: Future[None]) -> None:
        """Ends a step, or withdraws one that has given up waiting."""
        with self._changed:
            self._waiting.pop(turn, None)
            self._steps.discard(turn)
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
                self.notify()

    def set_paused(self, paused: bool) -> None:
        """While paused, no step begins, not even between two commands."""
        with self._changed:
            self._paused = paused
            self.notify()

    def notify(self) -> None:
        """Starts the waiting steps that may run now, and fails those that are refused."""
        with self._changed:
            for turn, refusal in list(self._waiting.items()):
                error = refusal()
                if error is None and (self._paused or self._commands):
                    continue
                del self._waiting[turn]
                if not turn.set_running_or_notify_cancel():
                    continue
                if error is None:
                    self._steps.add(turn)
                    turn.set_result(None)
                else:
                    turn.set_exception(error)
            self._changed.notify_all()
