"""What a write replaced, kept so that it can be put back. It copies memory, so repacked layers return as they were."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from omnictl.plan.plan import Plan, Share
from omnictl.tensors.inspect import digestible, digests_of


class _Kept(NamedTuple):
    table: dict[str, Any]
    key: str
    #: A copy of a tensor, or a number itself.
    value: Any


class Previous:
    def __init__(self, plan: Plan, share: Share | None) -> None:
        """Call it before the write. Without a `share`, anything may be written."""
        self._plan = plan
        routes = [route for taking in share.routes for route in taking] if share else None
        if routes is not None and all(route.replayable for route in routes):
            slots = {landing.slot for route in routes for landing in route.landings}
            places = [(it._parameters if key in it._parameters else it._buffers, key) for it, key in slots]
        else:  # post-load processing also leaves its results in plain attributes; a KV cache is one too
            modules = dict.fromkeys(module for _, module in plan.live.modules)
            places = [(table, key) for it in modules for table in (it._parameters, it._buffers) for key in table]
            places += [(vars(it), key) for it in modules for key in vars(it) if "cache" not in key]
        held = [(table, key, table[key]) for table, key in places]
        tensors = {id(it): it for *_, it in held if isinstance(it, torch.Tensor) and not it.is_meta}
        device = _roomy(plan.device, sum(tensor.nbytes for tensor in tensors.values()))
        copies = {
            key: it.detach().to(device if it.device == plan.device else "cpu", copy=True) for key, it in tensors.items()
        }
        self._kept = [
            _Kept(table, key, copies.get(id(value), value))
            for table, key, value in held
            if id(value) in copies or type(value) in (int, float)
        ]

    def trim(self) -> None:
        """Call it after the write. What that did not change is not ours to put back, such as an adapter's memory."""
        alike = [it for it in self._kept if _same_form(it.table.get(it.key), it.value) and digestible(it.value)]
        before, after = digests_of([it.value for it in alike]), digests_of([it.table[it.key] for it in alike])
        unchanged = {id(it) for it, same in zip(alike, before == after, strict=True) if same}
        self._kept = [it for it in self._kept if id(it) not in unchanged and it.table.get(it.key) is not it.value]

    def restore(self) -> None:
        self._plan.synchronize()
        with self._plan.writing():
            for table, key, value in self._kept:
                if _same_form(table.get(key), value):
                    table[key].copy_(value)
                elif isinstance(value, torch.Tensor):
                    raise RuntimeError(f"a layer's {key} has changed its form, so its old values cannot be put back")
                else:
                    table[key] = value
        self._plan.synchronize()


def _same_form(now: object, kept: object) -> bool:
    if not (isinstance(now, torch.Tensor) and isinstance(kept, torch.Tensor)):
        return False
    return (now.shape, now.dtype, now.is_meta) == (kept.shape, kept.dtype, False)


def _roomy(device: torch.device, size: int) -> torch.device:
    """The engine's own device only if that leaves it plenty."""
    module = torch.get_device_module(device)
    plenty = hasattr(module, "mem_get_info") and module.mem_get_info(device)[0] > 2 * size + (2 << 30)
    return device if plenty else torch.device("cpu")
