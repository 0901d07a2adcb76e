"""Copies of the adapters that a client has sent, for the replicas that restart or join later."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from omnictl.v1.engine_service_pb2 import ReplicaStatus
from omnictl.v1.weight_service_pb2 import Update


class KeptAdapters:
    def __init__(self) -> None:
        self._kept: dict[str, tuple[Update, Mapping[str, Any]]] = {}
        self._replaced: set[str] = set()

    def keep(self, update: Update, version: int, tensors: Mapping[str, Any], gateway: bool) -> None:
        """An adapter that is being trained comes again by itself, so only a gateway's joiners are worth its copy."""
        replaces = self._kept.pop(update.lora.name, None) or update.lora.name in self._replaced
        if replaces and not gateway:
            self._replaced.add(update.lora.name)
            return
        # The same id and version, so that the late joiner ends up with exactly what the others have.
        again = Update(
            update_id=update.update_id, version=version, rewind=True, component=update.component, lora=update.lora
        )
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
        self._kept[update.lora.name] = again, copies

    def forget(self, name: str) -> None:
        self._kept.pop(name, None)
        self._replaced.discard(name)

    def due(self, statuses: Iterable[ReplicaStatus]) -> list[tuple[Update, Mapping[str, Any]]]:
        """Those that a replica waits for. Any that the fleet has since replaced or removed is forgotten."""
        started = [status for status in statuses if status.started]
        held = {lora.update_id for status in started for lora in status.loras}
        awaited = {lora.update_id for status in started for lora in status.awaited_loras}
        if started:
            self._kept = {name: kept for name, kept in self._kept.items() if kept[0].update_id in held | awaited}
        return [kept for kept in self._kept.values() if kept[0].update_id in awaited]
