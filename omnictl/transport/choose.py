"""Chooses a transport for each worker, proves it at first use, and keeps it from one update to the next.

For a GPU of the owner's host, `auto` tries CUDA IPC, then NCCL, then shared memory. Any other worker of that host gets
shared memory, and a worker elsewhere gets NCCL if both ends can use it, and otherwise gloo.
"""

from __future__ import annotations

import collections
import errno
import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch

from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, located
from omnictl.internal.v1 import remote_pb2
from omnictl.rpc import stubs
from omnictl.transport import cuda, wire
from omnictl.transport.base import Transport
from omnictl.transport.cuda_ipc import CudaIpc
from omnictl.transport.link import Destination, Link, LocalLink
from omnictl.transport.network import Network
from omnictl.transport.payloads import Slices
from omnictl.transport.remote_link import Remote, RemoteLink
from omnictl.transport.sender import Sender
from omnictl.transport.shm import SharedMemory
from omnictl.transport.survey import PAIRS, nccl_obstacle, survey
from omnictl.transport.trial import prove

TRANSPORTS = ("auto", "cuda-ipc", "shm", *PAIRS)

_log = logging.getLogger("omnictl")
_CPU = torch.device("cpu")


class _Choice(NamedTuple):
    """How a worker is reached. Workers with the same choice share a transport."""

    name: str
    device: torch.device
    #: The owner's address. Workers that see another, such as its loopback, could not relay to each other.
    host: str = ""
    #: Whether the workers have another transport to fall back on.
    optional: bool = False


