"""Addresses: HOST:PORT, [IPv6]:PORT or unix:PATH."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from omnictl.errors import Error, Reason

WILDCARDS = ("0.0.0.0", "::")
_SOCKET_PATH_BYTES = 107
_SIOCGIFADDR = 0x8915


def unix_path(address: str) -> str | None:
    """The path of a unix socket's address. None for any other address."""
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
    """Whether only this host can reach `address`."""
    if unix_path(address) is not None:
        return True
    host, _ = split(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def reachable(address: str) -> str:
    """The address by which to reach a server that listens on `address`, which may be a wildcard."""
    if unix_path(address) is not None:
        return address
    host, port = split(address)
    return join(socket.gethostname(), port) if host in WILDCARDS else address


def for_other_hosts(address: str) -> str:
    """Puts an IP address in place of this host's own name, which other hosts may not know, or may take for loopback."""
    if unix_path(address) is not None or split(address)[0] != socket.gethostname():
        return address
    candidates = (join(host, split(address)[1]) for host in _own_addresses())
    return next((candidate for candidate in candidates if not is_local(candidate)), address)


def _own_addresses() -> Iterator[str]:
    """This host's IP addresses: those of its name first, then the default route's interface, then the others."""
    with contextlib.suppress(OSError):
        named = [str(found[4][0]) for found in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)]
        yield from (host for host in named if not ipaddress.ip_address(host.partition("%")[0]).is_link_local)
    routes = [line.split() for line in Path("/proc/self/net/route").read_text().splitlines()[1:]]
    for interface, *_ in sorted(routes, key=lambda route: route[1] != "00000000"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            yield socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))[20:24])


def facing(address: str) -> str:
    """An address to listen on: any free port of the interface through which this process reaches `address`."""
    if is_local(address):
        return "127.0.0.1:0"
    family, kind, _, _, peer = socket.getaddrinfo(*split(address), type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(peer)  # only looks up the route; nothing is sent
        return join(route.getsockname()[0], 0)


def own_host(address: str) -> str:
    """This process's IP address, as a server on `address` sees it."""
    return split(facing(address))[0]
