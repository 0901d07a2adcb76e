"""The `with` blocks that the user has open, and which of them any piece of code is running in."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from omnictl.shim.errors import Error, Reason

if TYPE_CHECKING:
    from omnictl.shim import Ticket
    from omnictl_torch.adapters import Adapter

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


@dataclasses.dataclass(eq=False)
class Block:
    """One open `request()` or `step()`."""

    stepping: bool
    #: The generator that opened the block, if one did. Other code runs in its context whenever it has yielded.
    generator: FrameType | None
    #: Set when the gate aborts the request. The blocks of one request share it.
    aborted: threading.Event = dataclasses.field(default_factory=threading.Event)
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    #: The blocks that this one lies in.
    outers: tuple[Block, ...] = ()
    adapter: Adapter | None = None
    ticket: Ticket | None = None
    #: Since when the gate has been found closed by this request, or by those whose admission it shares.
    overdue_since: float | None = None


class Blocks:
    """The open blocks.

    A block belongs to its context, so each thread and each asyncio task has its own, and a task inherits them.
    """

    def __init__(self) -> None:
        self._context: contextvars.ContextVar[tuple[Block, ...]] = contextvars.ContextVar("blocks", default=())
        self._open: dict[Block, None] = {}

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        # Not ContextVar.reset: generators end their blocks in any order, and in other contexts.
        self._context.set((*self._own(), block))
        self._open[block] = None
        try:
            yield
        finally:
            del self._open[block]
            self._context.set(self._own())

    def innermost(self, *, suspended: bool) -> Block | None:
        """The block that the caller runs in. With `suspended`, that of a generator that has yielded to it will do."""
        own = self._own()
        generators = {block.generator: block for block in list(self._open) if block.generator}
        running = None
        if generators:
            running = next((generators[frame] for frame in _stack() if frame in generators), None)
        for block in reversed(own):
            if block.generator is None and (running is None or running in block.outers):
                return block
        return running or (own[-1] if own and suspended else None)

    def on_this_thread(self) -> list[Block]:
        thread = threading.get_ident()
        return [block for block in list(self._open) if block.thread == thread]

    def adapter(self) -> Adapter | None:
        """The adapter for code that runs the module now. A helper thread has no block, and works for an open step."""
        if block := self.innermost(suspended=True):
            return block.adapter
        steps = [block for block in list(self._open) if block.stepping]
        if any(step.adapter is not steps[0].adapter for step in steps):
            raise Error(
                Reason.WRONG_STATE,
                "the module runs on a thread that has no step, while steps with different adapters are open; "
                "start the thread with contextvars.copy_context().run, or open the step on that thread",
            )
        return steps[0].adapter if steps else None

    def _own(self) -> tuple[Block, ...]:
        """The open blocks of the caller's context, outermost first."""
        return tuple(block for block in self._context.get() if block in self._open)


def calling_generator(frame: FrameType | None) -> FrameType | None:
    """Returns `frame` if it is a generator's. A `contextmanager` counts as the code that uses it."""
    while frame and (_in_contextlib(frame) or (frame.f_code.co_flags & _GENERATOR and _in_contextlib(frame.f_back))):
        frame = frame.f_back
    return frame if frame and frame.f_code.co_flags & _GENERATOR else None


def _in_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is vars(contextlib)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back
