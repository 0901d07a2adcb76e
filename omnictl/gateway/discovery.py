"""Where the replicas are: fixed addresses, DNS names and Ray fleets."""

from __future__ import annotations

import functools
import logging
import socket
import threading
from collections.abc import Callable, Sequence

from omnictl import ray
from omnictl.errors import Error, Reason
from omnictl.rpc import address as addresses
from omnictl.rpc.channel import Channel
from omnictl.threads import repeat

_log = logging.getLogger("omnictl")
_DNS = "dns://"
_DNS_SECONDS = 2.0

Finder = Callable[[], Sequence[str]]


class Discovery:
    def __init__(self, targets: Sequence[str], connect: Callable[[str], Channel], closed: threading.Event) -> None:
        self._finders = [_finder(target, closed) for target in targets]
        self._connect, self._closed = connect, closed
        self._channels: dict[str, Channel] = {}
        self._lock = threading.Lock()

    def channels(self) -> list[Channel]:
        """A channel for each address that the targets stand for at this moment."""
        with self._lock:
            if self._closed.is_set():
                raise Error(Reason.UNREACHABLE, "the gateway is shutting down")
            known = self._channels
            found = dict.fromkeys(address for find in self._finders for address in find())
            self._channels = {address: known.get(address) or self._connect(address) for address in found}
            for address in known.keys() - found.keys():
                _log.info("%s has left the fleet", address)
                known[address].close()
            return list(self._channels.values())

    def close(self) -> None:
        with self._lock:
            for channel in self._channels.values():
                channel.close()


def _finder(target: str, stop: threading.Event) -> Finder:
    if fleet := ray.fleet_name(target):
        return functools.partial(ray.addresses, fleet)
    if isinstance(target, str) and target.startswith(_DNS):
        return _DnsName(*addresses.split(target.removeprefix(_DNS).removeprefix("/")), stop)
    fixed = [addresses.check(target)]
    return lambda: fixed


class _DnsName:
    """A finder for a DNS name. It resolves in the background, so that a slow name server delays no update."""

    def __init__(self, host: str, port: int, stop: threading.Event) -> None:
        self._host, self._port = host, port
        self._addresses: list[str] = []
        self._failing = False
        self._resolve()
        repeat("omnictl-dns", _DNS_SECONDS, self._resolve, stop)

    def __call__(self) -> list[str]:
        return self._addresses

    def _resolve(self) -> None:
        try:
            records = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if not self._failing:
                _log.warning("cannot resolve %s (%s); keeping the replicas found before", self._host, error)
            self._failing = True
            return
        # A dual-stack name lists each replica twice.
        family = min(record[0] for record in records)
        self._addresses = sorted(
            {addresses.join(str(record[4][0]), self._port) for record in records if record[0] == family}
        )
        self._failing = False
