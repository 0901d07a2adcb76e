"""The user's side of the embedded engine: requests and their steps."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch

from omnictl.shim import Replica, Settings, Ticket
from omnictl.shim.errors import Error, Reason
from omnictl_torch.blocks import Block, calling_generator
from omnictl_torch.engine import EmbeddedEngine

#: How long a thread's new requests may pass a closed gate because waiting there would hold up its older ones.
PASSING_SECONDS = 2.0

T = TypeVar("T")


class Scope(Generic[T]):
    """A request or a step, for `with` or for `async with`."""

    def __init__(
        self,
        waits: Callable[..., Iterator[Future[Any]]],
        *,
        stepping: bool,
        value: Callable[[], T],
    ) -> None:
        self._waits = waits
        self._stepping = stepping
        self._value = value
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> T:
        block = Block(self._stepping, calling_generator(sys._getframe(1)))
        with contextlib.ExitStack() as stack:
            for future in self._waits(block, stack, blocks_thread=True):
                future.result()
            self._exit = stack.pop_all()
        return self._value()

    async def __aenter__(self) -> T:
        block = Block(self._stepping, calling_generator(sys._getframe(1)))
        with contextlib.ExitStack() as stack:
            for future in self._waits(block, stack, blocks_thread=False):
                if not future.done():
                    await asyncio.wrap_future(future)
                future.result()
            self._exit = stack.pop_all()
        return self._value()

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    async def __aexit__(self, *_: object) -> None:
        self._exit.close()


class Server:
    """Serves one module. Any number of threads and tasks may have a request or a step open."""

    def __init__(
        self,
        module: torch.nn.Module,
        settings: Settings,
        name: str = "",
        requests: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise Error(Reason.INVALID_ARGUMENT, f"serve takes a torch.nn.Module, not {type(module).__name__}")
        self._closed = threading.Event()
        self._engine = EmbeddedEngine(module, name or type(module).__name__, requests or {})
        self._replica = Replica(self._engine, settings)
        self.address: str = self._replica.address

    def request(self, adapter: str | None = None) -> Scope[None]:
        """Makes one request of the steps inside it, which all use `adapter`.

        `in_flight="drain"` waits for all of it, "abort" makes its next step raise, and "keep" writes between two steps.
        """
        return Scope(functools.partial(self._open, adapter), stepping=False, value=lambda: None)

    def step(self, adapter: str | None = None) -> Scope[int]:
        """Yields the weights' version. Nothing is written until the block ends."""
        waits = functools.partial(self._open, adapter)
        return Scope(waits, stepping=True, value=lambda: self._engine.weights_version)

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._replica.close()
        self._closed.set()
        self._engine.turns.notify()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(
        self, name: str | None, block: Block, stack: contextlib.ExitStack, *, blocks_thread: bool
    ) -> Iterator[Future[Any]]:
        """Opens `block` until `stack` closes. The caller waits for each future, in its own way."""
        engine, blocks = self._engine, self._engine.adapters.blocks
        outer = blocks.innermost(suspended=block.stepping and block.generator is None)
        # Whatever else this thread has open cannot end while the thread waits.
        held_up = blocks.on_this_thread() if blocks_thread else []
        if outer or engine.commanding:
            self._nest(block, outer, name, stack)
        else:
            abort = functools.partial(self._abort, block.aborted)
            admission = self._replica.gate.request(name, abort)
            stack.callback(_give_up, admission)
            older = next((other for other in held_up if other.ticket), None)
            if older and older.ticket and admission.cancel():
                self._pass_gate(block, older)
                block.ticket = stack.enter_context(older.ticket.also(name, abort))
            else:
                yield admission
                block.ticket = admission.result()
            if block.ticket.adapter_id is not None:
                block.adapter = engine.adapters.by_id[block.ticket.adapter_id]
        if block.stepping and not engine.commanding:
            nested = any(other and other.stepping for other in (outer, *held_up))
            turn = engine.turns.begin_step(functools.partial(self._refusal, block), nested=nested)
            stack.callback(engine.turns.end_step, turn)
            yield turn
        block.stepping |= bool(outer and outer.stepping)
        stack.enter_context(blocks.inside(block))

    def _nest(self, block: Block, outer: Block | None, name: str | None, stack: contextlib.ExitStack) -> None:
        """Admits a block that lies in another, or in a command.

        A block in another does not wait at the gate, since a drain may be waiting for the outer one.
        """
        known = self._engine.adapters_by_name
        if name is not None and name not in known:
            raise Error(Reason.UNKNOWN_ADAPTER, f"the engine has no adapter named {name!r}; add it with add_lora")
        if name is not None:
            block.adapter = known[name]
        elif outer:
            block.adapter = outer.adapter
        block.outers = (*outer.outers, outer) if outer else ()
        if outer and outer.ticket:
            block.aborted, block.overdue_since = outer.aborted, outer.overdue_since
            # A ticket of its own, since a task may outlive the block that it was started in.
            block.ticket = stack.enter_context(outer.ticket.also(None))

    @staticmethod
    def _pass_gate(block: Block, older: Block) -> None:
        """Lets `block` past a closed gate on the admission of `older`, for at most `PASSING_SECONDS`."""
        older.overdue_since = block.overdue_since = older.overdue_since or time.monotonic()
        if older.aborted.is_set() or time.monotonic() - block.overdue_since > PASSING_SECONDS:
            raise Error(
                Reason.BUSY,
                "an update or a pause is waiting for this thread's other requests, so this one cannot wait for it; "
                "open it with `async with`, or on a thread of its own, or send it again",
            )

    def _abort(self, aborted: threading.Event) -> None:
        aborted.set()
        self._engine.turns.notify()

    def _refusal(self, block: Block) -> Error | None:
        if self._closed.is_set():
            return Error(Reason.NOT_READY, "the server is closed")
        if block.aborted.is_set():
            return Error(Reason.ABORTED, "an update, a pause or a sleep ended this request; send it again")
        return None


def _give_up(admission: Future[Ticket]) -> None:
    """Leaves the gate's queue, or closes the ticket."""
    if not admission.cancel() and admission.exception() is None:
        admission.result().close()
