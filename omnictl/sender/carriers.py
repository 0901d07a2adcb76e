"""Chooses a transport for each worker, and keeps its carrier from one update to the next."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, located
from omnictl.internal.v1.remote_pb2 import SurveyRequest, SurveyResponse
from omnictl.sender.broadcast import BroadcastCarrier
from omnictl.sender.carrier import Carrier
from omnictl.sender.link import Link, LocalLink, Target
from omnictl.sender.local import CudaIpcCarrier, ShmCarrier
from omnictl.sender.remote import Remote
from omnictl.transport import cuda_ipc
from omnictl.transport.survey import GROUPS, survey

TRANSPORTS = ("auto", "cuda-ipc", "shm", *GROUPS)

_CPU = torch.device("cpu")


class _Way(NamedTuple):
    """Workers with the same one share a carrier."""

    name: str
    device: torch.device
    #: The sender's address. Workers that see another, such as its loopback, could not join one group.
    host: str = ""
    #: Tells apart workers on one GPU, which NCCL takes only once in a group.
    lane: int = 0


class Carriers:
    def __init__(self, resident: bool, token: str | None, tls: Tls | None) -> None:
        self._resident, self._token, self._tls = resident, token, tls
        self._near: dict[_Way, Carrier] = {}
        self._far: dict[_Way, BroadcastCarrier] = {}
        self._remotes: dict[str, Remote] = {}
        #: Why each worker got its transport in the last `choose`, by its incarnation.
        self.reasons: dict[str, str] = {}

    def choose(
        self,
        targets: Sequence[Target],
        transport: str,
        devices: Collection[torch.device],
        deadline: Deadline,
        senders: int = 1,
    ) -> tuple[list[Carrier], dict[str, Error]]:
        """`devices` are where the tensors are. Also returns why a replica cannot be reached, by its incarnation."""
        if transport not in TRANSPORTS:
            raise Error(Reason.INVALID_ARGUMENT, f"transport is one of {', '.join(TRANSPORTS)}, not {transport!r}")
        unreached: dict[str, Error] = {}
        self.reasons = {}

        def refuse(target: Target, error: Error) -> None:
            unreached.setdefault(target.replica.incarnation, located(error, target.name))

        near, far = ([], targets) if transport in GROUPS else self._reach_near(targets, transport, devices, refuse)
        broadcasting = self._reach_far(far, transport, devices, refuse, deadline)
        for it in broadcasting:
            it.share(senders, far)
        carriers = [*near, *broadcasting]
        for carrier in carriers:  # a replica takes an update whole or not at all
            carrier.dismiss(lambda link: link.target.replica.incarnation in unreached)
        return [carrier for carrier in carriers if carrier.links], unreached

    def close(self) -> None:
        for carrier in (*self._near.values(), *self._far.values()):
            carrier.close()
        for remote in self._remotes.values():
            remote.channel.close()
        self._near, self._far, self._remotes = {}, {}, {}

    def _reach_near(
        self,
        targets: Sequence[Target],
        transport: str,
        devices: Collection[torch.device],
        refuse: Callable[[Target, Error], None],
    ) -> tuple[list[Carrier], list[Target]]:
        """A worker is near if its unix socket answers. Also returns those that are not."""
        ways: dict[_Way, list[Link]] = {}
        far = []
        for target in targets:
            try:
                way, self.reasons[target.worker.incarnation] = _near_way(target, transport, devices)
                link = _kept(self._near.get(way), target) or LocalLink(target)
                ways.setdefault(way, []).append(link)
            except Error as error:
                refuse(target, error)
            except OSError as cause:
                if transport == "auto":
                    far.append(target)
                else:
                    refuse(target, _not_local(transport, cause))
        for way, links in ways.items():
            if way not in self._near:
                shm = way.name == "shm"
                self._near[way] = ShmCarrier(way.device) if shm else CudaIpcCarrier(way.device, self._resident)
            self._near[way].serve(links)
        return [self._near[way] for way in ways], far

    def _reach_far(
        self,
        targets: Sequence[Target],
        transport: str,
        devices: Collection[torch.device],
        refuse: Callable[[Target, Error], None],
        deadline: Deadline,
    ) -> list[BroadcastCarrier]:
        if not targets:
            return []
        device = _sending_device(transport, devices)
        own, gpus = survey(device), collections.Counter[str]()
        ways: dict[_Way, list[Remote]] = {}
        for remote in self._surveyed(targets, refuse, deadline):
            obstacle = "it was asked for" if transport == "gloo" else _nccl_obstacle(own, remote.survey)
            self.reasons[remote.target.worker.incarnation] = obstacle or "it shares no memory with the trainer"
            if not obstacle:
                gpus[remote.survey.nccl_gpu] += 1
                way = _Way("nccl", device, remote.sender_host, gpus[remote.survey.nccl_gpu])
                ways.setdefault(way, []).append(remote)
            elif transport == "nccl":
                refuse(remote.target, Error(Reason.NO_TRANSPORT, f'{obstacle}; use transport="auto"'))
            else:
                ways.setdefault(_Way("gloo", _CPU, remote.sender_host), []).append(remote)
        for way, remotes in ways.items():
            if way not in self._far:
                self._far[way] = BroadcastCarrier(GROUPS[way.name], way.device, way.host)
            carrier = self._far[way]
            carrier.serve([_kept(carrier, it.target) or carrier.link_to(it) for it in remotes])
        for link in (link for way in ways for link in self._far[way].remote_links):
            try:
                link.check_open(deadline)
            except Error as error:
                refuse(link.target, error)
        return [self._far[way] for way in ways]

    def _surveyed(
        self, targets: Sequence[Target], refuse: Callable[[Target, Error], None], deadline: Deadline
    ) -> list[Remote]:
        earlier, calls = dict(self._remotes), {}
        for target in targets:
            try:
                remote = earlier.pop(target.worker.incarnation, None) or Remote(target, self._token, self._tls)
                self._remotes[target.worker.incarnation] = remote
                calls[remote] = remote.channel.start("Survey", SurveyRequest(), deadline.left())
            except Error as error:
                refuse(target, error)
        linked = {it.remote for carrier in self._far.values() for it in carrier.remote_links if not it.broken}
        for incarnation, remote in earlier.items():
            if remote not in linked:
                self._remotes.pop(incarnation).channel.close()
        answered = []
        for remote, call in calls.items():
            try:
                remote.surveyed(call)
                answered.append(remote)
            except Error as error:
                refuse(remote.target, error)
        return answered


def _kept(carrier: Carrier | None, target: Target) -> Link | None:
    for link in carrier.links if carrier else ():
        if link.target.worker.incarnation == target.worker.incarnation:
            link.listen()
            return None if link.broken else link
    return None


def _near_way(target: Target, transport: str, devices: Collection[torch.device]) -> tuple[_Way, str]:
    wanted = target.worker.gpu_uuid
    if transport == "cuda-ipc":
        if (device := cuda_ipc.device_of(wanted)) is None:
            raise Error(
                Reason.NO_TRANSPORT,
                "cuda-ipc needs a worker on a GPU that the trainer sees too, and the `cuda` extra in both; "
                'use transport="auto"',
            )
        return _Way(transport, device), "it was asked for"
    if transport == "shm":
        return _Way("shm", _CPU), "it was asked for"
    if shared := [it for it in devices if wanted and cuda_ipc.gpu_uuid(it) == wanted]:
        return _Way("cuda-ipc", shared[0]), "it is on the trainer's GPU"
    return _Way("shm", _CPU), "it is on the trainer's host" + (", on another device" if wanted else "")


def _sending_device(transport: str, devices: Collection[torch.device]) -> torch.device:
    """A trainer that has offloaded its tensors still has its GPU. No other is made to start CUDA, unless it asks."""
    if gpus := [device for device in devices if device.type == "cuda"]:
        return min(gpus, key=lambda device: device.index)
    if torch.cuda.is_initialized() or (transport == "nccl" and torch.cuda.is_available()):
        return torch.device("cuda", torch.cuda.current_device())
    return _CPU


def _nccl_obstacle(own: SurveyResponse, theirs: SurveyResponse) -> str:
    for who, found in (("trainer", own), ("worker", theirs)):
        if found.nccl_obstacle:
            return f"the {who} cannot use NCCL: {found.nccl_obstacle}"
    if own.nccl_version != theirs.nccl_version:
        return f"the trainer has NCCL {own.nccl_version} and the worker {theirs.nccl_version}, which cannot be mixed"
    return "NCCL cannot join two processes on one GPU" if own.nccl_gpu == theirs.nccl_gpu else ""


def _not_local(transport: str, cause: OSError) -> Error:
    return Error(
        Reason.NO_TRANSPORT,
        f"{transport} needs a live worker on this host and under this user ({cause.strerror or cause}); "
        'use transport="auto"',
    )
