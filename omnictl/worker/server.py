"""The gRPC server inside a rank. It answers while the engine's thread is busy or stuck, and writes nothing."""

from __future__ import annotations

import collections
import contextlib
import functools
import hmac
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, listing
from omnictl.internal.v1 import peer_pb2, remote_pb2, upload_pb2
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.plan.infinite import refuse_infinite
from omnictl.plan.plan import Plan, Share
from omnictl.rpc import address as addresses
from omnictl.rpc.channel import Channel
from omnictl.rpc.server import PUBLIC_SERVICES, Server
from omnictl.shim.engine import Options
from omnictl.v1.engine_service_pb2 import GetStatusResponse, ReplicaStatus, WorkerStatus
from omnictl.v1.types_pb2 import Header
from omnictl.v1.weight_service_pb2 import Update
from omnictl.worker.adapters import Adapter, Adapters
from omnictl.worker.delta import Delta
from omnictl.worker.describe import list_weights
from omnictl.worker.files import Files
from omnictl.worker.lent import Lent
from omnictl.worker.offer import Bucket
from omnictl.worker.pairs import Pairs
from omnictl.worker.peer import Peer
from omnictl.worker.peer_offer import OfferService
from omnictl.worker.program import Program
from omnictl.worker.receive import Inbox
from omnictl.worker.remote import MOST_OWNERS, RemoteService
from omnictl.worker.spelling import spelling_in
from omnictl.worker.supply import ReadSupply, Supply
from omnictl.worker.uploads import Uploads

_REMEMBERED = 1024
_PUBLIC_CALLS = {method.name for service in PUBLIC_SERVICES for method in service.methods}


class Staged:
    """An update that a worker has been told to expect. It is checked on a server thread while the engine generates."""

    def __init__(self, request: pb.StageRequest, inbox: Inbox, uploads: Uploads, plan: Plan, peer: Peer | None) -> None:
        self.key, self.update = request.key, request.update
        self.options: Options = {
            option.name: getattr(option, option.WhichOneof("value") or "") for option in self.update.engine_options
        }
        #: The tensors that may bring an infinity.
        self.infinite = frozenset(request.infinite)
        #: None while the tensors have no names: until files are planned, and for a stream that names them as it goes.
        self.share: Share | None = None
        #: Whether the options need every tensor to go through the engine's loader.
        self.reload_all = False
        #: Whether the tensors may turn out to be others than those of `share`.
        self.streamed = False
        #: How many senders there are, 0 for files, and whether all their buckets are here before the write.
        self.senders, self.all_here = 0, False
        self.adapter: Adapter | None = None
        self._supply: Supply | None = peer
        if self.update.HasField("transfer"):
            self._supply = delivery = inbox.delivery(self.update.transfer.transfer_id)
            self.senders = delivery.senders = self.update.transfer.senders or 1
        elif self.update.path and not self.update.HasField("lora"):
            path, component = self.update.path, self.update.component
            self._supply = Files(path, component, request.roots, spelling_in(plan, component))
        elif self.update.HasField("offer"):
            self._supply = Lent(self.update.offer, request.roots, uploads, plan.device)

    @property
    def supply(self) -> Supply:
        if self._supply is None:
            raise Error(Reason.WRONG_STATE, "this update brings no tensors")
        return self._supply

    def check(self, plan: Plan, deadline: Deadline) -> None:
        """Waits for the weights, checks all that can be checked, and compiles what the commit will run."""
        buckets, share = self.supply.first(deadline), self.share
        self.streamed = any(bucket.streamed for bucket in buckets)
        self.all_here = 0 < self.senders <= sum(bucket.last for bucket in buckets)
        if share is not None:
            planned = list(itertools.takewhile(lambda bucket: bucket.departs_at is None, buckets))
            offers = [bucket.offer for bucket in planned]
            if deltas := [offer for offer in offers if offer.delta]:
                if self.reload_all or not self.update.transfer.base_update_id:
                    raise manifests.no_base()
                offers += [window for offer in deltas for window in Delta.of(offer, share).windows]
            read = np.zeros(len(share.specs), np.int64)
            for offer in offers:
                program = Program.of(offer, share)
                np.add.at(read, program.tensors, program.reads)
            if self.all_here and len(planned) == len(buckets) and (read != share.reads).any():
                raise incomplete(share, read)
            if not self.streamed:
                self.supply.check(share, deadline)
        if infinite := {index for bucket in buckets for index in bucket.infinite}:
            names = self._names(buckets)
            refuse_infinite(plan, [names[index] for index in sorted(infinite) if index < len(names)], self.infinite)

    def close(self, why: Error | None = None) -> None:
        if self._supply is not None:
            self._supply.close(why)

    def excludes(self, update: Update) -> bool:
        """Only updates of different adapters go on side by side."""
        names = self.update.lora.name, update.lora.name
        return not all(names) or names[0] == names[1]

    def _names(self, buckets: Sequence[Bucket]) -> list[str]:
        """The manifest's names, as far as `buckets` tell them."""
        names, planned = list(self.share.names) if self.share else [], self.share is not None
        for bucket in buckets:
            if not planned or bucket.departs_at is not None:
                names, planned = names[: bucket.departs_at], False
                names += [manifests.prefix(self.update.component) + spec.name for spec in bucket.tensors]
        return names


