"""Keeps a fleet's replicas in line with its record, for a gateway and for a client's connection alike."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from omnictl import record as records
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Call, Peer, call_each, combined, no_answer, wait
from omnictl.internal.v1.member_pb2 import AlignRequest, Record
from omnictl.internal.v1.peer_pb2 import NamePeersRequest
from omnictl.ledger import Ledger, Report
from omnictl.replica.gate import unknown_adapter
from omnictl.rpc import stubs
from omnictl.rpc.address import is_local
from omnictl.v1 import engine_service_pb2 as pb
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest, ReplicaLoras
from omnictl.v1.types_pb2 import Header

_log = logging.getLogger("omnictl")
#: How often a keeper surveys its fleet.
SURVEY_SECONDS = 1.0
#: How long a replica may take to answer.
ANSWER_SECONDS = 10.0
_PROBE_SECONDS = 0.05
_NAMED_PEERS = 3
_STATUS = pb.GetStatusRequest(record=True)


class Member(NamedTuple):
    """A replica, as one survey found it."""

    peer: Peer
    #: Its last answer, kept while it is silent.
    status: pb.ReplicaStatus
    #: Why it did not answer this time. None if it did.
    silence: Error | None = None
    #: Its copy of the record, if it has answered.
    record: Record | None = None

    def report(self) -> pb.ReplicaStatus:
        """The replica's status for a caller. A silent replica is shown as not ready."""
        status = self.status
        if self.silence is None:
            return status
        return pb.ReplicaStatus(
            header=status.header,
            engine=status.engine,
            model=status.model,
            state=pb.REPLICA_STATE_NOT_READY,
            not_ready=self.silence.message,
        )


class Members:
    """A fleet's replicas, as its keeper sees them.

    Any number of threads may survey at once: a replica refuses a record that was meant for its earlier state.
    """

    def __init__(self, find: Callable[[], Sequence[Peer]], ledger: Ledger) -> None:
        self.ledger = ledger
        #: The replicas, as of the last survey that had time to hear them all.
        self.all: list[Member] = []
        self._find = find
        self._known: dict[Peer, Member] = {}
        #: For each replica that is silent, the call that finds out when it is back.
        self._probes: dict[Peer, Call] = {}

    def survey(self, deadline: Deadline) -> list[Member]:
        """Reads every status, learns of other writers' updates, and gives the record to those that lack it.

        A replica that has several addresses is listed once.
        """
        ledger, known = self.ledger, self._known
        seen = ledger.record, ledger.confirmed
        members = {
            peer: known.get(peer) or Member(peer, pb.ReplicaStatus(header=Header(replica=peer.name)))
            for peer in self._find()
        }
        cut_short = self._ask(members, self._due(members, deadline), deadline)
        ledger.size = len(_distinct(members.values()))
        ledger.learn(_reports(members.values()), seen)
        told = self._align(_distinct(members.values()), deadline) if ledger.in_charge else []
        if told:
            cut_short |= self._ask(members, told, deadline)
            ledger.confirm(_reports(members.values()))
            for peer in told:
                _log.info("%s: %s", peer.name, members[peer].report().not_ready or "up to date")
        found = _distinct(members.values())
        if not cut_short:
            self._known = members
            self.all = found
        return found

    def name_peers(self, members: Sequence[Member]) -> None:
        """Tells each replica that is behind of a few that are not. It does not wait for the answers."""
        stamp = self.ledger.record.stamp
        aligned = [member for member in members if member.record is not None and member.record.stamp == stamp]
        behind = [member for member in aligned if member.status.behind or member.status.awaited_loras]
        # Where none is ready, one may still hold the weights, and another an adapter.
        sources = [member for member in aligned if member.status.ready] or aligned
        for member in behind:
            chosen = random.sample(sources, min(len(sources), _NAMED_PEERS + 1))
            addresses = [_address(source) for source in chosen if source is not member][:_NAMED_PEERS]
            member.peer.start(stubs.NamePeers, NamePeersRequest(addresses=addresses), ANSWER_SECONDS)

    def _due(self, members: dict[Peer, Member], deadline: Deadline) -> list[Peer]:
        """The replicas to ask now. One that was silent is asked only once a probe has found it back.

        Waiting long for one that was silent last time would make every survey as slow as a dead host.
        """
        earlier = self._probes
        probes, fresh = {}, []
        for peer, member in members.items():
            if not member.silence:
                continue
            probe = earlier.get(peer)
            if probe is None or (probe.done() and probe.exception()):
                probe = peer.start(stubs.GetStatus, pb.GetStatusRequest(), ANSWER_SECONDS)
                fresh.append(probe)
            probes[peer] = probe
        wait(fresh, deadline.left(_PROBE_SECONDS))
        self._probes = {peer: probe for peer, probe in probes.items() if not probe.done()}
        return [
            peer for peer in members if peer not in probes or (probes[peer].done() and not probes[peer].exception())
        ]

    def _ask(self, members: dict[Peer, Member], peers: Sequence[Peer], deadline: Deadline) -> bool:
        """Brings `members` up to date. Returns whether the deadline cut the wait for any of them short."""
        calls = {peer: peer.start(stubs.GetStatus, _STATUS, ANSWER_SECONDS) for peer in peers}
        complete = wait(calls.values(), _patience(deadline))
        for peer, call in calls.items():
            members[peer] = _heard(members[peer], call)
        return not complete

    def _align(self, members: Iterable[Member], deadline: Deadline) -> list[Peer]:
        """Gives the record to the replicas that have another, and returns those that took it.

        The others have changed meanwhile, and are told next time.
        """
        record = self.ledger.record
        calls = {}
        for peer, status, _, copy in members:
            # An update that is still open on a replica may yet reach all the others, and so be the fleet's.
            if copy is None or (status.active_update_id and status.active_update_id == copy.stamp.update_id):
                continue
            if copy.stamp != record.stamp or _adapters(copy) != _adapters(record):
                request = AlignRequest(record=record, incarnation=status.header.incarnation, seen=copy.stamp)
                calls[peer] = peer.start(stubs.Align, request, ANSWER_SECONDS)
        wait(calls.values(), _patience(deadline))
        return [peer for peer, call in calls.items() if call.done() and not call.exception()]


