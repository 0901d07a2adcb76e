"""The gRPC server inside a rank. It answers while the engine's thread is busy or stuck, and writes nothing."""

from __future__ import annotations

import collections
import contextlib
import functools
import hmac
import threading
from collections.abc import Callable, Iterator

from omnictl import manifest as manifests
from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.internal.v1 import peer_pb2, remote_pb2, upload_pb2
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.plan.plan import Plan
from omnictl.rpc import address as addresses
from omnictl.rpc.channel import Channel
from omnictl.rpc.server import PUBLIC_SERVICES, Server
from omnictl.shutdown import close_at_exit, start_closing
from omnictl.transport.base import use_device
from omnictl.v1.engine_service_pb2 import GetStatusResponse, ReplicaStatus, WorkerStatus
from omnictl.v1.types_pb2 import Header
from omnictl.worker.adapters import Adapters
from omnictl.worker.describe import list_weights
from omnictl.worker.offered import OfferSource
from omnictl.worker.pairs import Pairs
from omnictl.worker.peer import PeerSource
from omnictl.worker.peer_offer import OfferService
from omnictl.worker.receive import Inbox
from omnictl.worker.remote import MOST_OWNERS, RemoteService
from omnictl.worker.source import PulledSource
from omnictl.worker.staged import Staged
from omnictl.worker.uploads import Uploads

_REMEMBERED = 1024
_PUBLIC_CALLS = {method.name for service in PUBLIC_SERVICES for method in service.methods}


def _aborted() -> Error:
    return Error(Reason.ABORTED, "the update was aborted, or its lease lapsed")


