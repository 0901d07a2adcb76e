"""What a write replaced, kept so that it can be put back. It copies memory, so repacked layers return as they were."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from omnictl.plan.plan import Plan, RankManifest
from omnictl.tensors.inspect import digestible, digests_of


class _Kept(NamedTuple):
    """The old value of a module's parameter, buffer or attribute."""

    table: dict[str, Any]
    key: str
    #: A copy of a tensor, or a number itself.
    value: Any

    @property
    def now(self) -> Any:
        return self.table.get(self.key)


class Previous:
    """A copy of all that one write may change."""

    def __init__(self, plan: Plan, manifest: RankManifest | None) -> None:
        """Call it before the write. Without a `manifest`, anything may be written."""
        self._live = plan.live
        routes = [route for taking in manifest.routes for route in taking] if manifest else None
        places: list[tuple[dict[str, Any], str]] = []
        if routes is not None and all(route.readable for route in routes):
            slots = {span.slot for route in routes for span in route.spans}
            places += [(slot.table(), slot.key) for slot in slots]
        else:  # post-load processing also leaves its results in plain attributes; a KV cache is one too
            for module in dict.fromkeys(module for _, module in plan.live.modules):
                places += [(table, key) for table in (module._parameters, module._buffers) for key in table]
                places += [(vars(module), key) for key in vars(module) if "cache" not in key]
            for model in plan.models:
                places += [({"kernel's tensor": tensor}, "kernel's tensor") for tensor in model.model.kernel_tensors()]
        held = [(table, key, table[key]) for table, key in places]
        tensors = {id(value): value for *_, value in held if isinstance(value, torch.Tensor) and not value.is_meta}
        device = plan.live.room_for(sum(tensor.nbytes for tensor in tensors.values()))
        copies = {
            key: tensor.detach().to(device if tensor.device == plan.device else "cpu", copy=True)
            for key, tensor in tensors.items()
        }
        self._kept = [
            _Kept(table, key, copies.get(id(value), value))
            for table, key, value in held
            if id(value) in copies or type(value) in (int, float)
        ]

    def trim(self) -> None:
        """Drops the copies of what the write did not change.

        Those are not ours to put back, such as an adapter's memory.
        """
        alike = [kept for kept in self._kept if _same_form(kept.now, kept.value) and digestible(kept.value)]
        before = digests_of([kept.value for kept in alike])
        after = digests_of([kept.now for kept in alike])
        unchanged = {id(kept) for kept, same in zip(alike, before == after, strict=True) if same}
        self._kept = [kept for kept in self._kept if id(kept) not in unchanged and kept.now is not kept.value]

    def restore(self) -> None:
        self._live.synchronize()
        with self._live.writing():
            for table, key, value in self._kept:
                if _same_form(table.get(key), value):
                    table[key].copy_(value)
                elif isinstance(value, torch.Tensor):
                    raise RuntimeError(f"a layer's {key} has changed its form, so its old values cannot be put back")
                else:
                    table[key] = value
        self._live.synchronize()


def _same_form(now: object, kept: object) -> bool:
    if not (isinstance(now, torch.Tensor) and isinstance(kept, torch.Tensor)):
        return False
    return (now.shape, now.dtype, now.is_meta) == (kept.shape, kept.dtype, False)
