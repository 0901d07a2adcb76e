"""An update that a worker has been told to expect."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.manifest import no_base
from omnictl.plan.plan import Share
from omnictl.shim.engine import Options
from omnictl.shim.model import Model
from omnictl.v1.weight_service_pb2 import Update
from omnictl.worker.adapters import Adapter
from omnictl.worker.delta import Delta
from omnictl.worker.files import Files
from omnictl.worker.program import Program
from omnictl.worker.receive import Inbox
from omnictl.worker.supply import Supply
from omnictl.worker.write import check_complete


class Staged:
    """Everything here runs on a server thread while the engine generates, and reads no weight."""

    def __init__(self, key: int, update: Update, roots: Sequence[str], inbox: Inbox) -> None:
        self.key, self.update, self._roots = key, update, roots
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

    def check(self, deadline: Deadline) -> None:
        """Waits for the weights, checks all that can be checked, and compiles what the commit will run."""
        if self.update.previous:
            return
        buckets, share = self.supply.first(deadline), self.share
        if share is not None:
            offers = [bucket.offer for bucket in buckets]
            if deltas := [offer for offer in offers if offer.delta]:
                if self.reload_all or not self.update.transfer.base_update_id:
                    raise no_base()
                offers += [window for offer in deltas for window in Delta.of(offer, share).windows]
            programs = [Program.of(offer, share) for offer in offers]
            if all(bucket.last for bucket in buckets):
                check_complete(share, np.sum([program.reads for program in programs], axis=0))
            self.supply.check(share, deadline)

    def close(self, why: Error | None = None) -> None:
        if self._supply is not None:
            self._supply.close(why)
