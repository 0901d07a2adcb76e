"""A connection to one server: a gateway, a replica or a worker."""

from __future__ import annotations

import abc
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic

import grpc
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2

from omnictl import telemetry
from omnictl.credentials import Tls, check_tls, check_token, read_tls
from omnictl.errors import Error, Reason, as_error
from omnictl.fanout import Call
from omnictl.internal.v1 import member_pb2, peer_pb2, remote_pb2, upload_pb2, worker_pb2
from omnictl.rpc import address as addresses
from omnictl.rpc.status import NotListening, error_of
from omnictl.rpc.stubs import Reply, Request, Rpc
from omnictl.v1 import engine_service_pb2, lora_service_pb2, weight_service_pb2

MESSAGE_BYTES = 256 << 20

_Jobs = queue.SimpleQueue[tuple[Call, tuple[Any, ...]] | None]

_METHODS = {
    method.name: method
    for module in (
        health_pb2,
        engine_service_pb2,
        lora_service_pb2,
        weight_service_pb2,
        member_pb2,
        peer_pb2,
        remote_pb2,
        upload_pb2,
        worker_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

# gRPC's own threads answer pings without the GIL, so a busy peer passes and only a frozen or cut-off one fails.
_OPTIONS = [
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
]


class Connection(abc.ABC):
    """A connection that only the process which opened it may use, and only until it is closed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._pid = os.getpid()
        self._closed = False

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise Error(Reason.FORKED, f"{self.name}: this connection belongs to the parent process; use it there")
        if self._closed:
            raise Error(Reason.WRONG_STATE, f"{self.name}: this connection is closed; connect again")

    def close(self) -> None:
        was_open = not self._closed
        self._closed = True
        if was_open and os.getpid() == self._pid:
            self._release()

    @abc.abstractmethod
    def _release(self) -> None: ...


class Channel(Connection):
    """A `Peer` that is reached over gRPC."""

    def __init__(self, address: str, token: str | None = None, name: str = "", tls: Tls | None = None) -> None:
        check_token(token or "")
        check_tls(tls)
        self.address = addresses.check(address)
        super().__init__(name or address)
        self._tls = tls
        self._channel = _open(address, tls)
        self._token = (("authorization", f"Bearer {token}"),) if token else ()
        self._stubs: dict[str, Any] = {}
        #: The threads that are inside gRPC's Python code, and those that an interrupt has thrown out of it.
        self._inside: set[int] = set()
        #: Earlier gRPC channels, in which an interrupt may have left a lock held.
        self._abandoned: list[grpc.Channel] = []
        #: The job queue of each background thread that is waiting for a call to make.
        self._idle: list[_Jobs] = []

    def call(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> Reply:
        return self._call(method, request.SerializeToString(), seconds, self._metadata())

    def start(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> Call[Reply]:
        """Hands the call to a background thread, which is kept for later calls.

        gRPC's own futures start a thread each time, which takes a millisecond.
        """
        call: Call[Reply] = Call()
        arguments = (method, request.SerializeToString(), seconds, self._metadata())
        try:
            self.check_usable()
            jobs = self._free_thread()
        except (Error, RuntimeError) as exception:  # Python may refuse a new thread at exit.
            return call.settle(error=as_error(exception))
        jobs.put((call, arguments))
        return call

    def stream(self, method: Rpc[Request, Reply], request: Request, seconds: float) -> Stream[Reply]:
        stub, thread = self._enter(method)
        call = stub(request.SerializeToString(), timeout=seconds, metadata=self._metadata())
        self._inside.discard(thread)
        return Stream(call, method, self)

    def _call(self, method: str, data: bytes, seconds: float, metadata: Any) -> Any:
        stub, thread = self._enter(method)
        try:
            reply = stub(data, timeout=seconds, metadata=metadata)
        except (grpc.RpcError, ValueError) as failed:
            self._inside.discard(thread)
            raise self._error_of(failed, method) from None
        self._inside.discard(thread)
        return reply

    def _free_thread(self) -> _Jobs:
        """Returns the job queue of an idle background thread, or of a new one."""
        try:
            return self._idle.pop()
        except IndexError:
            jobs: _Jobs = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(jobs,), name="omnictl-call", daemon=True).start()
            return jobs

    def _work(self, jobs: _Jobs) -> None:
        """The body of a background thread, which makes one call after another."""
        while job := jobs.get():
            call, arguments = job
            reply, error = None, None
            try:
                reply = self._call(*arguments)
            except Exception as exception:
                error = as_error(exception).with_traceback(None)
            self._idle.append(jobs)
            call.settle(reply, error)
            del job, call, arguments, reply, error  # An idle thread must not keep these alive.
            if self._closed:
                self._end_idle_threads()

    def _end_idle_threads(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _release(self) -> None:
        self._end_idle_threads()
        if self._inside:  # Another thread is in a call, or a call was interrupted.
            self._abandoned.append(self._channel)
        else:
            self._channel.close()
        for channel in self._abandoned:  # Closing such a channel may never return.
            with contextlib.suppress(RuntimeError):  # Python may refuse a new thread at exit.
                threading.Thread(target=channel.close, name="omnictl-close", daemon=True).start()

    def _enter(self, method: str) -> tuple[Any, int]:
        """Returns gRPC's stub and the calling thread's id, which the caller takes out of `_inside` after the call.

        Ctrl-C can leave one of gRPC's locks held, and all later calls on that channel would hang. So a thread whose
        last call was interrupted gets a new channel.
        """
        self.check_usable()
        thread = threading.get_ident()
        if thread in self._inside:
            self._abandoned.append(self._reopen())
        stub = self._stubs.get(method) or self._new_stub(method)
        self._inside.add(thread)
        return stub, thread

    def _error_of(self, failed: Exception, method: str) -> Error:
        if isinstance(failed, ValueError):  # This is how gRPC says that another thread has closed the channel.
            return Error(Reason.UNREACHABLE, f"{self.name}: the connection was closed during {method}")
        error = error_of(failed, method, self.name)
        # Until its backoff has passed, gRPC would give later calls this error too, though the server may be back.
        if isinstance(error, NotListening) and not self._inside:
            self._reopen().close()
        return error

    def _reopen(self) -> grpc.Channel:
        """Takes a new gRPC channel, and returns the old one."""
        old, self._channel = self._channel, _open(self.address, self._tls)
        self._stubs = {}
        return old

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        trace = telemetry.carried()
        return (*self._token, ("traceparent", trace)) if trace else self._token

    def _new_stub(self, name: str) -> Any:
        method, stubs = _METHODS[name], self._stubs
        kind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        stubs[name] = kind(
            f"/{method.containing_service.full_name}/{name}",
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )
        return stubs[name]


def _open(address: str, tls: Tls | None) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, _OPTIONS)
    ca, cert, key = read_tls(tls)
    options = [*_OPTIONS, ("grpc.ssl_target_name_override", tls.name)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), options)


class Stream(Generic[Reply]):
    """The replies of a streaming call. Another thread may cancel it."""

    def __init__(self, call: Any, method: str, channel: Channel) -> None:
        self._call, self._method, self._channel = call, method, channel

    def __iter__(self) -> Iterator[Reply]:
        inside, thread = self._channel._inside, threading.get_ident()
        while True:
            inside.add(thread)
            try:
                reply = next(self._call, None)
            except grpc.RpcError as failed:
                inside.discard(thread)
                raise self._channel._error_of(failed, self._method) from None
            inside.discard(thread)
            if reply is None:
                return
            yield reply

    def on_end(self, callback: Callable[[], object]) -> None:
        """Calls `callback` on one of gRPC's threads when the call ends, if every reply has been read."""
        self._call.add_done_callback(lambda _: callback())

    def cancel(self) -> None:
        self._call.cancel()
