"""A gRPC server with health and reflection. By default, only this host can reach it."""

from __future__ import annotations

import contextlib
import functools
import hmac
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from grpc_health.v1 import health_pb2

from omnictl import telemetry
from omnictl.credentials import Tls, check_token, read_tls
from omnictl.deadline import DEFAULT_SECONDS, LONGEST_SECONDS, Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.rpc import address as addresses
from omnictl.rpc import reflection
from omnictl.rpc.channel import MESSAGE_BYTES
from omnictl.rpc.listening import cannot_listen, check_free, check_guarded
from omnictl.rpc.status import fail
from omnictl.threads import DaemonPool
from omnictl.v1 import engine_service_pb2, lora_service_pb2, weight_service_pb2

PUBLIC_SERVICES = [
    service
    for module in (weight_service_pb2, lora_service_pb2, engine_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
#: The limit is for each method, so that calls which wait cannot crowd out those that would end the wait.
CONCURRENT_CALLS = 256
HEALTH_WATCHES = 16
#: The methods with a limit of their own. Every rank of a trainer may list the weights at once.
_MOST_CALLS = {"Watch": HEALTH_WATCHES, "DescribeWeights": 4096}

_log = logging.getLogger("omnictl")
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
# These RPCs get no trace span. They are frequent, and would bury the updates.
_UNTRACED = {
    "Align",
    "Check",
    "GetStatus",
    "GetUpdate",
    "ListLoras",
    "ListUpdates",
    "ReportFailure",
    "RenewLease",
    "Collect",
    "Drop",
    "Join",
    "Stop",
    "Receive",
    "Relay",
    "NamePeers",
    "SendShards",
    "PostFrames",
    "PutChunk",
}
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Ends the streams of a caller that is frozen or cut off, and with them what they hold.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.ping_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default gRPC cancels calls at random once 1,000 wait for Python to take them, and any that waits 30 seconds.
    ("grpc.server.max_pending_requests", 8192),
    ("grpc.server.max_pending_requests_hard_limit", 8192),
    ("grpc.server_max_unrequested_time_in_server", int(DEFAULT_SECONDS)),
]


class OnEnd(NamedTuple):
    """What a streaming handler yields first if it waits long.

    The callback wakes it when the call ends, and must not block.
    """

    callback: Callable[[], object]


class _CallPool(DaemonPool):
    """Leaves a call unanswered if Python refuses it a thread. Raising would end the thread that runs the server."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError as refusal:
            if threading.main_thread().is_alive():  # At exit, the server is about to stop anyway.
                _log.warning("omnictl dropped a call: %s", refusal)
            dropped: Future[Any] = Future()
            dropped.set_exception(refusal)
            return dropped


class Server:
    """Binds its address at once, and serves from `start` on.

    A handler is a method that is named like its RPC, and takes the request and a `Deadline`. For a stream of requests,
    it takes an iterator. For a stream of replies it yields them, and yields None now and then while it waits, so that
    the call can be ended.
    """

    def __init__(
        self, listen: str, token: str | None, insecure: bool, tls: Tls | None = None, health_listen: str | None = None
    ) -> None:
        check_token(token or "")
        check_guarded(listen, bool(token or tls or insecure))
        check_free(listen)
        self._pool = _CallPool(sys.maxsize, "omnictl-rpc")  # each method's own limit bounds it
        # Health needs no token, so it has threads of its own and cannot use up the others'.
        self._health_pool = _CallPool(2 * HEALTH_WATCHES, "omnictl-health")
        self._stopping = threading.Event()
        self._server = grpc.server(self._pool, interceptors=[_TokenCheck(token)] if token else [], options=_OPTIONS)
        self.address = self._bind(listen, tls)
        #: A second server, without credentials, that answers only health probes.
        self._probes: Server | None = None
        if health_listen:
            try:
                self._probes = Server(health_listen, None, insecure=True)
            except Error:
                self._server.start()  # only a server that has started gives its port back
                self.stop(0)
                raise

    def start(self, handlers: object, services: Sequence[ServiceDescriptor], healthy: Callable[[str], bool]) -> None:
        """Serves `services` with the methods of `handlers`. `healthy` is asked about "" (readiness) or "liveness"."""
        for service in services:
            self.add(service, handlers)
        health = _Health(healthy, self._stopping, [service.full_name for service in services])
        self.add(_HEALTH, health)
        if self._probes:
            self._probes.add(_HEALTH, health)
            self._probes._server.start()
        listed = [service.full_name for service in (*services, _HEALTH) if ".internal." not in service.full_name]
        reflection.enable(listed, self._server)
        self._server.start()

    def stop(self, grace: float = 2.0) -> None:
        """Lets running calls finish for `grace` seconds."""
        self._stopping.set()
        try:
            self._server.stop(grace).wait(grace + 1)
        except RuntimeError:  # gRPC times the grace on a new thread, which Python may refuse at exit.
            self._server.wait_for_termination(grace)
            self._server.stop(None)
        self._pool.shutdown()
        self._health_pool.shutdown()
        if self._probes:
            self._probes.stop(0)

    def _bind(self, listen: str, tls: Tls | None) -> str:
        path = addresses.unix_path(listen)
        try:
            if tls is None:
                port = self._server.add_insecure_port(listen)
            else:
                ca, cert, key = read_tls(tls)
                port = self._server.add_secure_port(listen, grpc.ssl_server_credentials([(key, cert)], ca, True))
        except RuntimeError:
            raise cannot_listen(listen, "gRPC could not bind it; choose another address") from None
        if path is None:
            return addresses.reachable(addresses.join(addresses.split(listen)[0], port))
        os.chmod(path, 0o600)
        return f"unix:{os.path.abspath(path)}"

    def add(self, service: ServiceDescriptor, handlers: object, most_calls: int | None = None) -> None:
        most_calls = most_calls or CONCURRENT_CALLS
        methods = [method for method in service.methods if hasattr(handlers, method.name)]
        table = {method.name: self._wrap(method, getattr(handlers, method.name), most_calls) for method in methods}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, table)])

    def _wrap(self, method: MethodDescriptor, handler: Callable[[Any, Deadline], Any], most_calls: int) -> Any:
        """Turns one of our handlers into one of gRPC's."""
        most = _MOST_CALLS.get(method.name, most_calls)
        answering = functools.partial(self._answering, method.name, threading.Semaphore(most), most)

        def unary(request: Any, context: Any) -> Any:
            with answering(context) as deadline, self._traced(method.name, context):
                return handler(request, deadline) if deadline else None

        def streaming(request: Any, context: Any) -> Iterator[Any]:
            with answering(context) as deadline:
                for reply in handler(request, deadline) if deadline else ():
                    if isinstance(reply, OnEnd):
                        if not context.add_callback(reply.callback):
                            return
                    elif reply is not None:
                        yield reply
                    elif not context.is_active() or self._stopping.is_set():
                        return

        def receiving(requests: Iterator[Any], context: Any) -> Any:
            with answering(context) as deadline, self._traced(method.name, context):
                return handler(_until(deadline, requests, context), deadline) if deadline else None

        def serialize(reply: Any) -> bytes:
            return b"" if reply is None else reply.SerializeToString()

        if method.containing_service is _HEALTH:
            for behaviour in (unary, streaming):
                vars(behaviour)["experimental_thread_pool"] = self._health_pool
        parse = message_factory.GetMessageClass(method.input_type).FromString
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming, parse, serialize)
        if method.client_streaming:
            return grpc.stream_unary_rpc_method_handler(receiving, parse, serialize)
        return grpc.unary_unary_rpc_method_handler(unary, parse, serialize)

    def _traced(self, name: str, context: Any) -> contextlib.AbstractContextManager[None]:
        if name in _UNTRACED:
            return contextlib.nullcontext()
        return telemetry.served(name, dict(context.invocation_metadata()).get("traceparent", ""), server=self.address)

    @contextlib.contextmanager
    def _answering(self, name: str, slots: threading.Semaphore, most: int, context: Any) -> Iterator[Deadline | None]:
        """Gives the call's deadline, or None if too many calls are open. An exception becomes the call's status."""
        if not slots.acquire(blocking=False):
            fail(context, Error(Reason.LIMIT_EXCEEDED, f"{most} {name} calls are open already; retry later"))
            yield None
            return
        seconds = context.time_remaining()
        if seconds is None or seconds > 2 * LONGEST_SECONDS:  # how gRPC says "no deadline"
            seconds = DEFAULT_SECONDS
        try:
            yield Deadline(seconds).sooner()
        except Exception as exception:
            if not isinstance(exception, Error):
                _log.exception("%s failed", name)
            fail(context, as_error(exception))
        finally:
            slots.release()


