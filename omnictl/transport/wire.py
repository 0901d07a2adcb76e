"""Frames between two processes of one user on one host: a length, a message and perhaps a file descriptor.

The sockets are abstract, so a killed process leaves nothing behind.
"""

from __future__ import annotations

import os
import secrets
import socket
import struct
import time
import weakref
from typing import TypeVar

from google.protobuf.message import Message

from omnictl.errors import Error, Reason

M = TypeVar("M", bound=Message)

_LENGTH = struct.Struct("<I")
_FRAME_BYTES = 256 << 20
#: How long a peer may stall in the middle of a frame.
_STALL_SECONDS = 20.0

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """Closes the sockets after a fork. A forked data loader would keep a dead trainer's connections open."""
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


def listen() -> tuple[socket.socket, str]:
    listener = socket.socket(socket.AF_UNIX)
    name = f"omnictl-{secrets.token_hex(12)}"
    listener.bind(f"\0{name}")
    listener.listen(128)
    listener.settimeout(None)
    _open.add(listener)
    return listener, name


def accept(listener: socket.socket) -> socket.socket | None:
    """The next connection from this user. None once the listener is shut."""
    while listener.fileno() >= 0:
        try:
            connection, _ = listener.accept()
        except OSError:  # shut, or out of descriptors for now
            time.sleep(0.1)
            continue
        if _is_ours(connection):
            connection.settimeout(_STALL_SECONDS)
            _open.add(connection)
            return connection
        connection.close()
    return None


def connect(name: str) -> socket.socket:
    """Connects to a listener.

    Raises OSError if that is on another host, in another network namespace, or another user's.
    """
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_STALL_SECONDS)
        connection.connect(f"\0{name}")
        if not _is_ours(connection):
            raise PermissionError("it belongs to another user")
    except OSError:
        connection.close()
        raise
    _open.add(connection)
    return connection


def send(connection: socket.socket, message: Message, descriptor: int | None = None) -> None:
    body = message.SerializeToString()
    rest = memoryview(_LENGTH.pack(len(body)) + body)
    if descriptor is not None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
        rest = rest[connection.sendmsg([rest], rights, socket.MSG_NOSIGNAL) :]
    while rest:
        rest = rest[connection.send(rest, socket.MSG_NOSIGNAL) :]


def receive(connection: socket.socket, kind: type[M], *, patient: bool = False) -> tuple[M, int | None] | None:
    """The next message, and its descriptor if it has one.

    None if the peer has hung up. A `patient` caller waits for a frame to begin for as long as the peer lives.
    """
    while True:
        try:
            start, descriptors, _, _ = socket.recv_fds(connection, _LENGTH.size, 1)
            break
        except TimeoutError:
            if not patient:
                raise
        except ConnectionResetError:
            return None
    try:
        if not start:
            return None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        (length,) = _LENGTH.unpack(start + _exactly(connection, _LENGTH.size - len(start)))
        if length > _FRAME_BYTES:
            raise Error(Reason.LIMIT_EXCEEDED, f"a frame of {length:,} bytes is over the limit of {_FRAME_BYTES:,}")
        return kind.FromString(_exactly(connection, length)), descriptors.pop() if descriptors else None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _exactly(connection: socket.socket, count: int) -> bytes:
    parts = []
    while count:
        part = connection.recv(min(count, 1 << 20))
        parts.append(part)
        if not part:
            raise ConnectionResetError("the peer hung up in the middle of a frame")
        count -= len(part)
    return b"".join(parts)


def _is_ours(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()
