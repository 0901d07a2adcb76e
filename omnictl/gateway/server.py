"""Starts a gateway: as a server, or inside one client's process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

from omnictl import telemetry
from omnictl.credentials import Tls
from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason
from omnictl.gateway.discovery import Discovery
from omnictl.gateway.local import LocalChannel
from omnictl.gateway.service import Service
from omnictl.ledger import Ledger
from omnictl.members import SURVEY_SECONDS, Members
from omnictl.record import awaited_adapters, lags
from omnictl.rpc.channel import Channel
from omnictl.rpc.server import PUBLIC_SERVICES, Server
from omnictl.settings import Settings
from omnictl.threads import repeat
from omnictl.v1.engine_service_pb2 import ReplicaStatus

#: An idle gateway surveys about this many replicas a second, to cost little. Each call surveys the fleet for itself.
_REPLICAS_A_TURN = 32


class Gateway:
    """Serves the replicas that `targets` lead to. Its callers and its replicas share one token and one CA."""

    def __init__(self, targets: Sequence[str], settings: Settings) -> None:
        if not targets or settings.listen in targets:
            raise Error(Reason.INVALID_ARGUMENT, "give the replicas' addresses by --to, and not the gateway's own")
        self._surveyor = _Surveyor(targets, settings.token, settings.tls)
        try:
            self._server = Server(
                settings.listen, settings.token, settings.insecure, settings.tls, settings.health_listen
            )
        except Error:
            self._surveyor.close()
            raise
        self.address = self._server.address
        # Ready even when no replica is, since the update that makes them so comes this way.
        self._server.start(self._surveyor.service, PUBLIC_SERVICES, lambda _aspect: True)
        self._surveyor.start()

    def wait(self) -> None:
        """Returns when the gateway is closed."""
        self._surveyor.closed.wait()

    def close(self) -> None:
        self._server.stop()
        self._surveyor.close()

    def __enter__(self) -> Gateway:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def embed(target: str, token: str | None, tls: Tls | None) -> LocalChannel:
    """A gateway for one client, inside its process. It is idle until the first call."""
    surveyor = _Surveyor([target], token, tls)
    return LocalChannel(surveyor.service, target, surveyor.start, surveyor.close)


class _Surveyor:
    """Surveys the fleet every second, or a large one every few."""

    def __init__(self, targets: Sequence[str], token: str | None, tls: Tls | None) -> None:
        self.closed = threading.Event()
        try:
            self._discovery = Discovery(targets, lambda address: Channel(address, token, tls=tls), self.closed)
        except Error:
            self.closed.set()
            raise
        self._members = Members(self._discovery.channels, Ledger(0, gateway=True))
        self.service = Service(self._members, self.closed)
        self._started = False
        self._turns = 0
        self._measured: set[str] = set()

    def start(self) -> None:
        if not self._started:
            self._started = True
            repeat("omnictl-gateway", SURVEY_SECONDS, self._survey, self.closed)

    def close(self) -> None:
        self.closed.set()
        self._discovery.close()
        self._measure([])

    def _survey(self) -> None:
        self._turns += 1
        if self._turns * _REPLICAS_A_TURN < len(self._members.all):
            return
        self._turns = 0
        with contextlib.suppress(Error):  # callers get the same error
            members = self._members.survey(Deadline(DEFAULT_SECONDS))
            self._members.name_peers(members)
            if not self.closed.is_set():
                self._measure([member.status for member in members])

    def _measure(self, statuses: Sequence[ReplicaStatus]) -> None:
        """Sets the gauges of each replica's lag.

        A replica that is silent falls behind too, and cannot say so itself.
        """
        record = self._members.ledger.record
        replicas = {status.header.replica for status in statuses}
        for replica in self._measured - replicas:
            telemetry.forget(replica, "lag", "adapter_lag")
        for status in statuses:
            replica = status.header.replica
            held = {lora.name: lora for lora in status.loras}
            if record.update_id:
                telemetry.record("lag", record.version - status.header.version, replica)
            telemetry.set_for_adapters("adapter_lag", lags(status.loras, awaited_adapters(held, record)), replica)
        self._measured = replicas