def _until(deadline: Deadline, requests: Iterator[Any], context: Any) -> Iterator[Any]:
    """Yields the requests, and cancels the call at the deadline.

    gRPC would wait for ever for the next message of a caller that has set no deadline.
    """
    timer = threading.Timer(deadline.left(), context.cancel)
    timer.daemon = True
    timer.start()
    context.add_callback(timer.cancel)
    try:
        yield from requests
    except grpc.RpcError:
        raise Error(Reason.ABORTED, "the caller's stream has broken off") from None


class _TokenCheck(grpc.ServerInterceptor):
    """Refuses every call that lacks the token, except for health checks."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "").encode()
        if hmac.compare_digest(given, self._expected) or handler_call_details.method.startswith("/grpc.health.v1."):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    def _refuse(_requests: Any, context: Any) -> Iterator[Any]:
        fail(context, Error(Reason.UNAUTHENTICATED, "the token is missing or wrong; set OMNICTL_TOKEN to the server's"))
        return iter(())


class _Health:
    """The health service. It asks `healthy` at each call, whereas the stock servicer holds a copy that can lag."""

    def __init__(self, healthy: Callable[[str], bool], stopping: threading.Event, services: Sequence[str]) -> None:
        self._healthy, self._stopping = healthy, stopping
        self._aspects = {"": "", "liveness": "liveness"} | dict.fromkeys(services, "liveness")

    def Check(self, request: Any, _deadline: Deadline) -> Any:
        if request.service not in self._aspects:
            raise Error(Reason.UNKNOWN_METHOD, 'health is reported for "" (readiness) and "liveness"')
        return self._status(request.service)

    def Watch(self, request: Any, _deadline: Deadline) -> Iterator[Any]:
        last = None
        while True:
            now = self._status(request.service)
            yield now if now != last else None
            last = now
            self._stopping.wait(0.1)

    def _status(self, service: str) -> Any:
        if service not in self._aspects:
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        good = not self._stopping.is_set() and self._healthy(self._aspects[service])
        return health_pb2.HealthCheckResponse(status="SERVING" if good else "NOT_SERVING")
