"""What SGLang and sglang-omni share in the process that takes requests. It imports neither."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, Protocol

from omnictl.shim import Engine, Replica
from omnictl.shim.own_routes import OwnRoutes
from omnictl_sglang.own_routes import Controls


class Admission(Protocol):
    """Passes the engine's requests through the gate of `replica`, until it is removed."""

    replica: Replica | None
    remove: Callable[[], None]

    def open(self, replica: Replica) -> None: ...


class SchedulerEngine(Engine):
    """An engine whose ranks are SGLang schedulers."""

    options = {"load_format": str, "recapture_cuda_graph": bool}  # noqa: RUF012
    admission: Admission
    #: True from `pause` to `resume`.
    paused = False
    #: True if the schedulers themselves have been paused, and so must be resumed.
    _stopped = False

    def __init__(self) -> None:
        self.controls = Controls(OwnRoutes(), self._retract)

    def pause(self, keep: bool) -> None:
        self.paused = True
        if keep:  # A scheduler with no requests takes no steps, so any other pause is shorter by two messages.
            self._stopped = True
            self._call("pause")

    def resume(self) -> None:
        if self._stopped:
            self._call("resume")
        self.paused = self._stopped = False

    def label(self, version: int) -> None:
        self._call("label", label=self.controls.own.shown(version))

    def _retract(self) -> None:
        if self._stopped:
            self._call("retract")

    @abc.abstractmethod
    def _call(self, action: str, **arguments: Any) -> Any:
        """Runs a method of `Rank` on every rank."""


class AttachedReplica(Replica):
    """A replica that, if it is closed while ready, hands back an engine that serves without omnictl."""

    _shim: SchedulerEngine

    def close(self) -> None:
        if not self.not_ready and not self._shim.paused:  # Otherwise the closed gate goes on refusing requests.
            self._shim.admission.remove()
        super().close()