class Chooser:
    """Holds an owner's transports, and the links in them."""

    def __init__(self, token: str | None, tls: Tls | None) -> None:
        self._token = token
        self._tls = tls
        self._transports: dict[_Choice, Transport] = {}
        self._remotes: dict[str, Remote] = {}
        #: The slices that the workers on other hosts read, by id.
        self._slices = {0: Slices(remote_pb2.Slices())}
        #: For each worker's incarnation, the transports that cannot reach it, and why.
        self._ruled_out: dict[str, dict[str, str]] = collections.defaultdict(dict)
        #: Why each worker got its transport in the last `choose`, by the worker's incarnation.
        self.reasons: dict[str, str] = {}
        #: Why the last `choose` could not reach a replica, by the replica's incarnation.
        self.unreached: dict[str, Error] = {}

    def choose(
        self,
        destinations: Sequence[Destination],
        asked: str,
        device: torch.device,
        deadline: Deadline,
        owners: int = 1,
        prefix: str | None = None,
    ) -> list[Transport]:
        """Returns transports that together reach the destinations, but for the replicas in `unreached`.

        `device` is where the tensors are, and `owners` is how many processes send to the same workers.

        `prefix` is what the update's component puts before each name. With None, every worker gets every byte.
        """
        if asked not in TRANSPORTS:
            raise Error(Reason.INVALID_ARGUMENT, f"transport is one of {', '.join(TRANSPORTS)}, not {asked!r}")
        while True:
            self.reasons = {}
            self.unreached = {}
            unproved = self._connect(self._choices(destinations, asked, device, deadline), deadline)
            if not self._rule_out_failures(unproved, deadline):
                break
        for choice, transport in list(self._transports.items()):
            for link in transport.links:  # a replica takes an update whole or not at all
                if link.destination.replica.incarnation in self.unreached:
                    link.close()
            transport.links = [
                link for link in transport.links if link.destination.replica.incarnation not in self.unreached
            ]
            if not transport.links:
                self._transports.pop(choice).close()
            elif isinstance(transport, Network):
                transport.owners = owners
                transport.workers_on = collections.Counter(destination.worker.host for destination in destinations)
                transport.workers_on.update(remote.survey.node for remote in self._remotes.values())
                transport.arrange(self._slices, prefix)
        self._close_unused_remotes()
        return list(self._transports.values())

    def close(self) -> None:
        while self._transports:
            self._transports.popitem()[1].close()
        self._close_unused_remotes()

    def _choices(
        self, destinations: Sequence[Destination], asked: str, device: torch.device, deadline: Deadline
    ) -> dict[_Choice, list[Destination]]:
        """Groups the workers by how they are to be reached."""
        choices: dict[_Choice, list[Destination]] = collections.defaultdict(list)
        near: set[str] = set()
        unsurveyed: list[Destination] = []
        for destination in destinations:
            try:
                choice = None
                if asked not in PAIRS and self._is_near(destination, asked):
                    near.add(destination.worker.incarnation)
                    choice = self._near_choice(destination, asked, device)
                if choice:
                    choices[choice].append(destination)
                else:
                    unsurveyed.append(destination)
            except Error as error:
                self._refuse(destination, error)
        if not unsurveyed:
            return choices
        sending = _sending_device(asked, device)
        own = survey(sending)
        for remote in self._surveyed(unsurveyed, deadline):
            destination = remote.destination
            incarnation = remote.destination.worker.incarnation
            obstacle = "it was asked for" if asked == "gloo" else nccl_obstacle(own, remote.survey)
            if not obstacle:
                choice = _Choice("nccl", sending, remote.sender_host, optional=incarnation in near)
                self.reasons[incarnation] = self._causes(destination) or "it shares no memory with the trainer"
            elif incarnation in near:
                self._ruled_out[incarnation]["nccl"] = obstacle
                choice = self._near_choice(destination, asked, device)
            elif asked == "nccl":
                self._refuse(destination, Error(Reason.NO_TRANSPORT, f'{obstacle}; mend that, or use transport="auto"'))
                continue
            else:
                choice = _Choice("gloo", _CPU, remote.sender_host)
                self.reasons[incarnation] = obstacle
                if asked == "auto" and own.nccl_gpu and remote.survey.nccl_gpu and choice not in self._transports:
                    _log.warning("omnictl reaches %s by gloo, which is slow: %s", destination.name, obstacle)
            assert choice is not None
            choices[choice].append(destination)
        return choices

    def _is_near(self, destination: Destination, asked: str) -> bool:
        """Whether the worker is on this host, which it is if its unix socket answers."""
        try:
            wire.connect(destination.worker.link).close()
        except OSError as cause:
            if cause.errno in (errno.EMFILE, errno.ENFILE):
                raise
            if asked == "auto":
                return False
            raise _not_near(asked, cause) from None
        return True

    def _near_choice(self, destination: Destination, asked: str, device: torch.device) -> _Choice | None:
        """The choice for a worker on this host. None where NCCL comes next, which takes a survey."""
        worker = destination.worker
        ruled_out = self._ruled_out[worker.incarnation]
        self.reasons[worker.incarnation] = "it was asked for"
        if asked == "cuda-ipc":
            gpu = device if device.type == "cuda" else cuda.device_of(worker.gpu_uuid)
            if gpu is None or not (cuda.usable(gpu) and worker.gpu_uuid):
                raise Error(
                    Reason.NO_TRANSPORT,
                    'cuda-ipc needs a GPU and the `cuda` extra in both trainer and worker; use transport="auto"',
                )
            return _Choice(asked, gpu)
        if asked == "auto" and device.type == "cuda" and worker.device.startswith("cuda"):
            if not (cuda.usable(device) and worker.gpu_uuid):
                ruled_out["cuda-ipc"] = "CUDA IPC needs the `cuda` extra in both the trainer and the worker"
            if "cuda-ipc" not in ruled_out:
                same = cuda.gpu_uuid(device) == worker.gpu_uuid
                self.reasons[worker.incarnation] = "it is on the trainer's GPU" if same else "its GPU has peer access"
                return _Choice("cuda-ipc", device, optional=True)
            if "nccl" not in ruled_out:
                return None
        if asked == "auto":
            self.reasons[worker.incarnation] = self._causes(destination) or "it is on the trainer's host"
        return _Choice("shm", device)

    def _causes(self, destination: Destination) -> str:
        return "; ".join(self._ruled_out[destination.worker.incarnation].values())

    def _surveyed(self, destinations: Sequence[Destination], deadline: Deadline) -> list[Remote]:
        """Asks the workers what they bring to a transfer, and returns those that answer."""
        calls = {}
        for destination in destinations:
            incarnation = destination.worker.incarnation
            try:
                if incarnation not in self._remotes:
                    self._remotes[incarnation] = Remote(destination, self._token, self._tls)
                remote = self._remotes[incarnation]
                calls[remote] = remote.channel.start(stubs.Survey, remote_pb2.SurveyRequest(), deadline.left())
            except Error as error:
                self._refuse(destination, error)
        answered = []
        for remote, call in calls.items():
            try:
                remote.surveyed(call)
                self._learn_slices(remote, deadline)
                answered.append(remote)
            except Error as error:
                self._refuse(remote.destination, error)
        used = {0, *(remote.survey.slices for remote in answered)}
        self._slices = {number: self._slices[number] for number in used}
        return answered

    def _learn_slices(self, remote: Remote, deadline: Deadline) -> None:
        if remote.survey.slices not in self._slices:
            slices = Slices(
                remote.channel.call(stubs.ListSlices, remote_pb2.ListSlicesRequest(), deadline.left()).slices
            )
            remote.survey.slices = slices.id  # the worker may have learnt more since the survey
            self._slices.setdefault(slices.id, slices)

    def _connect(self, choices: dict[_Choice, list[Destination]], deadline: Deadline) -> list[Transport]:
        """Keeps the links that still serve, and closes the rest. Returns the transports that have to be proved."""
        for choice in self._transports.keys() - choices.keys():
            self._transports.pop(choice).close()
        unproved = []
        for choice, destinations in choices.items():
            if choice not in self._transports:
                self._transports[choice] = _new_transport(choice)
            transport = self._transports[choice]
            for link in transport.links:
                link.listen()
            kept = {link.destination.worker.incarnation: link for link in transport.links if not link.broken}
            if choice.optional and any(destination.worker.incarnation not in kept for destination in destinations):
                unproved.append(transport)
            transport.links = []
            for destination in destinations:
                try:
                    earlier = kept.pop(destination.worker.incarnation, None)
                    transport.links.append(earlier or self._new_link(transport, destination))
                except OSError as cause:
                    self._refuse(destination, _not_near(choice.name, cause))
            for link in kept.values():
                link.close()
        for link in (link for transport in self._transports.values() for link in transport.links):
            try:
                if isinstance(link, RemoteLink):
                    link.check_open(deadline)
            except Error as error:
                self._refuse(link.destination, error)
        return unproved

    def _new_link(self, transport: Transport, destination: Destination) -> Link:
        if isinstance(transport, Network):
            remote = self._remotes[destination.worker.incarnation]
            return RemoteLink(remote, Sender(transport.kind, transport.device, remote.channel))
        return LocalLink(destination)

    def _rule_out_failures(self, transports: Sequence[Transport], deadline: Deadline) -> bool:
        """Proves the transports. Returns whether any worker needs another."""
        failed = False
        for transport in transports:
            if isinstance(transport, Network):
                transport.arrange(self._slices, None)
            for link, error in prove(transport, deadline).items():
                # A lack of time or of memory says nothing about the transport, which the next update proves again.
                if not deadline.left() or error.reason == Reason.OUT_OF_MEMORY:
                    transport.close()
                    raise located(error, link.destination.name)
                cause = f"{transport.name} failed its trial ({error.message})"
                _log.warning("omnictl takes a slower route to %s, since %s", link.destination.name, cause)
                self._ruled_out[link.destination.worker.incarnation][transport.name] = cause
                failed = True
        return failed

    def _refuse(self, destination: Destination, error: Error) -> None:
        self.unreached.setdefault(destination.replica.incarnation, located(error, destination.name))

    def _close_unused_remotes(self) -> None:
        links = (link for transport in self._transports.values() for link in transport.links)
        used = {link.destination.worker.incarnation for link in links if isinstance(link, RemoteLink)}
        for incarnation in self._remotes.keys() - used:
            self._remotes.pop(incarnation).channel.close()


def _new_transport(choice: _Choice) -> Transport:
    if choice.name in PAIRS:
        return Network(PAIRS[choice.name], choice.device)
    return CudaIpc(choice.device) if choice.name == CudaIpc.name else SharedMemory(choice.device)


def _sending_device(asked: str, device: torch.device) -> torch.device:
    """The device that NCCL would send from.

    A trainer that has offloaded its tensors still has its GPU. A trainer that has not started CUDA is made to only if
    it asks for NCCL.
    """
    if device.type != "cuda" and (torch.cuda.is_initialized() or (asked == "nccl" and torch.cuda.is_available())):
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _not_near(transport: str, cause: OSError) -> Error:
    return Error(
        Reason.NO_TRANSPORT,
        f"{transport} needs a live worker on this host and under this user ({cause.strerror or cause}); "
        'use transport="auto"',
    )
