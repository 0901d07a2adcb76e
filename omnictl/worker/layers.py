"""Fills repacked layers in scratch memory, and has the engine process each as soon as it is whole."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np
import torch

from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1.worker_pb2 import Written
from omnictl.plan.plan import Group, Share
from omnictl.plan.routes import ModelPlan
from omnictl.shim.engine import Options
from omnictl.shim.model import Filled
from omnictl.tensors.copy import Memory, Sums
from omnictl.worker.offer import Offer
from omnictl.worker.program import GroupCopies, Program, Scratch


class Layers:
    """Groups reach the engine strictly in the share's order, because its processing may run collectives."""

    def __init__(self, options: Options, written: Written) -> None:
        self._options, self._written = options, written
        self._scratch: dict[Scratch, torch.Tensor] = {}
        #: The layers that have been processed, each with the index of its last tensor.
        self._processed: dict[tuple[ModelPlan, str], int] = {}
        self._groups: Sequence[Group] = ()
        self._due: collections.deque[Group] = collections.deque()

    def take(
        self, share: Share, runs: Sequence[tuple[Offer, Program]], sums: Sums, arrived: np.ndarray, *, closed: bool
    ) -> None:
        """Reads the offers. `arrived` says which tensors need no more, and `closed` that no others will be named."""
        unfilled: dict[Group, list[tuple[Offer, GroupCopies]]] = {}
        for offer, program in runs:
            for group, copies in program.groups.items():
                unfilled.setdefault(group, []).append((offer, copies))
        if self._groups is not share.groups:
            self._groups = share.groups
            self._due = collections.deque(group for group in share.groups if closed or group.whole)
        while self._due and arrived[self._due[0].tensors].all():
            group = self._due.popleft()
            self._fill(unfilled.pop(group, ()), share.plan.device, sums)
            self._process(group)
        for sources in unfilled.values():
            self._fill(sources, share.plan.device, sums)
        for _, program in runs:
            for copies in program.groups.values():
                copies.copier.wait()

    def finish(self, share: Share) -> None:
        for group in share.groups:
            self._process(group)
        if self._scratch:
            raise Error(
                Reason.WRITE_FAILED, "a later tensor changed how the engine loads earlier ones; send them again"
            )

    def _fill(self, sources: Sequence[tuple[Offer, GroupCopies]], device: torch.device, sums: Sums) -> None:
        for offer, (copier, targets) in sources:
            for key, form in targets.items():
                if key not in self._scratch:
                    self._scratch[key] = torch.empty_strided(form.shape, form.stride(), dtype=form.dtype, device=device)
            copier.run(offer.memory, Memory([self._scratch[key] for key in targets]), sums)

    def _process(self, group: Group) -> None:
        """Does nothing for a group that it has already had."""
        owner, layers, last, scratch = group.owner, sorted(group.layers), group.tensors[-1], self._scratch
        if earlier := [self._processed[owner, layer] for layer in layers if (owner, layer) in self._processed]:
            if max(earlier) < last:
                raise Error(
                    Reason.WRITE_FAILED,
                    f"{owner.prefix}{group.routes[-1].name} came after {listing(layers)} had been filled and "
                    "processed; leave it out, or send a mapping",
                )
            return
        tensors = [(route.name, scratch.pop(route)) for route in group.loaded if route in scratch]
        if not (tensors or layers):
            return
        self._written.touched = True
        if len(group.loaded) < len(group.routes):
            blanks = [slot for layer in layers for slot in owner.blanks.get(layer, ())]
            filled: Filled = {slot: scratch.pop(slot) for slot in blanks if slot in scratch}
            owner.model.process_filled(layers, filled, tensors)
        else:
            owner.model.reload(iter(tensors), layers, self._options)
        self._processed |= {(owner, layer): last for layer in layers}
