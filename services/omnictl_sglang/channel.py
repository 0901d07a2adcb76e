"""Carries a message from the front end to every scheduler, over SGLang's RPC socket.

The first rank broadcasts it with its requests, so all ranks handle it between the same two steps. The socket needs
no event loop, which matters because `sglang.Engine` runs its loop only inside `generate`.
"""

from __future__ import annotations

import threading
import uuid
from typing import Any

import zmq
from sglang.srt.managers.io_struct import RpcReqInput, sock_recv, sock_send

from omnictl.errors import Error, Reason
from omnictl_sglang import hooks

#: How soon a call notices that the engine is shutting down.
POLL_MS = 200


class Channel:
    def __init__(self, socket: zmq.Socket) -> None:
        #: Whoever else uses the socket must hold this.
        self.lock = threading.Lock()
        self._socket = socket
        self._closed = False

    def call(self, action: str, **arguments: Any) -> str:
        """Runs a method of `Rank` on all ranks, for as long as that takes, and returns the first rank's result."""
        request = RpcReqInput(rid=uuid.uuid4().hex, method=hooks.METHOD, parameters={"action": action, **arguments})
        with self.lock:
            self._wait(zmq.POLLOUT)
            sock_send(self._socket, request)
            while True:
                self._wait(zmq.POLLIN)
                reply = sock_recv(self._socket)
                if reply.rid in (request.rid, None):  # Any other answers an earlier replica.
                    break
        if reply.rid is None:
            raise Error(
                Reason.ENGINE_FAILED,
                "SGLang's schedulers did not load the plugin 'omnictl'. If SGLANG_PLUGINS is set, add omnictl to it "
                "and start the engine again. If not, install omnictl on every node, and look for the plugin's error "
                f"in SGLang's log; it supports SGLang {hooks.VERSIONS}",
            )
        if not reply.success:
            reason, _, message = reply.message.partition(" ")
            raise Error(Reason[reason], message)
        return reply.message

    def close(self) -> None:
        """Returns once no call uses the socket."""
        self._closed = True
        with self.lock:
            pass

    def _wait(self, event: int) -> None:
        while not self._closed:
            if self._socket.poll(POLL_MS, event):
                return
        raise Error(Reason.WORKER_LOST, "the engine is shutting down")
