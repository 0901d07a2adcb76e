"""The omnictl.v1 calls, as a gateway answers them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any, cast

from omnictl.deadline import Deadline
from omnictl.errors import Reason, to_failure
from omnictl.fanout import call_each, combined
from omnictl.replica.requests import update_of
from omnictl.rpc.channel import Channel
from omnictl.threads import repeat
from omnictl.transaction import LEASE_SECONDS, Transaction
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import lora_service_pb2 as loras
from omnictl.v1 import weight_service_pb2 as weights
from omnictl_gateway.local import LocalChannel
from omnictl_gateway.overview import Overview
from omnictl_gateway.updates import Updates

_WATCH_SECONDS = 0.1


class Service:
    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        self._updates = Updates(overview)

    def UpdateWeights(self, request: weights.UpdateWeightsRequest, deadline: Deadline) -> weights.UpdateWeightsResponse:
        return weights.UpdateWeightsResponse(replicas=self._run(request.update, request.min_replicas, deadline))

    def PlanUpdate(self, request: weights.PlanUpdateRequest, deadline: Deadline) -> weights.PlanUpdateResponse:
        return weights.PlanUpdateResponse(replicas=self._updates.plan(request, deadline))

    def PrepareUpdate(self, request: weights.PrepareUpdateRequest, deadline: Deadline) -> weights.PrepareUpdateResponse:
        return weights.PrepareUpdateResponse(replicas=self._updates.prepare(request, deadline))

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

    def DescribeWeights(
        self, request: weights.DescribeWeightsRequest, deadline: Deadline
    ) -> Iterator[weights.DescribeWeightsResponse]:
        self._overview.survey(deadline)
        peers, silent = self._overview.peers()
        if silent:
            raise combined(silent.values())
        streams = [cast(Channel, peer).stream("DescribeWeights", request, deadline.left()) for peer in peers]
        try:
            for stream in streams:
                yield from stream
        finally:
            for stream in streams:
                stream.cancel()

    def Rollback(self, request: weights.RollbackRequest, deadline: Deadline) -> weights.RollbackResponse:
        return weights.RollbackResponse(replicas=self._run(update_of(request), 0, deadline))

    def AddLora(self, request: loras.AddLoraRequest, deadline: Deadline) -> loras.AddLoraResponse:
        return loras.AddLoraResponse(replicas=self._run(update_of(request), 0, deadline))

    def RemoveLora(self, request: loras.RemoveLoraRequest, deadline: Deadline) -> loras.RemoveLoraResponse:
        """A replica that is silent now loses the adapter when it answers again."""
        with self._overview.writing(deadline):
            peers, silent = self._overview.peers()
            replies, errors = call_each(peers, "RemoveLora", request, deadline)
            if not replies:
                raise combined((errors | silent).values())
            self._overview.removed(request.name, deadline)
        if refusals := [it for it in errors.values() if it.reason not in (Reason.UNKNOWN_ADAPTER, Reason.UNREACHABLE)]:
            raise combined(refusals)
        return loras.RemoveLoraResponse(replicas=[it for reply in replies.values() for it in reply.replicas])

    def ListLoras(self, request: loras.ListLorasRequest, deadline: Deadline) -> loras.ListLorasResponse:
        return loras.ListLorasResponse(replicas=self._all("ListLoras", request, deadline))

    def GetStatus(self, _request: object, deadline: Deadline) -> engines.GetStatusResponse:
        return engines.GetStatusResponse(replicas=self._overview.survey(deadline), gateway=True)

    def WatchStatus(self, _request: object, deadline: Deadline) -> Iterator[engines.WatchStatusResponse | None]:
        statuses = self._overview.survey(deadline)
        last = _settled(statuses)
        yield engines.WatchStatusResponse(replicas=statuses)
        while not self._overview.closed.wait(_WATCH_SECONDS):
            yield None
            if statuses is not self._overview.statuses:
                statuses = self._overview.statuses
                if (now := _settled(statuses)) != last:
                    last = now
                    yield engines.WatchStatusResponse(replicas=statuses)

    def Pause(self, request: engines.PauseRequest, deadline: Deadline) -> engines.PauseResponse:
        return engines.PauseResponse(replicas=self._all("Pause", request, deadline))

    def Resume(self, request: engines.ResumeRequest, deadline: Deadline) -> engines.ResumeResponse:
        return engines.ResumeResponse(replicas=self._all("Resume", request, deadline))

    def Sleep(self, request: engines.SleepRequest, deadline: Deadline) -> engines.SleepResponse:
        with self._overview.writing(deadline):
            return engines.SleepResponse(replicas=self._all("Sleep", request, deadline))

    def Wake(self, request: engines.WakeRequest, deadline: Deadline) -> engines.WakeResponse:
        return engines.WakeResponse(replicas=self._all("Wake", request, deadline))

    def CollectiveRpc(self, request: engines.CollectiveRpcRequest, deadline: Deadline) -> engines.CollectiveRpcResponse:
        self._overview.survey(deadline)
        (peers, silent), known = self._overview.peers(), self._overview.status_of()
        replies, errors = call_each(peers, "CollectiveRpc", request, deadline)
        errors |= silent
        if not replies:
            raise combined(errors.values())
        response = engines.CollectiveRpcResponse(results=[it for reply in replies.values() for it in reply.results])
        for peer, error in errors.items():
            response.results.add(header=known[peer].header if peer in known else None, failure=to_failure(error))
        return response

    def _all(self, method: str, request: Any, deadline: Deadline) -> list[Any]:
        """Calls every replica that answers, and then fails if any did not."""
        self._overview.survey(deadline)
        peers, silent = self._overview.peers()
        replies, errors = call_each(peers, method, request, deadline)
        if errors or silent:
            raise combined((errors | silent).values())
        return [entry for reply in replies.values() for entry in reply.replicas]

    def _run(self, update: weights.Update, min_replicas: int, deadline: Deadline) -> list[weights.UpdateStatus]:
        """Is the writer of an update, and takes the same steps as one that calls from outside."""
        channel, over = LocalChannel(self, "the gateway"), threading.Event()
        transaction = Transaction([channel], update, min_replicas)
        repeat("omnictl-lease", LEASE_SECONDS / 5, transaction.renew, over)
        try:
            transaction.start_prepare(deadline)
            transaction.prepared()
            transaction.start_commit(deadline)
            statuses = transaction.committed()
        finally:
            transaction.abort()
            over.set()
            channel.close()
        for replica, error in transaction.dropped.items():
            statuses.append(weights.UpdateStatus(update_id=update.update_id, failure=to_failure(error)))
            statuses[-1].header.replica = replica
        return statuses


def _settled(statuses: list[engines.ReplicaStatus]) -> engines.WatchStatusResponse:
    """Without the request counts, which change too often to report each time."""
    copy = engines.WatchStatusResponse(replicas=statuses)
    for status in copy.replicas:
        status.running_requests = status.waiting_requests = 0
    return copy
