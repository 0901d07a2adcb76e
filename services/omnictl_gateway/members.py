"""The replicas behind the gateway: who they are, and what each said last."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent import futures
from typing import Any

from omnictl import telemetry
from omnictl.errors import Error, Reason
from omnictl.fanout import Peer
from omnictl.rpc.channel import Channel
from omnictl.v1 import engine_service_pb2 as pb
from omnictl.v1.types_pb2 import Header
from omnictl_gateway.discovery import Finder
from omnictl_gateway.record import WEIGHTS, Record
from omnictl_gateway.witnesses import successors

_log = logging.getLogger("omnictl")
_ANSWER_SECONDS = 10.0


class Member:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        #: Its last answer, kept while it is silent.
        self.status: pb.ReplicaStatus | None = None
        #: Why it gave none last time.
        self.silence: Error | None = None
        self.probe: futures.Future[Any] | None = None

    @property
    def header(self) -> Header:
        return self.status.header if self.status else Header(replica=self.channel.address)

    def report(self) -> pb.ReplicaStatus:
        if self.status and not self.silence:
            return self.status
        known = self.status or pb.ReplicaStatus(header=self.header)
        return pb.ReplicaStatus(
            header=known.header,
            engine=known.engine,
            model=known.model,
            state=pb.REPLICA_STATE_NOT_READY,
            not_ready=str(self.silence),
        )


class Members:
    """One thread at a time may call `refresh`."""

    def __init__(self, find: Finder, connect: Callable[[str], Channel], record: Record) -> None:
        self._find, self._connect, self._record = find, connect, record
        self._by_address: dict[str, Member] = {}
        #: A replica that has several addresses is here once.
        self.all: list[Member] = []

    def refresh(self) -> None:
        members = self._discover()
        awaited = []
        for member in members:
            # Waiting for one that was silent last time would make every call as slow as a dead host.
            answers = not member.silence
            if member.probe and member.probe.done():
                answers, member.probe = not member.probe.exception(), None
            if member.probe is None:
                member.probe = member.channel.start("GetStatus", pb.GetStatusRequest(), _ANSWER_SECONDS)
            if answers:
                awaited.append(member.probe)
        futures.wait(awaited)
        known = {member: member.header.incarnation for member in members if not member.silence}
        sightings = [seen for member in members if (seen := self._hear(member))]
        heard = {it: it.status for it in members if it.status and not it.silence}
        if any(known.get(member) != status.header.incarnation for member, status in heard.items()):
            statuses: dict[Peer, pb.ReplicaStatus] = {member.channel: status for member, status in heard.items()}
            self._record.outdate(successors(statuses, self._record.current))
        self._record.learn(sightings)
        distinct: dict[object, Member] = {}
        for member in members:
            key = member.header.incarnation or member
            if key not in distinct or distinct[key].silence:
                distinct[key] = member
        self.all = list(distinct.values())
        if newest := self._record.current.get(WEIGHTS):
            for member in self.all:
                telemetry.record("lag", newest.version - member.header.version, member.header.replica)

    def answering(self) -> list[tuple[Member, pb.ReplicaStatus]]:
        return [(member, member.status) for member in self.all if member.status and not member.silence]

    def peers(self) -> tuple[list[Peer], dict[Peer, Error]]:
        """Those that answered last time, and why each of the others did not."""
        members = self.all
        silent: dict[Peer, Error] = {it.channel: why for it in members if (why := it.silence)}
        return [it.channel for it in members if it.channel not in silent], silent

    def close(self) -> None:
        for member in self._by_address.values():
            self._forget(member)

    def _discover(self) -> list[Member]:
        known = self._by_address
        self._by_address = {it: known.get(it) or Member(self._connect(it)) for it in self._find()}
        for address in known.keys() - self._by_address.keys():
            _log.info("%s has left the fleet", address)
            self._forget(known[address])
        return list(self._by_address.values())

    @staticmethod
    def _forget(member: Member) -> None:
        telemetry.forget(member.header.replica, "lag")
        member.channel.close()

    @staticmethod
    def _hear(member: Member) -> tuple[pb.ReplicaStatus | None, pb.ReplicaStatus] | None:
        probe, name = member.probe, member.channel.name
        if probe is None or not probe.done():
            return None
        member.probe = None
        try:
            replicas = probe.result().replicas
            if len(replicas) != 1 or replicas[0].header.HasField("rank"):
                raise Error(Reason.USE_REPLICA, f"{name}: this is a gateway or a worker; give replicas' addresses")
        except Error as error:
            if not member.silence:
                _log.warning("%s", error)
            member.silence = error
            return None
        before = member.status if member.header.incarnation == replicas[0].header.incarnation else None
        if member.silence or before is None:
            _log.info("%s answers, at version %d", name, replicas[0].header.version)
        member.status, member.silence = replicas[0], None
        return before, replicas[0]
