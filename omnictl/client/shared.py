"""A transaction that a trainer's ranks share. Rank 0 runs it, and the others mirror its steps."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from omnictl.client.team import Round
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.fanout import Peer
from omnictl.transaction import Transaction
from omnictl.v1 import weight_service_pb2 as pb

#: How much longer than the leader the others wait, so that they get its error and not one of their own.
_GRACE_SECONDS = 15.0
_POLL_SECONDS = 0.05


class Leader(Transaction):
    def __init__(
        self, team: Round, peers: Sequence[Peer], update: pb.Update, min_replicas: int, absent: Mapping[Peer, Error]
    ) -> None:
        super().__init__(peers, update, min_replicas, absent)
        self._team, self._deadline = team, Deadline(0)
        self._behind: Mapping[Peer, Sequence[str]] = {}
        self._awaited: set[str] | None = None

    def agree(self, behind: Mapping[Peer, Sequence[str]], deadline: Deadline) -> None:
        """Settles which update this is, and which replicas all the senders reach."""
        transfer, self._behind = self.update.transfer, behind
        offers = self._team.gather("offer", _offer(self.update), deadline)
        if others := [str(rank) for rank, offer in enumerate(offers) if offer[0] != offers[0][0]]:
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"rank {listing(others)} has other tensors than rank 0; pass the same model on every rank, or, for "
                "pipeline stages, a generator that gathers whole tensors",
            )
        if transfer.senders > 1:
            transfer.incarnations[:] = set.intersection(*(set(offer[1]) for offer in offers))
        self._team.post("update", _text(self.update))

    def start_prepare(self, deadline: Deadline) -> None:
        self._deadline = deadline
        super().start_prepare(deadline)

    def prepared(self) -> None:
        self._watch()
        super().prepared()
        self._team.gather("staged", True, self._deadline)

    def proceed(self) -> None:
        self._team.post("prepared", True)

    def start_commit(self, deadline: Deadline) -> None:
        self._team.gather("commit", True, deadline)
        super().start_commit(deadline)
        self.awaiting(self._behind)
        self._team.post("committing", True)

    def awaiting(self, replicas: Mapping[Peer, Sequence[str]]) -> set[str]:
        self._team.check()
        awaited = super().awaiting(replicas)
        if awaited != self._awaited:
            self._awaited = awaited
            self._team.post("awaited", sorted(awaited))
        return awaited

    def committed(self) -> list[pb.UpdateStatus]:
        self._watch()
        statuses = super().committed()
        causes = {name: [error.reason.name, error.message] for name, error in self.left_out().items()}
        self._team.post("committed", [_text(pb.CommitUpdateResponse(replicas=statuses)), causes])
        return statuses

    def _watch(self) -> None:
        """While the replicas work, other ranks may fail, or may need to hear that a replica has."""
        while self._calls and self._calls.open():
            if self._calls.outcomes(seconds=_POLL_SECONDS)[1] and not (self._min_replicas or self.statuses):
                return
            if self._calls.open():
                self.awaiting(self._behind)


class Follower(Transaction):
    """It calls no replica."""

    def __init__(self, team: Round, update: pb.Update) -> None:
        super().__init__([], update)
        self._team, self._deadline = team, Deadline(0)

    def agree(self, behind: Mapping[Peer, Sequence[str]], deadline: Deadline) -> None:
        self._team.gather("offer", _offer(self.update), deadline)
        self.update.ParseFromString(base64.b64decode(self._team.wait("update", _graced(deadline))))

    def start_prepare(self, deadline: Deadline) -> None:
        self._deadline = _graced(deadline)

    def prepared(self) -> None:
        self._team.gather("staged", True, self._deadline)

    def proceed(self) -> None:
        self._team.wait("prepared", self._deadline)

    def start_commit(self, deadline: Deadline) -> None:
        self._deadline = _graced(deadline)
        self._team.gather("commit", True, self._deadline)
        self._team.wait("committing", self._deadline)

    def awaiting(self, replicas: Mapping[Peer, Sequence[str]]) -> set[str]:
        try:
            self._team.check()
        except Error:
            if self._team.peek("committed") is None:
                raise
            return set()
        awaited = self._team.peek("awaited")
        return set(self.update.transfer.incarnations if awaited is None else awaited)

    def committed(self) -> list[pb.UpdateStatus]:
        statuses, causes = self._team.wait("committed", self._deadline)
        self.dropped = {name: Error(Reason[reason], message) for name, (reason, message) in causes.items()}
        return list(pb.CommitUpdateResponse.FromString(base64.b64decode(statuses)).replicas)


def _offer(update: pb.Update) -> list[Any]:
    transfer = update.transfer
    return [transfer.manifest_fingerprint.hex() if transfer.senders > 1 else "", list(transfer.incarnations)]


def _graced(deadline: Deadline) -> Deadline:
    return Deadline(deadline.left() + _GRACE_SECONDS)


def _text(message: Any) -> str:
    return base64.b64encode(message.SerializeToString()).decode()
