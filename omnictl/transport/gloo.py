"""Gloo, over TCP and from host memory. A pair is a private group, which torch.distributed never hears of."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from omnictl.transport.pair import PATIENCE_SECONDS, SENDER, Pair

_PATIENCE = timedelta(seconds=PATIENCE_SECONDS)
_PIECE_BYTES = 16 << 20
_DATA, _NEVER_SENT = 0, 1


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

    def _handshake(self) -> bytes:
        threading.Thread(target=self._construct, name="omnictl-gloo-connect", daemon=True).start()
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
            options._devices = [kind.create_device(hostname=self.host)]
            options._timeout = _PATIENCE
            options._threads = 1
            backend = kind(self._store, self.rank, 2, options)
            with self._lock:
                self._backend = None if self.ended else backend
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
