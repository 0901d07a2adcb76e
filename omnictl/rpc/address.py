"""Addresses: HOST:PORT, [IPv6]:PORT or unix:PATH."""

from __future__ import annotations

import ipaddress
import re
import socket

from omnictl.errors import Error, Reason

WILDCARDS = ("0.0.0.0", "::")
_SOCKET_PATH_BYTES = 107


def unix_path(address: str) -> str | None:
    if not address.startswith("unix:"):
        return None
    path = address.removeprefix("unix:").removeprefix("//")
    if not 0 < len(path.encode()) <= _SOCKET_PATH_BYTES:
        raise Error(Reason.INVALID_ARGUMENT, f"{address}: a socket's path must have 1 to {_SOCKET_PATH_BYTES} bytes")
    return path


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if "," in host:
        raise Error(Reason.INVALID_ARGUMENT, f"{address!r} is several addresses; pass each as its own argument")
    named = bracketed or re.fullmatch(r"[^\s/:\[\]]+", host)
    if not (named and re.fullmatch(r"[0-9]{1,5}", port) and int(port) <= 65535):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"{address!r} is not an address; write HOST:PORT, [IPv6]:PORT or unix:PATH, with omnictl's port "
            "(7700 by default) and not the engine's HTTP port",
        )
    return host.strip("[]"), int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check(address: object) -> str:
    if not isinstance(address, str):
        raise Error(Reason.INVALID_ARGUMENT, f'an address is one string, such as "127.0.0.1:7700", not {address!r}')
    if unix_path(address) is None:
        split(address)
    return address


def is_local(address: str) -> bool:
    """Whether only this host can reach it."""
    if unix_path(address) is not None:
        return True
    host, _ = split(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reachable(address: str) -> str:
    """What to call a server that listens on `address`, which may be a wildcard."""
    if unix_path(address) is not None:
        return address
    host, port = split(address)
    return join(socket.gethostname(), port) if host in WILDCARDS else address


def facing(address: str) -> str:
    """A free port on the interface through which this process reaches `address`."""
    if is_local(address):
        return "127.0.0.1:0"
    family, kind, _, _, peer = socket.getaddrinfo(*split(address), type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(peer)  # only looks up the route; nothing is sent
        return join(route.getsockname()[0], 0)


def own_host(address: str) -> str:
    """This process's IP address, as a server on `address` sees it."""
    return split(facing(address))[0]
