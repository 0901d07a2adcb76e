"""Carries a message from the front end to every scheduler, through a second address of the first rank's input socket.

That rank broadcasts it with its requests, so all ranks handle it between the same two steps. Our sockets need no
event loop, which matters because `sglang.Engine` runs its loop only inside `generate`.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import uuid
from pathlib import Path
from typing import Any

import zmq

from omnictl.errors import Error, Reason
from omnictl_sglang import hooks
from omnictl_sglang.compat import SGLANG, RpcReqInput, sock_send

#: How soon a call notices that the engine is shutting down.
POLL_MS = 200
NOT_RUNNING = (
    "this Engine cannot reach its schedulers; attach to one that is running, on node 0, in the process that built it"
)


class Channel:
    def __init__(self, port_args: Any) -> None:
        inbox = self._inbox = hooks.inbox(port_args)
        _require_listener(inbox)
        self._outbox = f"{inbox}-{uuid.uuid4().hex[:8]}"  # No reply to an earlier replica arrives here.
        self._requests, self._replies = map(zmq.Context.instance().socket, (zmq.PUSH, zmq.PULL))
        self._replies.bind(self._outbox)
        self._requests.connect(inbox)
        self._lock = threading.Lock()
        self._answered = self._closed = False

    def call(self, action: str, **arguments: Any) -> str:
        """Runs a method of `Rank` on all ranks, for as long as that takes, and returns the first rank's result."""
        request = RpcReqInput(rid=self._outbox, method=hooks.METHOD, parameters={"action": action, **arguments})
        with self._lock:
            self._wait(self._requests, zmq.POLLOUT)
            sock_send(self._requests, request)
            self._wait(self._replies, zmq.POLLIN)
            reason, message = (part.decode() for part in self._replies.recv_multipart())
            self._answered = True
        if reason:
            raise Error(Reason[reason], message)
        return message

    def close(self) -> None:
        self._closed = True
        with self._lock:
            self._requests.close(linger=0)
            self._replies.close(linger=0)
        Path(self._outbox.removeprefix("ipc://")).unlink(missing_ok=True)

    def _wait(self, end: zmq.Socket, event: int) -> None:
        while not self._closed:
            if end.poll(POLL_MS, event):
                return
            if not self._answered:  # Later the replica watches the schedulers.
                _require_listener(self._inbox)
        raise Error(Reason.WORKER_LOST, "the engine is shutting down")


def send_reply(outbox: str, reason: str, message: str) -> None:
    """For the first scheduler. `reason` is empty for a success."""
    with contextlib.suppress(zmq.ZMQError):  # The replica has gone, and an exception would end the engine.
        _connected_to(outbox).send_multipart([reason.encode(), message.encode(errors="replace")], zmq.NOBLOCK)


@functools.lru_cache(1)
def _connected_to(outbox: str) -> zmq.Socket:
    replies = zmq.Context.instance().socket(zmq.PUSH)
    replies.linger = 0
    replies.connect(outbox)
    return replies


def _require_listener(inbox: str) -> None:
    """ZeroMQ would wait for one for ever."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(inbox.removeprefix("ipc://"))
        except ConnectionRefusedError:
            raise Error(Reason.WRONG_STATE, NOT_RUNNING) from None
        except FileNotFoundError:
            raise Error(
                Reason.ENGINE_FAILED,
                "SGLang's schedulers did not load the plugin 'omnictl'. If SGLANG_PLUGINS is set, add omnictl to it "
                "and start the engine again. If not, install omnictl on every node, and look for the plugin's error "
                f"in SGLang's log; it supports SGLang {SGLANG.versions}",
            ) from None
