"""Fills repacked layers in scratch memory, and has the engine process each as soon as it is whole."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np
import torch

from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1.worker_pb2 import Written
from omnictl.plan.plan import Group, RankManifest
from omnictl.plan.routes import ModelPlan
from omnictl.shim.engine import Options
from omnictl.shim.model import Filled
from omnictl.tensors.copy import Memory, Sums
from omnictl.worker.offer import MappedOffer
from omnictl.worker.program import GroupCopies, Program, Scratch


class Layers:
    """The scratch memory of one write.

    Groups reach the engine strictly in the manifest's order, because its processing may run collectives.
    """

    def __init__(self, options: Options, written: Written) -> None:
        self._options = options
        self._written = written
        self._scratch: dict[Scratch, torch.Tensor] = {}
        #: The layers that have been processed, each with the index of its last tensor.
        self._processed: dict[tuple[ModelPlan, str], int] = {}
        self._groups: Sequence[Group] = ()
        self._due: collections.deque[Group] = collections.deque()

    def take(
        self,
        manifest: RankManifest,
        runs: Sequence[tuple[MappedOffer, Program]],
        sums: Sums,
        arrived: np.ndarray,
        *,
        closed: bool,
    ) -> None:
        """Reads the offers, and processes the groups that are due.

        `arrived` says which tensors are complete, and `closed` that no other tensors will be named.
        """
        unfilled: dict[Group, list[tuple[MappedOffer, GroupCopies]]] = {}
        for offer, program in runs:
            for group, copies in program.groups.items():
                unfilled.setdefault(group, []).append((offer, copies))
        if self._groups is not manifest.groups:
            self._groups = manifest.groups
            self._due = collections.deque(group for group in manifest.groups if closed or group.whole)
        while self._due and arrived[self._due[0].tensors].all():
            group = self._due.popleft()
            self._fill(unfilled.pop(group, ()), manifest.plan.device, sums)
            self._process(group)
        for sources in unfilled.values():
            self._fill(sources, manifest.plan.device, sums)
        for _, program in runs:
            for copies in program.groups.values():
                copies.copier.wait()

    def finish(self, manifest: RankManifest) -> None:
        """Processes the groups that are left."""
        for group in manifest.groups:
            self._process(group)
        if self._scratch:
            raise Error(
                Reason.WRITE_FAILED, "a later tensor changed how the engine loads earlier ones; send them again"
            )

    def _fill(self, sources: Sequence[tuple[MappedOffer, GroupCopies]], device: torch.device, sums: Sums) -> None:
        for offer, (copier, targets) in sources:
            for key, form in targets.items():
                if key not in self._scratch:
                    self._scratch[key] = torch.empty_strided(form.shape, form.stride(), dtype=form.dtype, device=device)
            copier.run(offer.memory, Memory([self._scratch[key] for key in targets]), sums)

    def _process(self, group: Group) -> None:
        """Hands a group to the engine, unless the engine has had it already."""
        model_plan = group.model_plan
        layers = sorted(group.layers)
        last = group.tensors[-1]
        scratch = self._scratch
        if earlier := [
            self._processed[model_plan, layer] for layer in layers if (model_plan, layer) in self._processed
        ]:
            if max(earlier) < last:
                raise Error(
                    Reason.WRITE_FAILED,
                    f"{model_plan.prefix}{group.routes[-1].name} came after {listing(layers)} had been filled and "
                    "processed; leave it out, or send a mapping",
                )
            return
        tensors = [(route.name, scratch.pop(route)) for route in group.loaded if route in scratch]
        if not (tensors or layers):
            return
        self._written.touched = True
        if len(group.loaded) < len(group.routes):
            blanks = [slot for layer in layers for slot in model_plan.blanks.get(layer, ())]
            filled: Filled = {slot: scratch.pop(slot) for slot in blanks if slot in scratch}
            model_plan.model.process_filled(layers, filled, tensors)
        else:
            model_plan.model.reload(iter(tensors), layers, self._options)
        self._processed |= {(model_plan, layer): last for layer in layers}