def incomplete(share: Share, read: np.ndarray) -> Error:
    names = listing(share.names[index] for index in np.flatnonzero(read != share.reads))
    return Error(Reason.TRANSFER_FAILED, f"the shards of {names} do not add up to whole tensors")


class WorkerServer:
    def __init__(self, plan: Plan, status: WorkerStatus, start: pb.Start) -> None:
        #: The engine's thread replaces the plan when the model no longer fits it.
        self.plan, self.status = plan, status
        self.header = Header(replica=start.replica, incarnation=status.incarnation, rank=status.rank)
        self._secret, self._adapters = start.secret, Adapters()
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
        status.address, status.link = self._server.address, self._inbox.name
        pairs = Pairs(plan.device, start.token, tls)
        self._remote = RemoteService(self._inbox, pairs, lambda: self.plan, status.incarnation)
        self._server.add(remote_pb2.DESCRIPTOR.services_by_name["RemoteService"], self._remote, MOST_OWNERS)
        self.offers = OfferService(plan.device, lambda: Pairs(plan.device, start.token, tls))
        self._connect = functools.partial(Channel, token=start.token, tls=tls)
        self._server.add(peer_pb2.DESCRIPTOR.services_by_name["OfferService"], self.offers)
        self._server.add(upload_pb2.DESCRIPTOR.services_by_name["UploadService"], self)
        own = pb.DESCRIPTOR.services_by_name["WorkerService"]
        self._server.start(self, [*PUBLIC_SERVICES, own], lambda _aspect: True)

    def staged(self, key: int) -> Staged:
        staged = self._staged.get(key)
        if staged is None:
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
        for key in list(self._staged):
            self._drop(key, Error(Reason.ABORTED, "the engine is shutting down"))
        self._uploads.close()
        self._inbox.close()
        self.offers.close()
        self._remote.close()
        self._server.stop(1)

    def Stage(self, request: pb.StageRequest, deadline: Deadline) -> pb.StageResponse:
        self._authorize(request.secret)
        staged, plan, update = self._begin(request), self.plan, request.update
        try:
            if plan.device.type != "cpu":
                torch.get_device_module(plan.device).set_device(plan.device)
            if update.HasField("lora"):
                if update.path:
                    adapter = self._adapters.read(update, request.roots, plan)
                elif isinstance(staged.supply, Peer):
                    adapter = self._adapters.adopt(update, *staged.supply.adapter(deadline), plan)
                elif isinstance(staged.supply, Lent):
                    adapter = self._adapters.take(update, staged.supply.whole_tensors(deadline), plan)
                else:
                    adapter = self._adapters.receive(update, staged.supply, plan, deadline)
                staged.adapter = adapter
                staged.close()
                return pb.StageResponse(tensors=adapter.tensors, bytes=adapter.bytes, digest=adapter.digest)
            for model in plan.models:
                staged.reload_all |= bool(model.model.check(staged.options))
            if fingerprint := update.transfer.manifest_fingerprint:
                staged.share = plan.shares.get(fingerprint)
                if staged.share is None:
                    raise manifests.unknown_fingerprint()
            if not update.previous:
                staged.check(plan, deadline)
            if staged.share and isinstance(supply := staged.supply, ReadSupply) and supply.digests is not None:
                digests = zip(staged.share.names, supply.digests.tolist(), strict=True)
                return pb.StageResponse(digest=manifests.summary(digests))
            return pb.StageResponse()
        except Exception as exception:
            self._drop(request.key, as_error(exception))
            raise

    def Drop(self, request: pb.DropRequest, _: Deadline) -> pb.DropResponse:
        self._authorize(request.secret)
        self._drop(request.key, Error(Reason.ABORTED, "the update was aborted, or its lease lapsed"))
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
        if repeated := self._staged.get(request.key):
            return repeated
        for earlier in list(self._staged.values()):
            if earlier.key < request.key and earlier.excludes(request.update):
                self._drop(earlier.key, Error(Reason.ABORTED, "a later update has replaced this one"))
        peer = None
        if request.HasField("peer"):
            peer = Peer(request.peer, self.status, self.plan.device, self._remote, self._connect)
        staged = Staged(request, self._inbox, self._uploads, self.plan, peer)
        with self._changed:
            replaced = any(other.excludes(request.update) for other in self._staged.values())
            if not (replaced or self._closed or request.key in self._dropped):
                self._staged[request.key] = staged
                return staged
        staged.close(error := Error(Reason.ABORTED, "the update was aborted, or its lease lapsed"))
        raise error

    def _drop(self, key: int, why: Error | None) -> None:
        with self._changed:
            self._dropped.append(key)
            staged = self._staged.pop(key, None)
        if staged:
            staged.close(why)
