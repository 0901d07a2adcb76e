"""A replica's workers: who they are, whether they answer, and commands to all of them."""

from __future__ import annotations

import dataclasses
import hmac
import itertools
import threading
from collections.abc import Callable, Iterable

from omnictl import telemetry
from omnictl.deadline import LONGEST_SECONDS, Deadline
from omnictl.errors import Error, Reason, as_error, from_failure, located
from omnictl.fanout import Call, Calls, Peer, call_each, combined
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.internal.v1.upload_pb2 import PutChunkRequest
from omnictl.rpc import address as addresses
from omnictl.rpc import stubs
from omnictl.rpc.stubs import Reply, Request, Rpc
from omnictl.shim.engine import Engine
from omnictl.v1.engine_service_pb2 import GetStatusRequest, WorkerStatus
from omnictl.v1.types_pb2 import RankId

_START_SECONDS = 600
_ELSEWHERE = (
    "Only this host can reach the replica's address. If the engine has ranks on other hosts, give --listen this "
    "host's IP address, and set OMNICTL_TOKEN"
)


def describe(rank: RankId) -> str:
    return f"stage {rank.stage} rank {rank.rank}"


def raise_failures(outcomes: Iterable[pb.Outcome]) -> None:
    errors = [
        located(from_failure(outcome.failure), describe(outcome.rank))
        for outcome in outcomes
        if outcome.HasField("failure")
    ]
    if errors:
        raise combined(errors)


@dataclasses.dataclass
class _Rank:
    status: WorkerStatus
    peer: Peer
    probe: Call | None = None


