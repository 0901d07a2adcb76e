"""An update that a worker expects, and the checks that it passes before the write."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from omnictl import manifest as manifests
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.plan.infinite import refuse_infinite
from omnictl.plan.plan import Plan, RankManifest
from omnictl.shim.engine import Options
from omnictl.v1.weight_service_pb2 import Update
from omnictl.worker.adapters import Adapter
from omnictl.worker.delta import Delta
from omnictl.worker.files import FileSource
from omnictl.worker.offer import Bucket
from omnictl.worker.offered import OfferSource
from omnictl.worker.peer import PeerSource
from omnictl.worker.program import Program
from omnictl.worker.receive import Inbox
from omnictl.worker.source import BucketSource
from omnictl.worker.spelling import spelling_in
from omnictl.worker.uploads import Uploads


class Staged:
    """An update between its Stage call and its write. It is checked on a server thread while the engine generates."""

    def __init__(
        self, request: pb.StageRequest, inbox: Inbox, uploads: Uploads, plan: Plan, peer: PeerSource | None
    ) -> None:
        self.key = request.key
        self.update = request.update
        self.options: Options = {
            option.name: getattr(option, option.WhichOneof("value") or "") for option in self.update.engine_options
        }
        #: The tensors that may bring an infinity.
        self.infinite = frozenset(request.infinite)
        #: None while the tensors have no names: until files are planned, and for a stream that names them as it goes.
        self.manifest: RankManifest | None = None
        #: Whether the options need every tensor to go through the engine's loader.
        self.reload_all = False
        #: Whether the tensors may turn out to be others than those of `manifest`.
        self.streamed = False
        #: How many senders there are, 0 for files, and whether all their buckets are here before the write.
        self.senders, self.all_here = 0, False
        self.adapter: Adapter | None = None
        self._source: BucketSource | None = peer
        if self.update.HasField("transfer"):
            self._source = delivery = inbox.delivery(self.update.transfer.transfer_id)
            self.senders = delivery.senders = self.update.transfer.senders or 1
        elif self.update.path and not self.update.HasField("lora"):
            path = self.update.path
            component = self.update.component
            self._source = FileSource(path, component, request.roots, spelling_in(plan, component))
        elif self.update.HasField("offer"):
            self._source = OfferSource(self.update.offer, request.roots, uploads, plan.device)

    @property
    def source(self) -> BucketSource:
        if self._source is None:
            raise Error(Reason.WRONG_STATE, "this update brings no tensors")
        return self._source

    def check(self, plan: Plan, deadline: Deadline) -> None:
        """Waits for the weights, checks all that can be checked, and compiles what the commit will run."""
        buckets = self.source.first(deadline)
        manifest = self.manifest
        self.streamed = any(bucket.streamed for bucket in buckets)
        self.all_here = 0 < self.senders <= sum(bucket.last for bucket in buckets)
        if manifest is not None:
            planned = list(itertools.takewhile(lambda bucket: bucket.departs_at is None, buckets))
            offers = [bucket.offer for bucket in planned]
            if deltas := [offer for offer in offers if offer.delta]:
                if self.reload_all or not self.update.transfer.base_update_id:
                    raise manifests.no_base()
                offers += [window for offer in deltas for window in Delta.of(offer, manifest).windows]
            read = np.zeros(len(manifest.specs), np.int64)
            for offer in offers:
                program = Program.of(offer, manifest)
                np.add.at(read, program.tensors, program.reads)
            if self.all_here and len(planned) == len(buckets) and (read != manifest.reads).any():
                raise incomplete(manifest, read)
            if not self.streamed:
                self.source.check(manifest, deadline)
        if infinite := {index for bucket in buckets for index in bucket.infinite}:
            names = self._names(buckets)
            refuse_infinite(plan, [names[index] for index in sorted(infinite) if index < len(names)], self.infinite)

    def close(self, why: Error | None = None) -> None:
        if self._source is not None:
            self._source.close(why)

    def excludes(self, update: Update) -> bool:
        """Whether this update cannot go on beside another. Only updates of different adapters can."""
        names = self.update.lora.name, update.lora.name
        return not all(names) or names[0] == names[1]

    def _names(self, buckets: Sequence[Bucket]) -> list[str]:
        """The manifest's names, as far as `buckets` tell them."""
        names = list(self.manifest.names) if self.manifest else []
        planned = self.manifest is not None
        for bucket in buckets:
            if not planned or bucket.departs_at is not None:
                names, planned = names[: bucket.departs_at], False
                names += [manifests.prefix(self.update.component) + spec.name for spec in bucket.tensors]
        return names


def incomplete(manifest: RankManifest, read: np.ndarray) -> Error:
    names = listing(manifest.names[index] for index in np.flatnonzero(read != manifest.reads))
    return Error(Reason.TRANSFER_FAILED, f"the shards of {names} do not add up to whole tensors")
