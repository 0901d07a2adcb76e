"""What the ranks of a trainer settle in one update. Only rank 0 calls the replicas, and it tells the others."""

from __future__ import annotations

import base64
import collections
import itertools
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from omnictl.client.ranks import Ranks, other_tensors
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.fanout import Peer
from omnictl.owner.base import Requirements
from omnictl.owner.snapshot import Snapshot, snapshot
from omnictl.sources.source import TensorMap, TensorStream
from omnictl.transaction import Transaction
from omnictl.transport import cuda
from omnictl.transport.link import Destination
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.engine_service_pb2 import ReplicaStatus

#: The kinds of source that a rank may have. OWN_STREAM is an iterator that goes to the workers on the rank's own GPU.
NOTHING, MAPPING, STREAM, OWN_STREAM = "nothing", "a mapping", "a stream", "its own stream"
#: How much longer than the leader the other ranks wait, so that they get its error and not a timeout of their own.
GRACE_SECONDS = 15.0
#: Stands in place of a rank for a worker that every rank with shards sends to.
_EVERY_SENDER = -1


def copy_in_step(ranks: Ranks, source: TensorMap | TensorStream | None) -> TensorMap | TensorStream | None:
    """Has each rank copy what it holds. The leader copies all of a stream, and the other ranks only iterate along.

    If the leader has no room for a stream, the other ranks keep their iterators, and all send the rest together.
    """
    streams = isinstance(source, TensorStream)
    reports = ranks.gather("streams", streams)
    if streams and ranks.rank:
        ranks.paced = [ranks.rank]
        return Snapshot({}) if ranks.wait("copied") else source
    ranks.streaming = ranks.paced = [rank for rank in range(1, len(reports)) if reports[rank]]
    if ranks.streaming and not streams:
        raise other_tensors([str(rank) for rank in ranks.streaming])
    copied = snapshot(source) if source else None
    if not ranks.rank:
        ranks.post("copied", isinstance(copied, Snapshot))
    return copied


def compare_calls(ranks: Ranks, update: pb.Update, role: str) -> tuple[bool, list[str]]:
    """Refuses ranks that made different calls.

    Returns whether the ranks send mappings and, on the leader, each rank's adapter config.
    """
    if update.previous:
        call = "rollback"
    elif update.HasField("lora"):
        call = f"adapter {update.lora.name!r}"
    else:
        call = "weights"
    reports = ranks.gather("call", [call, role, update.lora.peft_config])
    for rank, (their_call, their_role, _) in enumerate(reports):
        if their_call != call:
            raise Error(
                Reason.INVALID_ARGUMENT, f"rank {rank} sends {their_call} and rank 0 {call}; make the same call"
            )
        idle = their_role == NOTHING and role != OWN_STREAM
        leader_has_no_part = their_role == MAPPING and role == NOTHING and not update.path
        if not (their_role == role or idle or leader_has_no_part):
            cause = f"rank {rank} has {their_role} and rank 0 has {role}"
            raise Error(Reason.INVALID_ARGUMENT, f"{cause}; pass the same kind of source on every rank")
    mappings = ranks.broadcast("mappings", any(their_role == MAPPING for _, their_role, _ in reports))
    return mappings, [config for _, _, config in reports]


def assign_workers(
    ranks: Ranks, update: pb.Update, role: str, senders: Sequence[int], destinations: Sequence[Destination]
) -> list[Destination]:
    """Settles the transfer's id, and returns the workers that this rank sends to.

    Only the leader passes `destinations`. `senders` are the ranks that have a part of a mapping to send.
    """
    place = f"{socket.gethostname()}/{cuda.gpu_uuid(torch.device('cuda')) if torch.cuda.is_initialized() else ''}"
    if reports := ranks.gather("role", [role, place]):
        roles, places = zip(*reports, strict=True)
        if len(senders) > 1:
            update.transfer.senders = len(senders)
            owners = [_EVERY_SENDER] * len(destinations)
        else:
            owners = _nearest(destinations, places) if role == OWN_STREAM else [0] * len(destinations)
        streaming = [rank for rank in range(1, ranks.size) if roles[rank] in (STREAM, OWN_STREAM)]
        shared = [
            [owner, _text(ReplicaStatus(header=destination.replica, workers=[destination.worker]))]
            for owner, destination in zip(owners, destinations, strict=True)
            if owner
        ]
        paced = [rank for rank in streaming if rank not in owners]
        ranks.post("division", [_text(update.transfer), shared, streaming, paced])
        ranks.streaming, ranks.paced = streaming, paced
        return [
            destination for owner, destination in zip(owners, destinations, strict=True) if owner in (0, _EVERY_SENDER)
        ]
    transfer, shared, ranks.streaming, ranks.paced = ranks.wait("division")
    if transfer:
        update.transfer.ParseFromString(base64.b64decode(transfer))
    taken = (_EVERY_SENDER, ranks.rank) if ranks.rank in senders else (ranks.rank,)
    own = (ReplicaStatus.FromString(base64.b64decode(text)) for owner, text in shared if owner in taken)
    return [Destination(status.header, status.workers[0]) for status in own]


def all_unreached(ranks: Ranks, unreached: Mapping[str, Error]) -> dict[str, Error]:
    """Returns, on the leader, the replicas that any rank cannot reach."""
    causes = {replica: [error.reason.name, error.message] for replica, error in unreached.items()}
    reports = ranks.gather("unreached", causes)
    return {
        replica: Error(Reason[reason], message) for report in reports for replica, (reason, message) in report.items()
    }


