"""The replica server, as a shim starts it."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Sequence

from omnictl import ray, telemetry, values
from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.internal.v1 import member_pb2, peer_pb2, upload_pb2, worker_pb2
from omnictl.replica.engine_write import EngineWrite
from omnictl.replica.machine import Machine
from omnictl.replica.peers import Peers
from omnictl.replica.ranks import Ranks
from omnictl.replica.service import Service
from omnictl.replica.state import State
from omnictl.rpc.address import is_local
from omnictl.rpc.channel import Channel
from omnictl.rpc.server import PUBLIC_SERVICES, Server
from omnictl.settings import Settings
from omnictl.shim.engine import Engine
from omnictl.shutdown import close_at_exit
from omnictl.threads import DaemonPool, repeat
from omnictl.v1.engine_service_pb2 import ReplicaStatus, SleepRequest

_log = logging.getLogger("omnictl")
_TICK_SECONDS = 0.5
# An engine outlives a replica that is closed, and its caches would answer for an adapter id that came again.
_serials = itertools.count(1)


class Replica:
    """Serves omnictl.v1 for one engine. The shim passes every request through `gate`."""

    def __init__(self, engine: Engine, settings: Settings, *, wait: bool = True) -> None:
        """Returns once the workers have started.

        With `wait=False` it returns at once, and is not ready until they have.
        """
        if Settings.from_env():
            telemetry.show_log()
        if fleet := ray.fleet_name(settings.listen):
            settings = dataclasses.replace(settings, listen=ray.node_address())
        self._registration: ray.Registration | None = None
        self._server = Server(settings.listen, settings.token, settings.insecure, settings.tls, settings.health_listen)
        self.address = self._server.address
        state = State(self.address, secrets.token_hex(8), time.monotonic, _serials, settings.wait_for_weights)
        if settings.wait_for_gateway:
            state.faults["gateway"] = "it waits for a gateway to compare it with the fleet"
        ranks = Ranks(
            engine, secrets.token_hex(16), lambda address, name: Channel(address, settings.token, name, settings.tls)
        )
        self._control_thread = DaemonPool(1, "omnictl-engine")
        self._machine = Machine(state, engine, ranks, self._control_thread)
        self._closed = threading.Event()
        self.gate = self._machine.gate

        reads_files = bool(settings.roots) or is_local(settings.listen)
        service = self._service = Service(self._machine, settings.roots if reads_files else None)
        join = worker_pb2.DESCRIPTOR.services_by_name["JoinService"]
        member = member_pb2.DESCRIPTOR.services_by_name["MemberService"]
        self._server.add(upload_pb2.DESCRIPTOR.services_by_name["UploadService"], service)
        if settings.peers:
            peers = Peers(self._machine, lambda address: Channel(address, settings.token, tls=settings.tls))
            self._server.add(peer_pb2.DESCRIPTOR.services_by_name["PeerService"], peers)
            service.catch_up.peers = peers
        self._server.start(service, [*PUBLIC_SERVICES, join, member], self._healthy)
        if fleet:
            self._registration = ray.Registration(fleet, self.address)
        repeat("omnictl-watch", _TICK_SECONDS, service.tick, self._closed)
        repeat("omnictl-catch-up", _TICK_SECONDS, service.catch_up.run, self._closed)
        close_at_exit(self, Replica._stop_serving)
        #: Done once the workers have started, or have failed to.
        self.started = self._control_thread.submit(self._start_workers, settings)
        if wait:
            try:
                self.started.result()
            except BaseException:
                self.close()
                raise

    @property
    def not_ready(self) -> str:
        """Why requests are refused. Empty when they are not."""
        refusal = self.gate.refusal()
        return refusal.message if refusal else ""

    # The methods below are for the engine's own routes. They block, and any thread but the engine's own may call them.

    def status(self) -> ReplicaStatus:
        return self._service.control.status()

    def pause(self, in_flight: str = "drain", *, timeout: float = DEFAULT_SECONDS) -> None:
        """Makes new requests wait until `resume`. `in_flight` is drain, abort or keep."""
        self._service.control.pause(values.in_flight(in_flight), Deadline(timeout))

    def resume(self, *, timeout: float = DEFAULT_SECONDS) -> None:
        self._service.control.resume(Deadline(timeout))

    def sleep(
        self,
        level: int = 1,
        tags: Sequence[str] | None = None,
        *,
        in_flight: str = "drain",
        timeout: float = DEFAULT_SECONDS,
    ) -> None:
        if level not in (1, 2):
            raise Error(Reason.INVALID_ARGUMENT, f"sleep takes level 1 or 2, not {level!r}")
        request = SleepRequest(level=level, tags=tags, in_flight=values.in_flight(in_flight))
        self._service.control.sleep(request, Deadline(timeout))

    def wake(self, tags: Sequence[str] | None = None, *, timeout: float = DEFAULT_SECONDS) -> None:
        self._service.control.wake(tags or (), Deadline(timeout))

    def begin_write(
        self, in_flight: str = "drain", *, timeout: float = DEFAULT_SECONDS, lease: float = DEFAULT_SECONDS
    ) -> EngineWrite:
        """Returns once the engine is paused behind the closed gate, and may write its weights itself.

        Requests that a pause has kept stay. The write fails unless it is renewed or ended within `lease` seconds.
        """
        return self._service.begin_write(values.in_flight(in_flight), Deadline(lease).left(), Deadline(timeout))

    def close(self) -> None:
        """Refuses new requests, lets running calls finish briefly, and ends the replica's and workers' servers."""
        if self._closed.is_set():
            return
        self._stop_serving()
        telemetry.forget(self.address, "version", "ready", "adapter_version", "adapter_lag")
        self._machine.engine.close()

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop_serving(self) -> None:
        """The part of `close` that does not need the engine, which may be gone at exit."""
        if self._closed.is_set():
            return
        self._closed.set()
        with self._machine.changing() as state:
            state.faults["closed"] = "it is shutting down"
        if self._registration:
            self._registration.close()
        self._server.stop()
        self._machine.ranks.close()
        self._control_thread.shutdown()

    def _start_workers(self, settings: Settings) -> None:
        start = worker_pb2.Start(
            replica=self.address, token=settings.token, insecure=settings.insecure, methods=settings.methods
        )
        start.telemetry.update(telemetry.settings())
        start.tls.extend(dataclasses.astuple(settings.tls) if settings.tls else ())
        try:
            needed = self._machine.ranks.start(start)
            self._machine.engine.label(0)
        except Exception as exception:
            _log.error("omnictl could not start in the engine's workers: %s", exception)
            with self._machine.changing() as state:
                state.faults["start"] = f"its workers could not start ({exception})"
            raise as_error(exception) from exception
        with self._machine.changing() as state:
            state.need(needed)
            del state.faults["start"]
        _log.info("omnictl listens on %s", self.address)

    def _healthy(self, aspect: str) -> bool:
        """Readiness for an empty `aspect`, and otherwise liveness, which only a lost worker ends."""
        return "lost" not in self._machine.state.faults if aspect else not self.not_ready
