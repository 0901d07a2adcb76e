"""An update that a worker has been told to expect."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1.worker_pb2 import StageRequest
from omnictl.manifest import no_base, prefix
from omnictl.plan.plan import Plan, Share
from omnictl.shim.engine import Options
from omnictl.shim.model import Model
from omnictl.worker.adapters import Adapter
from omnictl.worker.delta import Delta
from omnictl.worker.files import Files
from omnictl.worker.program import Program
from omnictl.worker.receive import Inbox
from omnictl.worker.supply import Supply
from omnictl.worker.write import check_complete


class Staged:
    """Everything here runs on a server thread while the engine generates, and reads no weight."""

    def __init__(self, request: StageRequest, inbox: Inbox) -> None:
        update, roots = request.update, request.roots
        self.key, self.update, self._roots = request.key, update, roots
        #: The tensors that may bring an infinity.
        self.infinite = frozenset(request.infinite)
        #: Whether the tensors may turn out to be others than those of `share`.
        self.streamed = False
        self.options: Options = {it.name: getattr(it, it.WhichOneof("value") or "") for it in update.engine_options}
        #: None while the tensors have no names: until files are planned, and for a stream that names them as it goes.
        self.share: Share | None = None
        #: Whether the options need every tensor to go through the engine's loader.
        self.reload_all = False
        self.adapter: Adapter | None = None
        self._supply: Supply | None = None
        if update.HasField("transfer"):
            self._supply = delivery = inbox.delivery(update.transfer.transfer_id)
            delivery.senders = update.transfer.senders or 1
        elif update.path and not update.HasField("lora"):
            self._supply = Files(update.path, update.component, roots)

    @property
    def supply(self) -> Supply:
        if self._supply is None:
            raise Error(Reason.WRONG_STATE, "this update brings no tensors")
        return self._supply

    def take_adapter(self, models: Iterable[Model], deadline: Deadline) -> Adapter:
        """Reads or receives it whole, and gives the sender's memory back."""
        dtypes = {model.adapter_dtype for model in models}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        if self.update.path:
            self.adapter = Adapter.read(self.update, self._roots, dtype)
        else:
            self.adapter = Adapter.receive(self.update, self.supply, dtype, deadline)
        self.close()
        return self.adapter

    def check(self, plan: Plan, deadline: Deadline) -> None:
        """Waits for the weights, checks all that can be checked, and compiles what the commit will run."""
        if self.update.previous:
            return
        buckets, share = self.supply.first(deadline), self.share
        self.streamed = any(bucket.streamed for bucket in buckets)
        if share is not None:
            planned = list(itertools.takewhile(lambda bucket: bucket.departs_at is None, buckets))
            offers = [bucket.offer for bucket in planned]
            if deltas := [offer for offer in offers if offer.delta]:
                if self.reload_all or not self.update.transfer.base_update_id:
                    raise no_base()
                offers += [window for offer in deltas for window in Delta.of(offer, share).windows]
            programs = [Program.of(offer, share) for offer in offers]
            if len(planned) == len(buckets) and all(bucket.last for bucket in buckets):
                check_complete(share, np.sum([program.reads for program in programs], axis=0))
            if not self.streamed:
                self.supply.check(share, deadline)
        if infinite := {index for bucket in buckets for index in bucket.infinite}:
            names = list(share.names) if share else []
            for bucket in buckets:
                if share is None or bucket.departs_at is not None:
                    share, names = None, names[: bucket.departs_at]
                    names += [prefix(self.update.component) + spec.name for spec in bucket.tensors]
            plan.refuse_infinite([names[index] for index in sorted(infinite) if index < len(names)], self.infinite)

    def close(self, why: Error | None = None) -> None:
        if self._supply is not None:
            self._supply.close(why)
