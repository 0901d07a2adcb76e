"""The gateway: omnictl.v1 at one address for a whole fleet. It keeps no tensors, and nothing that outlives it."""

from __future__ import annotations

from collections.abc import Sequence

from omnictl.credentials import Tls
from omnictl.errors import Error, Reason
from omnictl.rpc.channel import Channel
from omnictl.rpc.server import PUBLIC_SERVICES, Server
from omnictl.settings import Settings
from omnictl_gateway.local import LocalChannel
from omnictl_gateway.overview import Overview
from omnictl_gateway.service import Service

__all__ = ["Gateway", "embed"]


class Gateway:
    """Serves the replicas that `targets` lead to. Its callers and its replicas share one token and one CA."""

    def __init__(self, targets: Sequence[str], settings: Settings) -> None:
        if not targets or settings.listen in targets:
            raise Error(Reason.INVALID_ARGUMENT, "give the replicas' addresses by --to, and not the gateway's own")
        self._overview = _overview(targets, settings.token, settings.tls)
        try:
            self._server = Server(
                settings.listen, settings.token, settings.insecure, settings.tls, settings.health_listen
            )
        except Error:
            self._overview.close()
            raise
        self.address = self._server.address
        # Ready even when no replica is, since the update that makes them so comes this way.
        self._server.start(Service(self._overview), PUBLIC_SERVICES, lambda _aspect: True)
        self._overview.watch()

    def wait(self) -> None:
        """Returns when the gateway is closed."""
        self._overview.closed.wait()

    def close(self) -> None:
        self._server.stop()
        self._overview.close()

    def __enter__(self) -> Gateway:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def embed(target: str, token: str | None, tls: Tls | None) -> LocalChannel:
    """A gateway for one client, inside its process. It is idle until the first call."""
    overview = _overview([target], token, tls)
    return LocalChannel(Service(overview), target, overview.close)


def _overview(targets: Sequence[str], token: str | None, tls: Tls | None) -> Overview:
    return Overview(targets, lambda address: Channel(address, token, tls=tls))
