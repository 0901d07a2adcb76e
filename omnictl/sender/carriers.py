"""Chooses a transport for each worker, and keeps its carrier from one update to the next."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from omnictl.errors import Error, Reason, located
from omnictl.sender.carrier import Carrier
from omnictl.sender.link import LocalLink, Target
from omnictl.sender.local import CudaIpcCarrier, ShmCarrier
from omnictl.transport import cuda_ipc

TRANSPORTS = ("auto", "cuda-ipc", "shm", "nccl", "gloo")

_CPU = torch.device("cpu")
_Way = tuple[str, torch.device]


class Carriers:
    def __init__(self, resident: bool) -> None:
        self._resident = resident
        self._carriers: dict[_Way, Carrier] = {}

    def choose(
        self, targets: Sequence[Target], transport: str, devices: Collection[torch.device]
    ) -> tuple[list[Carrier], dict[str, Error]]:
        """`devices` are where the tensors are. Also returns why a replica cannot be reached, by its incarnation."""
        if transport not in TRANSPORTS:
            raise Error(Reason.INVALID_ARGUMENT, f"transport is one of {', '.join(TRANSPORTS)}, not {transport!r}")
        ways: dict[_Way, list[Target]] = {}
        unreached: dict[str, Error] = {}
        for target in targets:
            try:
                ways.setdefault(_way(target, transport, devices), []).append(target)
            except Error as error:
                unreached.setdefault(target.replica.incarnation, located(error, target.name))
        for way, members in ways.items():
            self._link(way, members, unreached)
        return [self._carriers[way] for way in ways if self._carriers[way].links], unreached

    def close(self) -> None:
        for carrier in self._carriers.values():
            carrier.close()
        self._carriers = {}

    def _link(self, way: _Way, targets: Sequence[Target], unreached: dict[str, Error]) -> None:
        name, device = way
        if way not in self._carriers:
            self._carriers[way] = ShmCarrier(device) if name == "shm" else CudaIpcCarrier(device, self._resident)
        carrier = self._carriers[way]
        kept = {link.target.worker.incarnation: link for link in carrier.links}
        carrier.links = []
        for target in targets:
            link = kept.pop(target.worker.incarnation, None)
            if link:
                link.listen()
            try:
                carrier.links.append(link if link and not link.broken else LocalLink(target))
            except OSError as cause:
                unreached.setdefault(target.replica.incarnation, located(_not_local(cause), target.name))
        for link in kept.values():
            link.close()


def _way(target: Target, transport: str, devices: Collection[torch.device]) -> _Way:
    if transport in ("nccl", "gloo"):
        raise Error(Reason.UNIMPLEMENTED, f"there is no {transport} transport")
    wanted = target.worker.gpu_uuid
    if transport == "cuda-ipc":
        if (device := cuda_ipc.device_of(wanted)) is None:
            raise Error(
                Reason.NO_TRANSPORT,
                "cuda-ipc needs a worker on a GPU that the trainer sees too, and the `cuda` extra in both; "
                'use transport="auto"',
            )
        return transport, device
    shared = [it for it in devices if wanted and transport == "auto" and cuda_ipc.gpu_uuid(it) == wanted]
    return ("cuda-ipc", shared[0]) if shared else ("shm", _CPU)


def _not_local(cause: OSError) -> Error:
    return Error(
        Reason.NO_TRANSPORT,
        f"the worker has died, or is not on this host under this user ({cause.strerror or cause}); "
        "put a checkpoint on the engine's disk and send OnEngine(path)",
    )