class Ranks:
    def __init__(self, engine: Engine, secret: str, connect: Callable[[str, str], Peer]) -> None:
        self._engine = engine
        self._secret = secret
        self._connect = connect
        self._ranks: dict[tuple[int, int], _Rank] = {}
        self._needed: set[str] = set()
        self._infinite: set[str] = set()
        self._refusal: Error | None = None
        self._joined = threading.Condition()
        self._commands = itertools.count(1)
        #: The ids of the offers to other replicas, and whether each is of the weights. Only the control thread uses it.
        self._offers: dict[str, bool] = {}

    def start(self, start: pb.Start) -> set[str]:
        """Starts every worker's server. Returns the checkpoint tensors that they need."""
        start.secret = self._secret
        start.replica = addresses.for_other_hosts(start.replica)
        advice = _ELSEWHERE if addresses.is_local(start.replica) else ""
        try:
            raise_failures(self._dispatch(pb.Command(start=start)))
        except Error as error:
            if advice and error.reason in (Reason.UNREACHABLE, Reason.UNAUTHENTICATED):
                raise Error(error.reason, f"{error.message}. {advice}") from None
            raise
        count = self._engine.workers
        with self._joined:
            if not self._joined.wait_for(lambda: self._refusal or len(self._ranks) >= count, _START_SECONDS):
                cause = f"only {len(self._ranks)} of {count} workers started; see the engine's log"
                raise Error(Reason.TIMEOUT, f"{cause}. {advice}" if advice else cause)
            if self._refusal:
                raise self._refusal
            return self._needed

    def join(self, request: pb.JoinRequest) -> None:
        if not hmac.compare_digest(request.secret.encode(), self._secret.encode()):
            raise Error(Reason.UNAUTHENTICATED, "only this replica's own workers may join it")
        status = request.worker
        place, name = (status.rank.stage, status.rank.rank), describe(status.rank)
        with self._joined:
            if request.HasField("failure"):
                self._refusal = located(from_failure(request.failure), name)
            elif place in self._ranks:
                self._refusal = Error(Reason.INTERNAL, f"two workers claim to be {name}; the shim must number them")
            else:
                rank = _Rank(status, self._connect(status.address, name))
                self._ranks = dict(sorted((self._ranks | {place: rank}).items()))
                self._needed.update(request.needed)
                self._infinite.update(request.infinite)
            self._joined.notify_all()

    def statuses(self) -> list[WorkerStatus]:
        return [rank.status for rank in self._ranks.values()]

    def run(self, command: pb.Command) -> list[pb.Outcome]:
        """Runs a command on every rank, and returns the outcomes in order.

        It waits for as long as the engine takes, unless a worker is lost.
        """
        outcomes = {(outcome.rank.stage, outcome.rank.rank): outcome for outcome in self._dispatch(command)}
        silent = {rank.peer: place for place, rank in self._ranks.items() if place not in outcomes}
        if silent:
            request = pb.CollectRequest(secret=self._secret, command=command.id)
            for peer, reply in self._call(silent, stubs.Collect, request, Deadline(LONGEST_SECONDS)).items():
                outcomes[silent[peer]] = reply.outcome
        return [outcomes[place] for place in self._ranks]

    def stage(self, request: pb.StageRequest, deadline: Deadline) -> pb.StageResponse:
        request.secret = self._secret
        request.infinite[:] = self._infinite
        first, *others = self._call(self._peers(), stubs.Stage, request, deadline).values()
        if not request.update.HasField("lora"):  # each rank digests its own slices of the files
            first.digest = (first.digest + sum(reply.digest for reply in others)) % 2**64
        return first

    def offer(self, offer_id: str, adapter_id: int) -> None:
        self._offers[offer_id] = not adapter_id
        raise_failures(self.run(pb.Command(offer=pb.OpenOffer(id=offer_id, adapter_id=adapter_id))))

    def withdraw(self, offer_id: str) -> None:
        if offer_id in self._offers:
            raise_failures(self.run(pb.Command(withdraw=offer_id)))
            del self._offers[offer_id]

    def withdraw_weights(self) -> None:
        """Ends every offer of the weights, and returns once no worker reads them for another replica."""
        for offer_id in [offer_id for offer_id, of_weights in self._offers.items() if of_weights]:
            self.withdraw(offer_id)

    def put_chunk(self, chunk: PutChunkRequest, deadline: Deadline) -> None:
        chunk.secret, chunk.copies = self._secret, len(self._ranks)
        self._call(self._peers(), stubs.PutChunk, chunk, deadline)

    def list_weights(self, component: str, deadline: Deadline) -> list[pb.Described]:
        request = pb.ListWeightsRequest(secret=self._secret, component=component)
        return [reply.described for reply in self._call(self._peers(), stubs.ListWeights, request, deadline).values()]

    def drop(self, key: int) -> None:
        """Has the workers drop a staged update, without waiting.

        One that misses this drops it when the next is staged.
        """
        Calls(self._peers(), stubs.Drop, pb.DropRequest(secret=self._secret, key=key), Deadline(10))

    def probe(self) -> list[str]:
        """The names of the workers that do not answer.

        A probe fails only with its connection, so a busy worker passes.
        """
        for rank in self._ranks.values():
            if rank.probe is None or rank.probe.done():
                if rank.probe is not None:
                    answer = None if rank.probe.exception() else rank.probe.result().replicas[0].header
                    rank.status.alive = answer is not None and answer.incarnation == rank.status.incarnation
                rank.probe = rank.peer.start(stubs.GetStatus, GetStatusRequest(), LONGEST_SECONDS)
        return [rank.peer.name for rank in self._ranks.values() if not rank.status.alive]

    def close(self) -> None:
        with self._joined:
            self._refusal = Error(Reason.ABORTED, "the replica was closed")
            self._joined.notify_all()
        call_each(self._peers(), stubs.Stop, pb.StopRequest(secret=self._secret), Deadline(2))
        for peer in self._peers():
            peer.close()

    def _peers(self) -> list[Peer]:
        return [rank.peer for rank in self._ranks.values()]

    def _dispatch(self, command: pb.Command) -> list[pb.Outcome]:
        """Sends a command through the engine's own dispatch, and returns whichever outcomes that brings back."""
        command.id = next(self._commands)
        command.traceparent = telemetry.carried()
        try:
            outcomes = [pb.Outcome.FromString(reply) for reply in self._engine.run(command.SerializeToString())]
        except Exception as exception:
            raise as_error(exception, Reason.ENGINE_FAILED) from exception
        return [outcome for outcome in outcomes if outcome.command == command.id]

    @staticmethod
    def _call(
        peers: Iterable[Peer], method: Rpc[Request, Reply], request: Request, deadline: Deadline
    ) -> dict[Peer, Reply]:
        replies, errors = call_each(peers, method, request, deadline, stop_at_error=True)
        if errors:
            raise combined(
                lost([peer.name]) if error.reason == Reason.UNREACHABLE else error for peer, error in errors.items()
            )
        return replies


def lost(names: list[str]) -> Error:
    return Error(
        Reason.WORKER_LOST, f"{', '.join(names)}: the worker is dead or frozen; restart the engine if it stays so"
    )
