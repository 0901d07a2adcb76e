"""The user's side of the embedded engine: requests and their steps."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from omnictl.errors import Error, Reason
from omnictl.shim import Replica, Settings, Ticket
from omnictl_torch.adapters import Adapter
from omnictl_torch.engine import EmbeddedEngine


class _Caller(threading.local):
    """What one thread has open. Only the outermost block waits, since a commit may be waiting for that block.

    They are counted because the blocks of two coroutines need not end in the order of nesting.
    """

    requests = 0
    steps = 0
    ticket: Ticket | None = None
    aborted: threading.Event


class Server:
    """Serves one module. Any number of threads may have a request or a step open."""

    def __init__(
        self,
        module: torch.nn.Module,
        settings: Settings,
        name: str = "",
        requests: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise Error(Reason.INVALID_ARGUMENT, f"serve takes a torch.nn.Module, not {type(module).__name__}")
        self._caller = _Caller()
        self._closed = threading.Event()
        self._engine = EmbeddedEngine(module, name or type(module).__name__, requests or {})
        self._replica = Replica(self._engine, settings)
        self.address: str = self._replica.address

    @contextlib.contextmanager
    def request(self, adapter: str | None = None) -> Iterator[None]:
        """Makes one request of the steps inside it, which all use `adapter`.

        `in_flight="drain"` waits for all of it, "abort" makes its next step raise, and "keep" writes between two steps.
        """
        with self._admitted(adapter) as chosen:
            before = self._engine.adapters.chosen.set(chosen)
            try:
                yield
            finally:
                self._engine.adapters.chosen.reset(before)

    @contextlib.contextmanager
    def step(self, adapter: str | None = None) -> Iterator[int]:
        """Yields the weights' version. Nothing is written until the block ends."""
        with self.request(adapter), self._turn():
            yield self._engine.weights_version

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

    @contextlib.contextmanager
    def _admitted(self, name: str | None) -> Iterator[Adapter | None]:
        caller, engine = self._caller, self._engine
        if caller.requests or engine.commanding:
            known = engine.adapters_by_name
            if name is not None and name not in known:
                raise Error(Reason.UNKNOWN_ADAPTER, f"the engine has no adapter named {name!r}; add it with add_lora")
            adapter = engine.adapters.chosen.get() if name is None else known[name]
        else:
            caller.aborted = threading.Event()
            caller.ticket = self._replica.gate.enter(name, functools.partial(self._abort, caller.aborted))
            adapter = None if caller.ticket.adapter_id is None else engine.adapters.by_id[caller.ticket.adapter_id]
        caller.requests += 1
        try:
            yield adapter
        finally:
            caller.requests -= 1
            if not caller.requests and caller.ticket is not None:
                caller.ticket.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self._engine.commanding:
            yield
            return
        caller = self._caller
        if not caller.steps:
            self._engine.turns.begin_step(self._check_request)
        caller.steps += 1
        try:
            yield
        finally:
            caller.steps -= 1
            if not caller.steps:
                self._engine.turns.end_step()

    def _abort(self, aborted: threading.Event) -> None:
        aborted.set()
        self._engine.turns.notify()

    def _check_request(self) -> None:
        if self._closed.is_set():
            raise Error(Reason.NOT_READY, "the server is closed")
        if self._caller.aborted.is_set():
            raise Error(Reason.ABORTED, "an update, a pause or a sleep ended this request; send it again")
