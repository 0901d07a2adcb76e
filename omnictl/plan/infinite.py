"""An update may bring an infinity only in a tensor in which the engine started with one, such as a mask."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set

import numpy as np
import torch

from omnictl.errors import Error, Reason, listing
from omnictl.plan.parameters import Slot
from omnictl.plan.plan import Plan
from omnictl.plan.routes import ModelPlan
from omnictl.tensors.copy import INFINITE, Memory, Sums
from omnictl.tensors.inspect import digestible, reader


def find_infinite(plan: Plan) -> list[str]:
    """The tensors that hold an infinity now. A model without a catalog gives the names of its parameters."""
    live, names = plan.live, []
    slots = {slot for model in plan.models for need in model.needs.values() for slot in need.slots}
    held = {slot: live.at(slot) for slot in slots if slot in live.index and digestible(live.at(slot))}
    found = set(itertools.compress(held, _have_infinity(list(held.values()))))
    for model in plan.models:
        for name, need in model.needs.items():
            if need.slots.isdisjoint(found):
                continue
            route = model.by_name.get(name)
            if route and route.readable:  # the infinity may belong to another tensor in the same parameter
                parts = [live.view(span, box.extent, strides) for box, span, strides in route.copies]
                if not _have_infinity(parts).any():
                    continue
            names.append(model.prefix + name if model.catalogued else _parameter(model, *need.slots))
    return names


def refuse_infinite(plan: Plan, names: Sequence[str], allowed: Set[str]) -> None:
    """Raises if this rank takes one of `names` that is not `allowed`, as `find_infinite` has found on any rank."""
    refused = []
    for name, model in itertools.product(names, plan.models):
        own = name.removeprefix(model.prefix)
        route = model.by_name.get(model.aliases.get(own, own)) if name.startswith(model.prefix) else None
        if route and route.taken:
            parameters = [_parameter(model, span.slot) for span in route.spans]
            if allowed.isdisjoint([model.prefix + route.name, *parameters]):
                refused.append(name)
    if refused:
        raise Error(
            Reason.NOT_FINITE,
            f"infinity in {listing(dict.fromkeys(refused))}, where the engine started with none; "
            "the training step may have diverged",
        )


def _have_infinity(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    memory = Memory(tensors)
    sums = Sums(len(tensors))
    reader(tensors, memory).run(memory, None, sums)
    return (sums.read()[1] & INFINITE).astype(bool)


def _parameter(model: ModelPlan, slot: Slot) -> str:
    """A name for a parameter that is the same on every rank, and is no checkpoint tensor's."""
    live = model.live
    return f"{model.prefix} {live.names[live.index[slot]] if slot in live.index else slot.key}"