def share_requirements(
    ranks: Ranks, update: pb.Update, requirements: Requirements, casts: bool
) -> tuple[Requirements, bool]:
    """Gives every rank the leader's update, and what the replicas have said about its manifest."""
    if not ranks.rank:
        rows = [bytes(row).hex() for row in (requirements.patchable, *requirements.wanted)]
        ranks.post("requirements", [_text(update), requirements.fingerprint.hex(), rows, casts])
        return requirements, casts
    text, fingerprint, (patchable, *wanted), casts = ranks.wait("requirements")
    update.ParseFromString(base64.b64decode(text))
    rows_wanted = tuple(tuple(bytes.fromhex(row)) for row in wanted)
    return Requirements(bytes.fromhex(fingerprint), rows_wanted, list(map(bool, bytes.fromhex(patchable)))), casts


class SharedTransaction:
    """The steps of a `Transaction` that all ranks take together. Only the leader has the transaction itself."""

    def __init__(self, ranks: Ranks, update: pb.Update, transaction: Transaction | None) -> None:
        self._ranks = ranks
        self._update = update
        self._transaction = transaction
        self._awaited: set[str] | None = None

    def awaiting(self, replicas: Mapping[Peer, Sequence[str]]) -> set[str]:
        """Returns the incarnations of the replicas that still want tensors. The leader tells the other ranks."""
        ranks = self._ranks
        if self._transaction is None:
            failed = ranks.peek("failed")
            if ranks.peek("committed") is not None:
                return set()
            if failed:
                ranks.check()
            awaited = ranks.peek("awaited")
            return set(self._update.transfer.incarnations if awaited is None else awaited)
        ranks.check()
        awaited = self._transaction.awaiting(replicas)
        if awaited != self._awaited:
            self._awaited = awaited
            ranks.post("awaited", sorted(awaited))
        return awaited

    def staged(self, replicas: Mapping[Peer, Sequence[str]]) -> None:
        """Returns on the leader once every rank has staged its tensors."""
        ranks = self._ranks
        try:
            self._watch(replicas)
        except Error as error:
            if error.reason != Reason.TIMEOUT:
                raise
            # A worker cannot name a rank that froze before its first message.
            late = [f"rank {rank}" for rank in range(1, ranks.size) if not ranks.peek(f"staged/{rank}")]
            if not late:
                raise
            raise Error(error.reason, f"{error.message} (the trainer's {listing(late, 3)} had not finished)") from error
        ranks.gather("staged", True)

    def proceed(self, step: str) -> None:
        """Makes the other ranks wait until the leader has reached `step`."""
        if self._transaction is None:
            self._ranks.wait(step)
        else:
            self._ranks.post(step, True)

    def prepared(self) -> bool:
        """Returns whether the update repeats an id, once the leader has found it prepared."""
        if self._transaction is None:
            return self._ranks.wait("prepared")
        self._ranks.post("prepared", self._transaction.repeats)
        return self._transaction.repeats

    def whole_digests(self, own: bytes) -> bytes:
        """Returns, on the leader, the sum of the digests of every rank's shards."""
        texts = self._ranks.gather("digests", base64.b64encode(own).decode())
        return np.sum([np.frombuffer(base64.b64decode(text), "<u8") for text in texts if text], 0, "<u8").tobytes()

    def start_commit(self, replicas: Mapping[Peer, Sequence[str]], deadline: Deadline) -> None:
        self._ranks.gather("commit", True)
        if self._transaction:
            self._transaction.start_commit(deadline)
            self.awaiting(replicas)
        self.proceed("committing")

    def committed(self, replicas: Mapping[Peer, Sequence[str]]) -> tuple[list[pb.UpdateStatus], dict[str, Error]]:
        """Returns the statuses of the replicas that applied the update, and why each other replica did not."""
        if self._transaction is None:
            text, causes = self._ranks.wait("committed")
            dropped = {name: Error(Reason[reason], message) for name, (reason, message) in causes.items()}
            return list(pb.CommitUpdateResponse.FromString(base64.b64decode(text)).replicas), dropped
        self._watch(replicas)
        statuses, dropped = self._transaction.committed(), self._transaction.left_out()
        causes = {name: [error.reason.name, error.message] for name, error in dropped.items()}
        self._ranks.post("committed", [_text(pb.CommitUpdateResponse(replicas=statuses)), causes])
        return statuses, dropped

    def _watch(self, replicas: Mapping[Peer, Sequence[str]]) -> None:
        """Waits for the replicas, and meanwhile raises a rank's failure and tells the ranks of a replica's."""
        if self._transaction:
            for _ in self._ranks.polling("the replicas"):
                if not self.awaiting(replicas) or not self._ranks.deadline.left():
                    return


def _nearest(destinations: Sequence[Destination], places: Sequence[str]) -> list[int]:
    """Picks for each worker a rank on its GPU, or on its host where there is no GPU, or else the leader."""
    by_place = collections.defaultdict(list)
    for rank, place in enumerate(places):
        by_place[place].append(rank)
    turns = {place: itertools.cycle(ranks) for place, ranks in by_place.items()}
    workers = (destination.worker for destination in destinations)
    return [next(turns.get(f"{worker.host}/{worker.gpu_uuid}", iter([0]))) for worker in workers]


def _text(message: Any) -> str:
    return base64.b64encode(message.SerializeToString()).decode()
