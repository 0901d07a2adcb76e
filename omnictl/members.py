"""Keeps a fleet's replicas in line with its record, for a gateway and for a client's connection alike."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from omnictl import record as records
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Call, Peer, call_each, combined, no_answer, wait
from omnictl.internal.v1.member_pb2 import AlignRequest, Record
from omnictl.record import Ledger, Report
from omnictl.v1 import engine_service_pb2 as pb
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest, ReplicaLoras
from omnictl.v1.types_pb2 import Header

_log = logging.getLogger("omnictl")
#: How often a keeper surveys its fleet, and how long a replica may take to answer.
SURVEY_SECONDS, ANSWER_SECONDS = 1.0, 10.0
_STATUS = pb.GetStatusRequest(record=True)


class Member:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        #: Its last answer, kept while it is silent.
        self.status = pb.ReplicaStatus(header=Header(replica=peer.name))
        #: Why it gave none last time.
        self.silence: Error | None = None
        #: While it is silent, the call that finds out when it is back.
        self.probe: Call | None = None

    def report(self) -> pb.ReplicaStatus:
        status, silence = self.status, self.silence
        if silence is None:
            return status
        return pb.ReplicaStatus(
            header=status.header,
            engine=status.engine,
            model=status.model,
            state=pb.REPLICA_STATE_NOT_READY,
            not_ready=silence.message,
        )

    def is_due(self) -> bool:
        """Waiting for one that was silent last time would make every survey as slow as a dead host."""
        probe = self.probe
        if self.silence is None or (probe and probe.done() and not probe.exception()):
            return True
        if probe is None or probe.done():
            self.probe = self.peer.start("GetStatus", pb.GetStatusRequest(), ANSWER_SECONDS)
        return False

    def hear(self, call: Call) -> Report | None:
        name, self.probe = self.peer.name, None
        try:
            if not call.done():
                self.probe = call
                raise no_answer(name, "GetStatus")
            reply = call.result()
            if reply.gateway or len(reply.replicas) != 1 or reply.replicas[0].header.HasField("rank"):
                raise Error(Reason.USE_REPLICA, f"{name}: this is a gateway or a worker; give replicas' addresses")
            status = reply.replicas[0]
            record = records.parse(Record, status.record)
        except Error as error:
            if not self.silence:
                _log.info("%s", error)
            self.silence = error.with_traceback(None)
            return None
        status.ClearField("record")
        if self.silence or status.header.incarnation != self.status.header.incarnation:
            _log.info("%s answers, at version %d", name, status.header.version)
        self.status, self.silence = status, None
        return Report(record, not status.behind)


class Members:
    """Any number of threads may survey at once: a replica refuses a record that was meant for its earlier state."""

    def __init__(self, find: Callable[[], Sequence[Peer]], ledger: Ledger) -> None:
        self.ledger = ledger
        #: As of the last survey. A replica that has several addresses is here once.
        self.all: list[Member] = []
        self._find = find
        self._by_peer: dict[Peer, Member] = {}

    def survey(self, deadline: Deadline) -> list[Member]:
        """Reads every status, learns of other writers' updates, and gives the record to those that lack it."""
        ledger, known = self.ledger, self._by_peer
        self._by_peer = by_peer = {peer: known.get(peer) or Member(peer) for peer in self._find()}
        seen = ledger.record, ledger.confirmed
        reports = self._ask([member for member in by_peer.values() if member.is_due()], deadline)
        distinct: dict[object, Member] = {}
        for member in by_peer.values():
            key = member.status.header.incarnation or member
            if key not in distinct or distinct[key].silence:
                distinct[key] = member
        ledger.size = len(distinct)
        ledger.learn({member.status.header.incarnation: report for member, report in reports.items()}, seen)
        if ledger.in_charge:
            self._align({member: reports[member].record for member in distinct.values() if member in reports}, deadline)
        self.all = members = list(distinct.values())
        return members

    def peers(self) -> tuple[list[Peer], dict[Peer, Error]]:
        """Those that answered last time, and why each of the others did not."""
        members = self.all
        silent = {member.peer: why for member in members if (why := member.silence)}
        return [member.peer for member in members if member.peer not in silent], silent

    def _ask(self, members: Sequence[Member], deadline: Deadline) -> dict[Member, Report]:
        calls = {member: member.peer.start("GetStatus", _STATUS, ANSWER_SECONDS) for member in members}
        wait(calls.values(), _patience(deadline))
        return {member: report for member, call in calls.items() if (report := member.hear(call))}

    def _align(self, copies: dict[Member, Record], deadline: Deadline) -> None:
        record, calls = self.ledger.record, {}
        for member, copy in copies.items():
            status = member.status
            # An update that is still open on a replica may yet reach all the others, and so be the fleet's.
            is_open = status.active_update_id and status.active_update_id == copy.stamp.update_id
            if not is_open and (copy.stamp != record.stamp or _adapters(copy) != _adapters(record)):
                request = AlignRequest(record=record, incarnation=status.header.incarnation, seen=copy.stamp)
                calls[member] = member.peer.start("Align", request, ANSWER_SECONDS)
        wait(calls.values(), _patience(deadline))
        # The others have changed meanwhile, and are told next time.
        told = [member for member, call in calls.items() if call.done() and not call.exception()]
        reports = self._ask(told, deadline)
        self.ledger.confirm({member.status.header.incarnation: report for member, report in reports.items()})
        for member in reports:
            _log.info("%s: %s", member.peer.name, member.status.not_ready or "up to date")


def remove_adapter(
    peers: Sequence[Peer], name: str, width: int, deadline: Deadline
) -> tuple[list[ReplicaLoras], dict[Peer, Error]]:
    """What each replica has left, and the failures. That a replica lacks the adapter is one only if all do."""
    replies, errors = call_each(peers, "RemoveLora", RemoveLoraRequest(name=name, replicas=width), deadline)
    if errors and not replies:
        raise combined(sorted(errors.values(), key=lambda error: error.reason == Reason.UNKNOWN_ADAPTER))
    failures = {peer: error for peer, error in errors.items() if error.reason != Reason.UNKNOWN_ADAPTER}
    return [entry for reply in replies.values() for entry in reply.replicas], failures


def _patience(deadline: Deadline) -> float:
    """A frozen replica must not use up the caller's time, or the caller would never learn which one it is."""
    return min(deadline.left() / 2, ANSWER_SECONDS + 1)


def _adapters(record: Record) -> set[str]:
    return {lora.name for lora in record.loras}
