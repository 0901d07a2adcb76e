"""A worker's ends of its pairs: those on which it receives payloads, and those on which it relays them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.rpc import address as addresses
from omnictl.rpc.channel import Channel
from omnictl.transport import cuda, nccl
from omnictl.transport.base import allocate
from omnictl.transport.pair import RECEIVER, Pair
from omnictl.transport.sender import Sender
from omnictl.transport.survey import PAIRS
from omnictl.worker.offer import malformed


class Pairs:
    def __init__(self, device: torch.device, token: str | None, tls: Tls | None) -> None:
        self._device = device
        self._token = token
        self._tls = tls
        self._lock = threading.Lock()
        self._receiving: dict[str, Pair] = {}
        #: The relaying ends, by the next worker's address and the transport. All owners share them.
        self._relaying: dict[tuple[str, str], tuple[Sender, Channel]] = {}
        self._incoming = _Bounce(device)
        self._outgoing = _Bounce(device)

    @contextlib.contextmanager
    def opened(self, request: pb.OpenPairRequest) -> Iterator[Pair]:
        """Opens the receiving end of a pair, for as long as the block runs."""
        pair = self._kind(request.transport)(
            RECEIVER, self._device, addresses.own_host(addresses.join(request.host, 1))
        )
        try:
            if self._receiving.setdefault(request.pair, pair) is not pair:
                raise Error(Reason.BUSY, "a pair of this name is open")
            try:
                yield pair
            finally:
                del self._receiving[request.pair]
        finally:
            pair.abort("the sender has died, frozen or left")

    def named(self, name: str) -> Pair:
        if (pair := self._receiving.get(name)) is None:
            raise Error(Reason.TRANSFER_FAILED, "the worker has closed the pair")
        return pair

    def receive(self, pair: Pair, target: torch.Tensor, deadline: Deadline) -> None:
        if target.device.type == pair.device.type:
            return pair.move(target, deadline)
        with self._incoming.borrowed(len(target), deadline) as bounce:
            pair.move(bounce, deadline)
            cuda.copy_aside(target, bounce)

    def relay(self, request: pb.RelayRequest, data: torch.Tensor, deadline: Deadline) -> None:
        sender = self._sender(request.address, request.transport)
        if data.is_cuda or request.transport != "nccl":
            return sender.send(data.cpu() if request.transport != "nccl" else data, request.payload, deadline)
        with self._outgoing.borrowed(len(data), deadline) as bounce:
            cuda.copy_aside(bounce, data)
            sender.send(bounce, request.payload, deadline)

    def end_transfer(self) -> None:
        self._incoming.memory = self._outgoing.memory = None

    def stop_relaying(self, *, everywhere: bool) -> None:
        """Closes the pairs on which the worker relays: all of them, or those that no longer work."""
        with self._lock:
            keys = [key for key, (sender, _) in self._relaying.items() if everywhere or sender.stale]
            ended = [self._relaying.pop(key) for key in keys]
        for sender, channel in ended:
            sender.close()
            channel.close()

    def close(self) -> None:
        self.stop_relaying(everywhere=True)
        for pair in list(self._receiving.values()):
            pair.abort("the engine is shutting down")

    def _sender(self, address: str, transport: str) -> Sender:
        with self._lock:
            if (address, transport) not in self._relaying:
                kind = self._kind(transport)
                channel = Channel(address, self._token, tls=self._tls)
                self._relaying[address, transport] = Sender(kind, self._device, channel), channel
            return self._relaying[address, transport][0]

    def _kind(self, transport: str) -> type[Pair]:
        if transport not in PAIRS:
            raise malformed(f"there is no transport {transport!r} between hosts")
        if transport == "nccl" and (obstacle := nccl.obstacle(self._device)):
            raise Error(Reason.NO_TRANSPORT, f"the worker cannot use nccl: {obstacle}")
        return PAIRS[transport]


class _Bounce:
    """GPU memory for one payload at a time, where the update is staged in host memory, which NCCL cannot reach."""

    def __init__(self, device: torch.device) -> None:
        self.memory: torch.Tensor | None = None
        self._device = device
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrowed(self, size: int, deadline: Deadline) -> Iterator[torch.Tensor]:
        if not self._lock.acquire(timeout=deadline.left()):
            raise Error(Reason.TIMEOUT, "timed out behind other payloads")
        try:
            memory, self.memory = self.memory, None
            if memory is None or len(memory) < size:
                memory = allocate(size, self._device)
            yield memory[:size]
            self.memory = memory  # after a failure the library may still write to it
        finally:
            self._lock.release()
