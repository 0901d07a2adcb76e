"""Gloo, over TCP and from host memory. The group is private: torch.distributed never hears of it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from omnictl.transport.group import PATIENCE_SECONDS, Group

_PATIENCE = timedelta(seconds=PATIENCE_SECONDS)
_LINK_BYTES = 4 << 20
_DATA, _NEVER_SENT = 0, 1


class Gloo(Group):
    name = "gloo"

    def __init__(self, rank: int, size: int, device: torch.device, host: str) -> None:
        super().__init__(rank, size, torch.device("cpu"), host)
        self._own: futures.Future[bytes] = futures.Future()
        self._cards: futures.Future[Sequence[bytes]] = futures.Future()
        self._connected: futures.Future[None] = futures.Future()
        self._store = _Store(self._own.set_result, lambda rank: self._cards.result(PATIENCE_SECONDS)[rank])
        self._backend: Any = None

    def _card(self) -> bytes:
        threading.Thread(target=self._connect, name="omnictl-gloo-connect", daemon=True).start()
        awaited: list[futures.Future] = [self._own, self._connected]
        futures.wait(awaited, PATIENCE_SECONDS, futures.FIRST_COMPLETED)
        if self._connected.done():
            self._connected.result()
        return self._own.result(0)

    def _form(self, cards: Sequence[bytes]) -> None:
        self._cards.set_result(cards)
        self._connected.result()

    def _connect(self) -> None:
        """The constructor listens, puts its address in the store, and waits there for the others'."""
        try:
            kind: Any = dist.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname=self.host)]
            options._timeout, options._threads = _PATIENCE, 1
            backend = kind(self._store, self.rank, self.size, options)
            with self._lock:
                self._backend = None if self.ended else backend
            self._connected.set_result(None)
        except Exception as exception:
            self._connected.set_exception(RuntimeError(str(exception)))

    def _broadcast(self, buffer: torch.Tensor) -> None:
        """Each member passes pieces on to the next as they arrive.

        Gloo's own broadcast is a tree whose root sends the whole buffer once for each level.
        """
        backend, before, after = self._backend, self.rank - 1, self.rank + 1
        pieces = buffer.split(_LINK_BYTES if self.size > 2 else 4 * _LINK_BYTES)
        arrivals = [backend.recv([piece], before, _DATA) if before >= 0 else None for piece in pieces]
        departures = []
        for piece, arrival in zip(pieces, arrivals, strict=True):
            if arrival:
                arrival.wait(_PATIENCE)
            if after < self.size:
                departures.append(backend.send([piece], after, _DATA))
        for departure in departures:
            departure.wait(_PATIENCE)

    def _release(self) -> None:
        """Gloo has no abort, but a receive that times out closes all of the group's sockets.

        That does not wake the wait for a piece that is half-way, which keeps its buffer until it times out itself.
        """
        with contextlib.suppress(futures.InvalidStateError):
            self._cards.set_exception(ConnectionAbortedError("the group was closed"))
        with self._lock:
            backend, self._backend = self._backend, None
        for peer in range(self.size) if backend else ():
            if peer != self.rank:  # a socket that is closed already refuses at once, and closes no other
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


class _Store(dist.Store):
    """Trades addresses as cards, which travel over gRPC, so that rendezvous opens no port. Keys end in a rank."""

    def __init__(self, publish: Callable[[bytes], None], card_of: Callable[[int], bytes]) -> None:
        super().__init__()
        self._publish, self._card_of = publish, card_of

    def set(self, key: str, value: Any) -> None:
        self._publish(bytes(value))

    def get(self, key: str) -> bytes:
        return self._card_of(int(key.rpartition("/")[2]))

    def wait(self, *_: Any) -> None:
        """`get` waits."""
