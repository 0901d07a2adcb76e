"""Checks that a server may and can listen on an address. A command checks before it spends minutes loading a model."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import stat
from typing import Any

from omnictl.errors import Error, Reason, as_error, out_of_descriptors
from omnictl.rpc import address as addresses


def check_guarded(listen: str, guarded: bool) -> None:
    """Refuses an address that other hosts can reach, unless it is `guarded`.

    `guarded` says that callers need a token or a certificate, or that the user has waived both.
    """
    if not (addresses.is_local(addresses.check(listen)) or guarded):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"other hosts can reach {listen}, so it needs a token or mutual TLS: set OMNICTL_TOKEN, "
            "or pass --tls-ca, --tls-cert and --tls-key, or pass --insecure",
        )


def check_free(listen: str) -> None:
    """Refuses an address that cannot be bound, and says why.

    gRPC would not say why it cannot bind, and would take over a live unix socket without a word.
    """
    path = addresses.unix_path(addresses.check(listen))
    try:
        obstacle = _port_obstacle(*addresses.split(listen)) if path is None else _path_obstacle(path)
    except OSError as error:
        raise as_error(error, Reason.INVALID_ARGUMENT) from None
    if obstacle:
        raise cannot_listen(listen, obstacle)


def cannot_listen(listen: str, obstacle: str) -> Error:
    return Error(Reason.INVALID_ARGUMENT, f"cannot listen on {listen}: {obstacle}")


def _path_obstacle(path: str) -> str:
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        return "its folder does not exist, or cannot be written to; choose another path"
    if not os.path.lexists(path):
        return ""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        taken = not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) == 0
    return "it is in use; choose another path" if taken else ""


def _port_obstacle(host: str, port: int) -> str:
    """Why the port cannot be bound. Empty if it can.

    A name may have several addresses. One that binds will do, unless another server holds one of the others.
    """
    try:
        failures = [_try_bind(family, socket_address) for family, socket_address in _socket_addresses(host, port)]
    except (OSError, UnicodeError):
        failures = [errno.EADDRNOTAVAIL]
    if errno.EMFILE in failures or errno.ENFILE in failures:
        raise out_of_descriptors()
    if errno.EADDRINUSE in failures:
        return "it is in use; stop the server that has it, or choose another port (0 picks a free one)"
    if 0 in failures:
        return ""
    if errno.EACCES in failures:
        return "this user may not open that port; choose one above 1023"
    return f"{host} is not an address of this host; use 127.0.0.1, or 0.0.0.0 for every interface"


def _socket_addresses(host: str, port: int) -> list[tuple[int, Any]]:
    if host in addresses.WILDCARDS:  # for either, gRPC takes the families that the host has
        return [(socket.AF_INET, ("0.0.0.0", port)), (socket.AF_INET6, ("::", port))]
    try:
        if ipaddress.ip_address(host).version == 4:
            return [(socket.AF_INET, (host, port))]
    except ValueError:
        pass
    return [
        (family, socket_address)
        for family, *_, socket_address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    ]


def _try_bind(family: int, socket_address: Any) -> int:
    """Returns the error number, or 0 if the address can be bound."""
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as gRPC does, for a quick restart
            probe.bind(socket_address)
    except OSError as error:
        return error.errno or errno.EINVAL
    return 0
