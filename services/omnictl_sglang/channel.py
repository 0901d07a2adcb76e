"""Carries a message from the front end to every scheduler, through a second address of the first rank's input socket.

That rank broadcasts it with its requests, so all ranks handle it between the same two steps, also with dp-attention.
With plain data parallelism each copy of the model has a first rank of its own. Our sockets need no event loop, which
matters because `sglang.Engine` runs its loop only inside `generate`.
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

from omnictl.shim.errors import Error, Reason
from omnictl.shim.replies import Reply, values_of
from omnictl_sglang.compat import SGLANG, RpcReqInput, sock_send
from omnictl_sglang.inbox import METHOD, inbox

#: How soon a call notices that the engine is shutting down.
POLL_MS = 200
NOT_RUNNING = (
    "this Engine cannot reach its schedulers; attach to one that is running, on node 0, in the process that built it"
)


class Channel:
    """The front end's sockets: one to the first rank of each data-parallel copy, and one for their replies."""

    def __init__(self, port_args: Any, copies: int) -> None:
        self._inboxes = [inbox(port_args, copy) for copy in range(copies)]
        self._require_listeners()
        self._outbox = f"{self._inboxes[0]}-{uuid.uuid4().hex[:8]}"  # No reply to an earlier replica arrives here.
        self._replies = zmq.Context.instance().socket(zmq.PULL)
        self._replies.bind(self._outbox)
        self._requests = list(map(_connect, self._inboxes))
        self._lock = threading.Lock()
        self._answered = self._closed = False

    def call(self, action: str, **arguments: Any) -> list[str]:
        """Runs a method of `Rank` on all ranks, however long it takes. Returns the result of each copy's first rank."""
        request = RpcReqInput(rid=self._outbox, method=METHOD, parameters={"action": action, **arguments})
        replies = []
        with self._lock:
            for requests in self._requests:
                self._wait(requests, zmq.POLLOUT)
                sock_send(requests, request)
            for _ in self._requests:
                self._wait(self._replies, zmq.POLLIN)
                replies.append([part.decode() for part in self._replies.recv_multipart()])
            self._answered = True
        return values_of(replies)

    def close(self) -> None:
        self._closed = True
        with self._lock:
            for end in (*self._requests, self._replies):
                end.close(linger=0)
        Path(self._outbox.removeprefix("ipc://")).unlink(missing_ok=True)

    def _wait(self, end: zmq.Socket, event: int) -> None:
        while not self._closed:
            if end.poll(POLL_MS, event):
                return
            if not self._answered:  # Later the replica watches the schedulers.
                self._require_listeners()
        raise Error(Reason.WORKER_LOST, "the engine is shutting down")

    def _require_listeners(self) -> None:
        for address in self._inboxes:
            _require_listener(address)


def send_reply(outbox: str, reply: Reply) -> None:
    """Sends a first rank's reply to the front end."""
    with contextlib.suppress(zmq.ZMQError):  # The replica has gone, and an exception would end the engine.
        _connected_to(outbox).send_multipart([part.encode(errors="replace") for part in reply], zmq.NOBLOCK)


def _connect(address: str) -> zmq.Socket:
    end = zmq.Context.instance().socket(zmq.PUSH)
    end.linger = 0
    end.connect(address)
    return end


_connected_to = functools.lru_cache(1)(_connect)


def _require_listener(address: str) -> None:
    """Raises if no scheduler listens at `address`. ZeroMQ would wait for one for ever."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(address.removeprefix("ipc://"))
        except ConnectionRefusedError:
            raise Error(Reason.WRONG_STATE, NOT_RUNNING) from None
        except FileNotFoundError:
            raise Error(
                Reason.ENGINE_FAILED,
                "SGLang's schedulers did not load the plugin 'omnictl'. If SGLANG_PLUGINS is set, add omnictl to it "
                "and start the engine again. If not, install omnictl on every node, and look for the plugin's error "
                f"in SGLang's log; it supports SGLang {SGLANG.versions}",
            ) from None
