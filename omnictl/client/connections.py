"""The servers that a client talks to, what they last said, and what they still have to hear."""

from __future__ import annotations

import importlib.metadata
import threading
from collections.abc import Sequence

from omnictl import ray
from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Peer, call_each
from omnictl.rpc.address import check
from omnictl.rpc.channel import Channel
from omnictl.threads import repeat
from omnictl.transaction import LEASE_SECONDS, Transaction
from omnictl.v1.engine_service_pb2 import GetStatusRequest, ReplicaStatus
from omnictl.v1.weight_service_pb2 import AbortUpdateRequest

_TELL_SECONDS = 10.0


class Connections:
    def __init__(self, addresses: Sequence[str], token: str | None, tls: Tls | None) -> None:
        self.token, self.tls = token, tls
        checked = [address if ray.fleet_name(address) else check(address) for address in addresses]
        self._channels = [_open(address, token, tls) for address in dict.fromkeys(checked)]
        #: Whether any of them is a gateway.
        self.gateway = False
        #: As of the last `refresh`. Clear `replicas` when it may be out of date.
        self.replicas: dict[Peer, list[ReplicaStatus]] = {}
        self.absent: dict[Peer, Error] = {}
        #: The update whose lease is being renewed.
        self.active: Transaction | None = None
        self._missed: dict[Peer, dict[tuple[str, str], AbortUpdateRequest]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._keeping = False

    def channels(self) -> list[Channel]:
        for channel in self._channels[:1]:
            channel.check_usable()
        return self._channels

    def refresh(self, deadline: Deadline) -> None:
        """A replica that has missed an update must know so before it takes another, which may be partial."""
        untold = self._tell_missed(deadline)
        peers = [peer for peer in self.channels() if peer not in untold]
        replies, errors = call_each(peers, "GetStatus", GetStatusRequest(), deadline)
        self.absent, self.replicas = untold | errors, {peer: list(it.replicas) for peer, it in replies.items()}
        self.gateway |= any(it.gateway for it in replies.values())
        for peer, statuses in list(self.replicas.items()):
            if statuses and not any(it.started for it in statuses):
                cause = f"{peer.name}: {statuses[0].not_ready}; call wait_ready() first"
                self.absent[peer] = Error(Reason.NOT_READY, cause)
                del self.replicas[peer]
        seen: dict[str, Peer] = {}
        for peer, statuses in self.replicas.items():
            for incarnation in filter(None, (status.header.incarnation for status in statuses)):
                if (first := seen.setdefault(incarnation, peer)) is not peer:
                    self.replicas = {}
                    raise Error(Reason.INVALID_ARGUMENT, f"{first.name} and {peer.name} are one replica; give it once")

    def stale(self) -> bool:
        return bool(self.absent or self._missed) or self.replicas.keys() != set(self.channels())

    def begin(self, transaction: Transaction) -> None:
        self.active = transaction
        if not self._keeping:
            self._keeping = True
            repeat("omnictl-lease", LEASE_SECONDS / 5, self._renew, self._closed)
            repeat("omnictl-missed", 0.5, self._keep_telling, self._closed)

    def end(self, transaction: Transaction) -> None:
        self.active = None
        if transaction.errors or transaction.dropped:
            self.replicas = {}
        with self._lock:
            for peer, request in transaction.missed.items():
                pending, key = self._missed.setdefault(peer, {}), (request.missed.lora.name, request.missed.component)
                if key in pending:  # it has missed several, so doubt the whole component
                    request = AbortUpdateRequest.FromString(request.SerializeToString())
                    request.missed.ClearField("transfer")
                pending[key] = request

    def close(self) -> None:
        self._closed.set()
        for channel in self._channels:
            channel.close()

    def _renew(self) -> None:
        if transaction := self.active:
            transaction.renew()

    def _keep_telling(self) -> None:
        self._tell_missed(Deadline(_TELL_SECONDS))

    def _tell_missed(self, deadline: Deadline) -> dict[Peer, Error]:
        with self._lock:
            due = [(peer, *it) for peer, pending in self._missed.items() for it in pending.items()]
        seconds = deadline.left(_TELL_SECONDS)
        calls = [(peer, key, request, peer.start("AbortUpdate", request, seconds)) for peer, key, request in due]
        errors = {}
        for peer, key, request, call in calls:
            if isinstance(error := call.exception(), Error):
                errors[peer] = error
                continue
            with self._lock:
                if (pending := self._missed.get(peer, {})).get(key) is request:
                    del pending[key]
                    if not pending:
                        del self._missed[peer]
        return errors


def _open(address: str, token: str | None, tls: Tls | None) -> Channel:
    """A Ray fleet's members come and go, so it gets a gateway, inside this process."""
    if ray.fleet_name(address) is None:
        return Channel(address, token, tls=tls)
    [entry] = importlib.metadata.entry_points(group="omnictl.gateways", name="gateway")
    return entry.load().embed(address, token, tls)