class WorkerServer:
    """Serves the rank's replica, and holds the updates that it has staged."""

    def __init__(self, plan: Plan, status: WorkerStatus, start: pb.Start) -> None:
        #: The engine's thread replaces the plan when the model no longer fits it.
        self.plan, self.status = plan, status
        self.header = Header(replica=start.replica, incarnation=status.incarnation, rank=status.rank)
        self._secret = start.secret
        self._adapters = Adapters()
        self._changed = threading.Condition()
        self._staged: dict[int, Staged] = {}
        #: The keys of the latest attempts that are over, as a Drop may overtake its Stage.
        self._dropped: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        self._uploads = Uploads()
        self._outcome = pb.Outcome()
        self._closed = False
        tls = Tls(*start.tls) if start.tls else None
        self._server = Server(addresses.facing(start.replica), start.token, start.insecure, tls)
        self._inbox = Inbox(plan.device)
        status.address = self._server.address
        status.link = self._inbox.name
        pairs = Pairs(plan.device, start.token, tls)
        self._remote = RemoteService(self._inbox, pairs, lambda: self.plan, status.incarnation)
        self._server.add(remote_pb2.DESCRIPTOR.services_by_name["RemoteService"], self._remote, MOST_OWNERS)
        self.offers = OfferService(plan.device, lambda: Pairs(plan.device, start.token, tls))
        self._connect = functools.partial(Channel, token=start.token, tls=tls)
        self._server.add(peer_pb2.DESCRIPTOR.services_by_name["OfferService"], self.offers)
        self._server.add(upload_pb2.DESCRIPTOR.services_by_name["UploadService"], self)
        own = pb.DESCRIPTOR.services_by_name["WorkerService"]
        self._server.start(self, [*PUBLIC_SERVICES, own], lambda _aspect: True)
        close_at_exit(self, WorkerServer.close)

    def staged(self, key: int) -> Staged:
        staged = self._staged.get(key)
        if staged is None:
            raise _aborted()
        return staged

    @contextlib.contextmanager
    def using(self, key: int) -> Iterator[Staged]:
        """Gives a staged update to one command, and drops it afterwards."""
        staged = self.staged(key)
        try:
            yield staged
        except Exception as exception:
            self._drop(key, as_error(exception, Reason.WRITE_FAILED))
            raise
        self._drop(key, None)

    def publish(self, outcome: pb.Outcome) -> None:
        """Keeps a command's outcome for `Collect`."""
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for key in list(self._staged):
            self._drop(key, Error(Reason.ABORTED, "the engine is shutting down"))
        self._uploads.close()
        self._inbox.close()
        self.offers.close()
        self._remote.close()
        self._server.stop(1)

    def Stage(self, request: pb.StageRequest, deadline: Deadline) -> pb.StageResponse:
        self._authorize(request.secret)
        staged = self._begin(request)
        plan = self.plan
        update = request.update
        try:
            use_device(plan.device)
            if update.HasField("lora"):
                if update.path:
                    adapter = self._adapters.read(update, request.roots, plan)
                elif isinstance(staged.source, PeerSource):
                    adapter = self._adapters.adopt(update, *staged.source.adapter(deadline), plan)
                elif isinstance(staged.source, OfferSource):
                    adapter = self._adapters.take(update, staged.source.whole_tensors(deadline), plan)
                else:
                    adapter = self._adapters.receive(update, staged.source, plan, deadline)
                staged.adapter = adapter
                staged.close()
                return pb.StageResponse(tensors=adapter.tensors, bytes=adapter.bytes, digest=adapter.digest)
            for model in plan.models:
                staged.reload_all |= bool(model.model.check(staged.options))
            if fingerprint := update.transfer.manifest_fingerprint:
                staged.manifest = plan.manifests.get(fingerprint)
                if staged.manifest is None:
                    raise manifests.unknown_fingerprint()
            if not update.previous:
                staged.check(plan, deadline)
            source = staged.source if staged.manifest else None
            if staged.manifest and isinstance(source, PulledSource) and source.digests is not None:
                digests = zip(staged.manifest.names, source.digests.tolist(), strict=True)
                return pb.StageResponse(digest=manifests.summary(digests))
            return pb.StageResponse()
        except Exception as exception:
            self._drop(request.key, as_error(exception))
            raise

    def Drop(self, request: pb.DropRequest, _: Deadline) -> pb.DropResponse:
        self._authorize(request.secret)
        self._drop(request.key, _aborted())
        return pb.DropResponse()

    def PutChunk(self, request: upload_pb2.PutChunkRequest, _: Deadline) -> upload_pb2.PutChunkResponse:
        self._authorize(request.secret)
        self._uploads.put(request)
        return upload_pb2.PutChunkResponse()

    def Collect(self, request: pb.CollectRequest, deadline: Deadline) -> pb.CollectResponse:
        self._authorize(request.secret)
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._outcome.command >= request.command, deadline.left())
            if self._outcome.command != request.command:
                raise Error(Reason.WORKER_LOST, "the worker did not run the command")
            return pb.CollectResponse(outcome=self._outcome)

    def ListWeights(self, request: pb.ListWeightsRequest, _: Deadline) -> pb.ListWeightsResponse:
        self._authorize(request.secret)
        return pb.ListWeightsResponse(described=list_weights(self.plan, request.component))

    def Stop(self, request: pb.StopRequest, _: Deadline) -> pb.StopResponse:
        self._authorize(request.secret)
        self._inbox.close()
        start_closing("omnictl-stop", self.close)
        return pb.StopResponse()

    def GetStatus(self, _request: object, _: Deadline) -> GetStatusResponse:
        return GetStatusResponse(replicas=[ReplicaStatus(header=self.header, workers=[self.status])])

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in _PUBLIC_CALLS:
            raise AttributeError(name)
        return self._refuse

    def _refuse(self, *_: object) -> None:
        raise Error(Reason.USE_REPLICA, f"this is one worker; call its replica, {self.header.replica}")

    def _authorize(self, secret: str) -> None:
        if not hmac.compare_digest(secret.encode(), self._secret.encode()):
            self._refuse()

    def _begin(self, request: pb.StageRequest) -> Staged:
        if repeated := self._staged.get(request.key):
            return repeated
        for earlier in list(self._staged.values()):
            if earlier.key < request.key and earlier.excludes(request.update):
                self._drop(earlier.key, Error(Reason.ABORTED, "a later update has replaced this one"))
        peer = None
        if request.HasField("peer"):
            peer = PeerSource(request.peer, self.status, self.plan.device, self._remote, self._connect)
        staged = Staged(request, self._inbox, self._uploads, self.plan, peer)
        with self._changed:
            replaced = any(other.excludes(request.update) for other in self._staged.values())
            if not (replaced or self._closed or request.key in self._dropped):
                self._staged[request.key] = staged
                return staged
        staged.close(_aborted())
        raise _aborted()

    def _drop(self, key: int, why: Error | None) -> None:
        with self._changed:
            self._dropped.append(key)
            staged = self._staged.pop(key, None)
        if staged:
            staged.close(why)
