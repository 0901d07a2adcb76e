"""The gRPC server inside a rank. It answers while the engine's thread is busy or stuck, and writes nothing."""

from __future__ import annotations

import contextlib
import hmac
import threading
from collections.abc import Callable, Iterator, Sequence

from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.internal.v1 import remote_pb2
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.rpc import address as addresses
from omnictl.rpc.server import PUBLIC_SERVICES, Server
from omnictl.shim.model import Model
from omnictl.v1.engine_service_pb2 import GetStatusResponse, ReplicaStatus, WorkerStatus
from omnictl.v1.types_pb2 import Header
from omnictl.worker.receive import Inbox
from omnictl.worker.remote import RemoteService
from omnictl.worker.staged import Staged
from omnictl.worker.weights import Weights

_PUBLIC_CALLS = {method.name for service in PUBLIC_SERVICES for method in service.methods}


class WorkerServer:
    def __init__(
        self, weights: Weights, models: Sequence[tuple[str, Model]], status: WorkerStatus, start: pb.Start
    ) -> None:
        self.weights, self.status = weights, status
        self.header = Header(replica=start.replica, incarnation=status.incarnation, rank=status.rank)
        self._models, self._secret = models, start.secret
        self._changed = threading.Condition()
        self._staged: Staged | None = None
        #: Keys rise, so every attempt up to this one is over.
        self._dropped = 0
        self._outcome = pb.Outcome()
        self._closed = False
        tls = Tls(*start.tls) if start.tls else None
        self._server = Server(addresses.facing(start.replica), start.token, start.insecure, tls)
        self._inbox = Inbox(weights.plan.device)
        status.address, status.link = self._server.address, self._inbox.name
        remote = RemoteService(self._inbox, weights.plan.device, status.incarnation)
        self._server.add(remote_pb2.DESCRIPTOR.services_by_name["RemoteService"], remote)
        own = pb.DESCRIPTOR.services_by_name["WorkerService"]
        self._server.start(self, [*PUBLIC_SERVICES, own], lambda _aspect: True)

    def staged(self, key: int) -> Staged:
        staged = self._staged
        if staged is None or staged.key != key:
            raise Error(Reason.ABORTED, "the update was aborted, or its lease lapsed")
        return staged

    @contextlib.contextmanager
    def using(self, key: int) -> Iterator[Staged]:
        """A staged update serves once."""
        staged = self.staged(key)
        try:
            yield staged
        except Exception as exception:
            self._drop(key, as_error(exception, Reason.WRITE_FAILED))
            raise
        self._drop(key, None)

    def publish(self, outcome: pb.Outcome) -> None:
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if staged := self._staged:
            self._drop(staged.key, Error(Reason.ABORTED, "the engine is shutting down"))
        self._inbox.close()
        self._server.stop(1)

    def Stage(self, request: pb.StageRequest, deadline: Deadline) -> pb.StageResponse:
        self._authorize(request.secret)
        staged = self._begin(request)
        try:
            if request.update.HasField("lora"):
                adapter = staged.take_adapter((model for _, model in self._models), deadline)
                return pb.StageResponse(tensors=adapter.tensors, bytes=adapter.bytes, digest=adapter.digest)
            staged.reload_all = any([model.check(staged.options) for _, model in self._models])  # noqa: C419
            if fingerprint := request.update.transfer.manifest_fingerprint:
                staged.share = self.weights.share_for(fingerprint)
            staged.check(self.weights.plan, deadline)
            return pb.StageResponse()
        except Exception as exception:
            self._drop(request.key, as_error(exception))
            raise

    def Drop(self, request: pb.DropRequest, _: Deadline) -> pb.DropResponse:
        self._authorize(request.secret)
        self._drop(request.key, Error(Reason.ABORTED, "the update was aborted, or its lease lapsed"))
        return pb.DropResponse()

    def Collect(self, request: pb.CollectRequest, deadline: Deadline) -> pb.CollectResponse:
        self._authorize(request.secret)
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._outcome.command >= request.command, deadline.left())
            if self._outcome.command != request.command:
                raise Error(Reason.WORKER_LOST, "the worker did not run the command")
            return pb.CollectResponse(outcome=self._outcome)

    def Stop(self, request: pb.StopRequest, _: Deadline) -> pb.StopResponse:
        self._authorize(request.secret)
        self._inbox.close()
        threading.Thread(target=self.close, name="omnictl-stop", daemon=True).start()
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
        earlier = self._staged
        if earlier and earlier.key == request.key:
            return earlier
        if earlier and earlier.key < request.key:
            self._drop(earlier.key, Error(Reason.ABORTED, "a later update has replaced this one"))
        staged = Staged(request, self._inbox)
        with self._changed:
            if request.key > self._dropped and self._staged is None and not self._closed:
                self._staged = staged
                return staged
        staged.close(error := Error(Reason.ABORTED, "the update was aborted, or its lease lapsed"))
        raise error

    def _drop(self, key: int, why: Error | None) -> None:
        with self._changed:
            self._dropped = max(self._dropped, key)
            staged = self._staged
            if staged is None or staged.key > self._dropped:
                return
            self._staged = None
        staged.close(why)
