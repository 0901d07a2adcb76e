"""Gloo, over TCP and from host memory. A pair is a private group, which torch.distributed never hears of."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from omnictl.shutdown import start_thread
from omnictl.transport.pair import PATIENCE_SECONDS, SENDER, Pair

_PATIENCE = timedelta(seconds=PATIENCE_SECONDS)
_PIECE_BYTES = 16 << 20
_DATA, _NEVER_SENT = 0, 1
#: Each of gloo's devices has a thread that wakes 100 times a second, also when idle. Further pairs share these.
_MOST_DEVICES = 8
#: With either variable, gloo tells a device's connections apart by rank, and those are the same in every pair.
_NUMBERING_BY_RANK = ("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER", "TORCH_GLOO_LAZY_INIT")


class _Device:
    """Gloo's listening socket on one address, with the thread that moves its pairs' bytes."""

    def __init__(self, host: str) -> None:
        kind: Any = dist.ProcessGroupGloo
        self.handle = kind.create_device(hostname=host)
        self.pairs: weakref.WeakSet[Gloo] = weakref.WeakSet()


class _Devices:
    """This process's devices. Each lasts as long as a pair uses it."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._by_host: dict[str, weakref.WeakSet[_Device]] = {}

    def take(self, pair: Gloo) -> _Device:
        with self._lock:
            devices = self._by_host.setdefault(pair.host, weakref.WeakSet())
            alive = list(devices)
            if len(alive) < _MOST_DEVICES or any(name in os.environ for name in _NUMBERING_BY_RANK):
                device = _Device(pair.host)
                devices.add(device)
            else:
                device = min(alive, key=lambda device: len(device.pairs))
            device.pairs.add(pair)
            return device


_devices = _Devices()


class Gloo(Pair):
    name = "gloo"

    def __init__(self, rank: int, device: torch.device, host: str) -> None:
        super().__init__(rank, torch.device("cpu"), host)
        self._own: futures.Future[bytes] = futures.Future()
        self._other: futures.Future[bytes] = futures.Future()
        self._connected: futures.Future[None] = futures.Future()
        handshakes = {rank: self._own, 1 - rank: self._other}
        self._store = _Store(self._own.set_result, lambda end: handshakes[end].result(PATIENCE_SECONDS))
        self._backend: Any = None
        self._gloo_device: _Device | None = None

    def _handshake(self) -> bytes:
        start_thread("omnictl-gloo-connect", self._construct)
        awaited: list[futures.Future] = [self._own, self._connected]
        futures.wait(awaited, PATIENCE_SECONDS, futures.FIRST_COMPLETED)
        if self._connected.done():
            self._connected.result()
        return self._own.result(0)

    def _connect(self, handshake: bytes) -> None:
        self._other.set_result(handshake)
        self._connected.result()

    def _construct(self) -> None:
        """Makes the group, whose constructor listens, puts its address in the store, and waits there for the other
        end's.
        """
        try:
            kind: Any = dist.ProcessGroupGloo
            options = kind._Options()
            device = _devices.take(self)
            options._devices = [device.handle]
            options._timeout = _PATIENCE
            options._threads = 1
            backend = kind(self._store, self.rank, 2, options)
            with self._lock:
                if not self.ended:
                    self._backend, self._gloo_device = backend, device
            self._connected.set_result(None)
        except Exception as exception:
            self._connected.set_exception(RuntimeError(str(exception)))

    def _move(self, buffer: torch.Tensor) -> None:
        start = self._backend.send if self.rank == SENDER else self._backend.recv
        started = [start([piece], 1 - self.rank, _DATA) for piece in buffer.split(_PIECE_BYTES)]
        for work in started:
            work.wait(_PATIENCE)

    def _release(self) -> None:
        """Closes the socket by a receive that times out, since gloo has no abort.

        That does not wake the wait for a piece that is half-way, which keeps its buffer until it times out itself.
        """
        with contextlib.suppress(futures.InvalidStateError):
            self._other.set_exception(ConnectionAbortedError("the pair was closed"))
        with self._lock:
            backend, self._backend = self._backend, None
            self._gloo_device = None
        if backend:
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], 1 - self.rank, _NEVER_SENT).wait(timedelta(milliseconds=1))


class _Store(dist.Store):
    """Trades addresses as handshakes over gRPC, so that rendezvous opens no port. Each key ends in a rank."""

    def __init__(self, publish: Callable[[bytes], None], handshake_of: Callable[[int], bytes]) -> None:
        super().__init__()
        self._publish = publish
        self._handshake_of = handshake_of

    def set(self, key: str, value: Any) -> None:
        self._publish(bytes(value))

    def get(self, key: str) -> bytes:
        return self._handshake_of(int(key.rpartition("/")[2]))

    def wait(self, *_: Any) -> None:
        """Does nothing, since `get` waits."""
