"""A connection to one server, of any level."""

from __future__ import annotations

import abc
import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import grpc
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2

from omnictl import telemetry
from omnictl.credentials import Tls, check_tls, check_token, read_tls
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import member_pb2, remote_pb2, worker_pb2
from omnictl.rpc import address as addresses
from omnictl.rpc.status import error_of
from omnictl.v1 import engine_service_pb2, lora_service_pb2, weight_service_pb2

MESSAGE_BYTES = 256 << 20

_METHODS = {
    method.name: method
    for module in (
        health_pb2,
        engine_service_pb2,
        lora_service_pb2,
        weight_service_pb2,
        member_pb2,
        remote_pb2,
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
    """Of use only to the process that opened it, and until it is closed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._pid, self._closed = os.getpid(), False

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise Error(Reason.FORKED, f"{self.name}: this connection belongs to the parent process; use it there")
        if self._closed:
            raise Error(Reason.WRONG_STATE, f"{self.name}: this connection is closed; connect again")

    def close(self) -> None:
        was_open, self._closed = not self._closed, True
        if was_open and os.getpid() == self._pid:
            self._release()

    @abc.abstractmethod
    def _release(self) -> None: ...


class Channel(Connection):
    def __init__(self, address: str, token: str | None = None, name: str = "", tls: Tls | None = None) -> None:
        check_token(token or "")
        check_tls(tls)
        self.address = addresses.check(address)
        super().__init__(name or address)
        self._channel = _open(address, tls)
        self._token = (("authorization", f"Bearer {token}"),) if token else ()
        self._stubs: dict[str, Any] = {}

    def call(self, method: str, request: Any, seconds: float) -> Any:
        try:
            return self._stub(method)(request, timeout=seconds, metadata=self._metadata())
        except grpc.RpcError as failed:
            raise error_of(failed, method, self.name) from None

    def start(self, method: str, request: Any, seconds: float) -> Future[Any]:
        future: Future[Any] = Future()

        def settle(call: Any) -> None:
            if call.code() == grpc.StatusCode.OK:
                future.set_result(call.result())
            else:
                future.set_exception(error_of(call, method, self.name))

        try:
            self._stub(method).future(request, timeout=seconds, metadata=self._metadata()).add_done_callback(settle)
        except Error as error:
            future.set_exception(error)
        return future

    def stream(self, method: str, request: Any, seconds: float) -> Stream:
        return Stream(self._stub(method)(request, timeout=seconds, metadata=self._metadata()), method, self.name)

    def _release(self) -> None:
        self._channel.close()

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        trace = telemetry.carried()
        return (*self._token, ("traceparent", trace)) if trace else self._token

    def _stub(self, name: str) -> Any:
        self.check_usable()
        if name not in self._stubs:
            method = _METHODS[name]
            kind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
            self._stubs[name] = kind(
                f"/{method.containing_service.full_name}/{name}",
                request_serializer=lambda message: message.SerializeToString(),
                response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
            )
        return self._stubs[name]


def _open(address: str, tls: Tls | None) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, _OPTIONS)
    ca, cert, key = read_tls(tls)
    options = [*_OPTIONS, ("grpc.ssl_target_name_override", tls.name)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), options)


class Stream:
    """The replies of a streaming call. Another thread may cancel it."""

    def __init__(self, call: Any, method: str, peer: str) -> None:
        self._call, self._method, self._peer = call, method, peer

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._call
        except grpc.RpcError as failed:
            raise error_of(failed, self._method, self._peer) from None

    def cancel(self) -> None:
        self._call.cancel()
