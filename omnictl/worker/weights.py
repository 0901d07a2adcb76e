"""A rank's weights: its plan, kept true to the live model, and the calls that use it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from omnictl import manifest as manifests
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.plan.plan import Plan, Share
from omnictl.shim.model import Model
from omnictl.v1.types_pb2 import RankId, TensorSpec
from omnictl.v1.weight_service_pb2 import DescribeWeightsRequest
from omnictl.worker.describe import Ledger
from omnictl.worker.previous import Previous
from omnictl.worker.staged import Staged
from omnictl.worker.write import Write


class Weights:
    """`share_for` may run on any thread, and the rest only on the engine's."""

    def __init__(self, models: Sequence[tuple[str, Model]]) -> None:
        self._models = models
        self._learnt: dict[Model, Mapping[str, torch.Tensor]] = {}
        self._shares: dict[bytes, Share] = {}
        self._ledger = Ledger()
        #: With the key of the write that replaced them.
        self._previous: tuple[int, Previous, Ledger] | None = None
        self.plan = Plan(models, self._learnt)

    def share_for(self, fingerprint: bytes) -> Share:
        share = self._shares.get(fingerprint)
        if share is None:
            raise manifests.unknown_fingerprint()
        return share

    def share(self, tensors: Sequence[TensorSpec], component: str, fingerprint: bytes = b"") -> Share:
        self._follow()
        share = self._shares.get(fingerprint) or Share(self.plan, component, tensors)
        share.message()
        if fingerprint:
            others = [it for it in self._shares.items() if it[0] != fingerprint]
            self._shares = dict([*others[1 - manifests.REMEMBERED :], (fingerprint, share)])
        return share

    def beginning(self, tensors: Sequence[TensorSpec], component: str) -> pb.Share:
        """The share of a stream's first tensors, of which nothing counts as missing."""
        self._follow()
        return Share(self.plan, component, tensors).reading()

    def write(self, staged: Staged, command: pb.Write, written: pb.Written) -> None:
        if staged.update.previous:
            written.touched = True
            return self._restore(command.version)
        self._previous = None
        self._follow()
        if not staged.update.keep_previous:
            return self._write(staged, command, written)
        current = staged.share and staged.share.plan is self.plan and not staged.reload_all and not staged.streamed
        previous = Previous(self.plan, staged.share if current else None)
        self._previous = staged.key, previous, self._ledger.copy()
        try:
            self._write(staged, command, written)
        finally:
            previous.trim()

    def undo(self, command: pb.Write) -> None:
        """A rank that kept nothing for this write failed before it changed anything."""
        if self._previous and self._previous[0] == command.key:
            self._restore(command.version)

    def _restore(self, version: int) -> None:
        if self._previous is None:
            raise Error(Reason.WRONG_STATE, "this worker has kept no weights")
        (_, previous, self._ledger), self._previous = self._previous, None
        previous.restore()
        for _, model in self._models:
            model.finish(version, {})

    def _write(self, staged: Staged, command: pb.Write, written: pb.Written) -> None:
        share, closed = staged.share, staged.share is not None
        if share is None:
            share, written.changed = Share(self.plan, staged.update.component), True
        elif share.plan is not self.plan:
            share, written.changed = self.share(share.specs, share.component), True
        write = Write(share, staged.supply, staged.options, staged.infinite, written, closed=closed)
        with self.plan.replaying(not staged.reload_all):
            digests, reloaded = write.run(Deadline(command.seconds))
        share, closed, written.touched = write.share, write.closed, True
        for _, model in self._models:
            model.finish(command.version, staged.options)
        if reloaded:
            self._ledger.record(share, digests, reloaded)
        written.share.CopyFrom(share.message())
        if not closed:
            written.share.tensors.extend(share.specs)
        if self._learn(share):
            written.changed = True
            written.share.needed.extend(self.plan.needed())

    def describe(self, request: DescribeWeightsRequest, rank: RankId) -> pb.Described:
        if request.digests:
            self._follow()
        skipped = self.plan.skipped(request.component)
        return pb.Described(weights=self._ledger.describe(self.plan, request, rank), skipped=skipped)

    def _follow(self) -> None:
        if not self.plan.live.follow():
            self.plan, self._shares = Plan(self._models, self._learnt), {}

    def _learn(self, share: Share) -> bool:
        """A model without a catalog takes the first manifest that fills it as one."""
        learners = [routes for routes in self.plan.models if not routes.catalogued]
        if not learners or share.message().missing or share.component:
            return False
        for routes in learners:
            taken = [route for taking in share.routes for route in taking if route.owner is routes]
            self._learnt[routes.model] = routes.adopt(taken)
        self._shares = {}
        return True
