"""The omnictl.v1 calls, as a gateway answers them."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, cast

from omnictl import history, upload
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, from_failure, to_failure
from omnictl.fanout import Peer, call_each, combined
from omnictl.gateway.updates import Updates
from omnictl.internal.v1.upload_pb2 import PutChunkRequest
from omnictl.members import Members, remove_adapter, split, updates_that_made
from omnictl.replica.service import update_of
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel
from omnictl.rpc.stubs import Request, Rpc
from omnictl.threads import SharedAnswers, repeat
from omnictl.transaction import LEASE_SECONDS, require_enough
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import lora_service_pb2 as loras
from omnictl.v1 import weight_service_pb2 as weights
from omnictl.v1.offer_pb2 import UploadTensorsRequest, UploadTensorsResponse

_WATCH_SECONDS = 0.1


class Service:
    def __init__(self, members: Members, closed: threading.Event) -> None:
        self._members, self._closed = members, closed
        self._updates = Updates(members)
        self._listings: SharedAnswers[list[weights.DescribeWeightsResponse]] = SharedAnswers()

    def UpdateWeights(self, request: weights.UpdateWeightsRequest, deadline: Deadline) -> weights.UpdateWeightsResponse:
        return weights.UpdateWeightsResponse(replicas=self._run(request.update, request.min_replicas, deadline))

    def UploadTensors(self, requests: Iterator[UploadTensorsRequest], deadline: Deadline) -> UploadTensorsResponse:
        """A replica that fails here refuses the update, and `min_replicas` says whether that goes on without it."""
        peers, silent = self._survey(deadline)
        require_enough(len(peers), 1, list(silent.values()))

        def put(chunk: PutChunkRequest, deadline: Deadline) -> None:
            replies, errors = call_each(peers, stubs.PutChunk, chunk, deadline)
            require_enough(len(replies), 1, list(errors.values()))
            peers[:] = replies

        return upload.relay(requests, put, deadline)

    def PlanUpdate(self, request: weights.PlanUpdateRequest, deadline: Deadline) -> weights.PlanUpdateResponse:
        return weights.PlanUpdateResponse(replicas=self._updates.plan(request, deadline))

    def PrepareUpdate(self, request: weights.PrepareUpdateRequest, deadline: Deadline) -> weights.PrepareUpdateResponse:
        return weights.PrepareUpdateResponse(replicas=self._updates.prepare(request, deadline))

    def DrainUpdate(self, request: weights.DrainUpdateRequest, deadline: Deadline) -> weights.DrainUpdateResponse:
        return weights.DrainUpdateResponse(replicas=self._updates.drain(request, deadline))

    def CommitUpdate(self, request: weights.CommitUpdateRequest, deadline: Deadline) -> weights.CommitUpdateResponse:
        return weights.CommitUpdateResponse(replicas=self._updates.commit(request, deadline))

    def ReleaseUpdate(self, request: weights.ReleaseUpdateRequest, deadline: Deadline) -> weights.ReleaseUpdateResponse:
        return weights.ReleaseUpdateResponse(replicas=self._updates.release(request.lease, deadline))

    def AbortUpdate(self, request: weights.AbortUpdateRequest, deadline: Deadline) -> weights.AbortUpdateResponse:
        return weights.AbortUpdateResponse(replicas=self._updates.abort(request, deadline))

    def RenewLease(self, request: weights.RenewLeaseRequest, deadline: Deadline) -> weights.RenewLeaseResponse:
        return weights.RenewLeaseResponse(replicas=self._updates.renew(request, deadline))

    def GetUpdate(self, request: weights.GetUpdateRequest, deadline: Deadline) -> weights.GetUpdateResponse:
        return weights.GetUpdateResponse(replicas=self._updates.get(request, deadline))

    def ListUpdates(self, request: weights.ListUpdatesRequest, deadline: Deadline) -> weights.ListUpdatesResponse:
        peers, silent = self._survey(deadline)
        require_enough(len(peers), 1, list(silent.values()))
        return weights.ListUpdatesResponse(updates=history.of_fleet(peers, deadline))

    def ReportFailure(self, request: weights.ReportFailureRequest, _: Deadline) -> weights.ReportFailureResponse:
        history.report(split(self._members.all)[0], request.update)
        return weights.ReportFailureResponse()

    def DescribeWeights(
        self, request: weights.DescribeWeightsRequest, deadline: Deadline
    ) -> Iterator[weights.DescribeWeightsResponse]:
        pages = self._describe(request, deadline)
        if request.digests or not request.any_replica:
            return pages
        # Every rank of a trainer may ask at once.
        return iter(self._listings.get(request.SerializeToString(), lambda: list(pages), deadline))

    def Rollback(self, request: weights.RollbackRequest, deadline: Deadline) -> weights.RollbackResponse:
        return weights.RollbackResponse(replicas=self._run(update_of(request), 0, deadline))

    def AddLora(self, request: loras.AddLoraRequest, deadline: Deadline) -> loras.AddLoraResponse:
        return loras.AddLoraResponse(replicas=self._run(update_of(request), 0, deadline))

    def RemoveLora(self, request: loras.RemoveLoraRequest, deadline: Deadline) -> loras.RemoveLoraResponse:
        """A replica that is silent now loses the adapter when it answers again."""
        members, ledger = self._members.survey(deadline), self._members.ledger
        peers, silent = split(members)
        require_enough(len(peers), 1, list(silent.values()))
        ids = request.update_ids or updates_that_made(request.name, [member.report() for member in members])
        removal = loras.RemoveLoraRequest(name=request.name, replicas=ledger.width, update_ids=ids)
        left, errors = remove_adapter(peers, removal, ledger, deadline)
        if refusals := [error for error in errors.values() if error.reason != Reason.UNREACHABLE]:
            raise combined(refusals)
        return loras.RemoveLoraResponse(replicas=left)

    def ListLoras(self, request: loras.ListLorasRequest, deadline: Deadline) -> loras.ListLorasResponse:
        return loras.ListLorasResponse(replicas=self._all(stubs.ListLoras, request, deadline))

    def GetStatus(self, _request: object, deadline: Deadline) -> engines.GetStatusResponse:
        return engines.GetStatusResponse(
            replicas=[member.report() for member in self._members.survey(deadline)], gateway=True
        )

    def WatchStatus(self, _request: object, deadline: Deadline) -> Iterator[engines.WatchStatusResponse | None]:
        members = self._members.survey(deadline)
        last = None
        while True:
            statuses = [member.report() for member in members]
            now = _without_counts(statuses)
            if now != last:
                last = now
                yield engines.WatchStatusResponse(replicas=statuses)
            while members is self._members.all:
                if self._closed.wait(_WATCH_SECONDS):
                    return
                yield None
            members = self._members.all

    def Pause(self, request: engines.PauseRequest, deadline: Deadline) -> engines.PauseResponse:
        return engines.PauseResponse(replicas=self._all(stubs.Pause, request, deadline))

    def Resume(self, request: engines.ResumeRequest, deadline: Deadline) -> engines.ResumeResponse:
        return engines.ResumeResponse(replicas=self._all(stubs.Resume, request, deadline))

    def Sleep(self, request: engines.SleepRequest, deadline: Deadline) -> engines.SleepResponse:
        return engines.SleepResponse(replicas=self._all(stubs.Sleep, request, deadline))

    def Wake(self, request: engines.WakeRequest, deadline: Deadline) -> engines.WakeResponse:
        return engines.WakeResponse(replicas=self._all(stubs.Wake, request, deadline))

    def CollectiveRpc(self, request: engines.CollectiveRpcRequest, deadline: Deadline) -> engines.CollectiveRpcResponse:
        peers, silent = self._survey(deadline)
        headers = {member.peer: member.status.header for member in self._members.all}
        replies, errors = call_each(peers, stubs.CollectiveRpc, request, deadline)
        errors |= silent
        if not replies:
            raise combined(errors.values())
        response = engines.CollectiveRpcResponse(
            results=[result for reply in replies.values() for result in reply.results]
        )
        for peer, error in errors.items():
            response.results.add(header=headers.get(peer), failure=to_failure(error))
        return response

    def _describe(
        self, request: weights.DescribeWeightsRequest, deadline: Deadline
    ) -> Iterator[weights.DescribeWeightsResponse]:
        peers, silent = self._survey(deadline)
        if request.any_replica and peers:
            started = [member.peer for member in self._members.all if member.status.started and member.peer in peers]
            peers = (started or peers)[:1]
        elif silent:
            raise combined(silent.values())
        streams = [cast(Channel, peer).stream(stubs.DescribeWeights, request, deadline.left()) for peer in peers]
        try:
            for stream in streams:
                yield from stream
        finally:
            for stream in streams:
                stream.cancel()

    def _survey(self, deadline: Deadline) -> tuple[list[Peer], dict[Peer, Error]]:
        """The replicas that answer, and why each of the others does not."""
        members = self._members.survey(deadline)
        if not members:
            raise Error(Reason.NOT_READY, "the fleet has no replicas; start some, and wait for them")
        return split(members)

    def _all(self, method: Rpc[Request, Any], request: Request, deadline: Deadline) -> list[Any]:
        """Calls every replica that answers, and then fails if any did not."""
        peers, silent = self._survey(deadline)
        replies, errors = call_each(peers, method, request, deadline)
        if errors or silent:
            raise combined((errors | silent).values())
        return [entry for reply in replies.values() for entry in reply.replicas]

    def _run(self, update: weights.Update, min_replicas: int, deadline: Deadline) -> list[weights.UpdateStatus]:
        """Runs a whole update as its writer, by the same steps as a writer that calls from outside."""
        update.update_id = update.update_id or uuid.uuid4().hex
        lease = weights.Lease(update_id=update.update_id, lease_id=uuid.uuid4().hex)
        over = threading.Event()
        request = weights.PrepareUpdateRequest(
            update=update, lease_id=lease.lease_id, lease_seconds=LEASE_SECONDS, min_replicas=min_replicas
        )

        def renew() -> None:
            with contextlib.suppress(Error):  # no replica may have the lease yet
                self._updates.renew(weights.RenewLeaseRequest(lease=lease), Deadline(LEASE_SECONDS))

        began = time.monotonic()
        repeat("omnictl-lease", LEASE_SECONDS / 5, renew, over)
        try:
            self._updates.prepare(request, deadline)
            statuses = self._updates.commit(weights.CommitUpdateRequest(lease=lease), deadline)
        except Error as error:
            entry = history.failure(update, lease.lease_id, error, time.monotonic() - began)
            history.report(split(self._members.all)[0], entry)
            raise
        finally:
            over.set()
        errors = [from_failure(status.failure) for status in statuses if status.HasField("failure")]
        require_enough(len(statuses) - len(errors), min_replicas, errors)
        return statuses


def _without_counts(statuses: list[engines.ReplicaStatus]) -> engines.WatchStatusResponse:
    """The statuses without their request counts, which change too often to report each time."""
    copy = engines.WatchStatusResponse(replicas=statuses)
    for status in copy.replicas:
        status.running_requests = status.waiting_requests = 0
    return copy