def split(members: Sequence[Member]) -> tuple[list[Peer], dict[Peer, Error]]:
    """The replicas that have answered, and why each of the others has not."""
    silent = {member.peer: member.silence for member in members if member.silence}
    return [member.peer for member in members if member.peer not in silent], silent


def updates_that_made(name: str, statuses: Sequence[pb.ReplicaStatus]) -> list[str]:
    """The ids under which these replicas hold or await an adapter. Raises if there are none."""
    loras = [lora for status in statuses for lora in (*status.loras, *status.awaited_loras)]
    if ids := {lora.update_id for lora in loras if lora.name == name}:
        return sorted(ids)
    raise unknown_adapter(name, {lora.name: lora for lora in loras})


def remove_adapter(
    peers: Sequence[Peer], request: RemoveLoraRequest, ledger: Ledger, deadline: Deadline
) -> tuple[list[ReplicaLoras], dict[Peer, Error]]:
    """Removes an adapter from `peers`. Returns what each replica has left, and the failures.

    A replica that lacks the adapter counts as a failure only if all do.
    """
    on_record = [
        lora for lora in ledger.record.loras if lora.name == request.name and lora.update_id in request.update_ids
    ]
    replies, errors = call_each(peers, stubs.RemoveLora, request, deadline)
    if errors and not replies:
        raise combined(sorted(errors.values(), key=lambda error: error.reason == Reason.UNKNOWN_ADAPTER))
    for lora in on_record:
        ledger.removed(lora)
    failures = {peer: error for peer, error in errors.items() if error.reason != Reason.UNKNOWN_ADAPTER}
    return [entry for reply in replies.values() for entry in reply.replicas], failures


def _heard(member: Member, call: Call) -> Member:
    """The member after a GetStatus call, which it may not have answered."""
    name = member.peer.name
    try:
        if not call.done():
            raise no_answer(name, stubs.GetStatus)
        reply = call.result()
        if reply.gateway or len(reply.replicas) != 1 or reply.replicas[0].header.HasField("rank"):
            raise Error(Reason.USE_REPLICA, f"{name}: this is a gateway or a worker; give replicas' addresses")
        status = reply.replicas[0]
        record = records.parse(Record, status.record)
    except Error as error:
        if not member.silence:
            _log.info("%s", error)
        return Member(member.peer, member.status, error.with_traceback(None))
    status.ClearField("record")
    if member.silence or status.header.incarnation != member.status.header.incarnation:
        _log.info("%s answers, at version %d", name, status.header.version)
    return Member(member.peer, status, None, record)


def _address(member: Member) -> str:
    """The member's address for another replica to dial. A local one would mean something else on another host."""
    return member.status.header.replica if is_local(member.peer.name) else member.peer.name


def _distinct(members: Iterable[Member]) -> list[Member]:
    distinct: dict[object, Member] = {}
    for member in members:
        key = member.status.header.incarnation or member.peer
        if key not in distinct or distinct[key].silence:
            distinct[key] = member
    return list(distinct.values())


def _reports(members: Iterable[Member]) -> dict[str, Report]:
    return {
        status.header.incarnation: Report(record, not status.behind)
        for _, status, _, record in members
        if record is not None
    }


def _patience(deadline: Deadline) -> float:
    """How long a survey waits for answers.

    A frozen replica must not use up the caller's time, or the caller would never learn which one it is.
    """
    return min(deadline.left() / 2, ANSWER_SECONDS + 1)


def _adapters(record: Record) -> set[str]:
    return {lora.name for lora in record.loras}
