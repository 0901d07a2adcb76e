"""Refuses a generator that goes on reading parameters after their optimizer has stepped.

It may yield casts or gathered copies, which do not tell where they came from. So once an optimizer has stepped, the
torch calls that the generator makes are watched. One that yields a snapshot makes none on the parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from omnictl.errors import Error, Reason
from omnictl.owner.steps import StepWatcher
from omnictl.sources.layout import is_dtensor, unwrapped

_END = object()


def of_one_step(items: Iterable[Any]) -> Iterator[Any]:
    """Yields the same items, or raises SOURCE_CHANGED. A step that the generator itself makes does not count."""
    iterator = iter(items)
    watcher = StepWatcher()
    reader = watcher.thread
    for item in iterator:
        watcher.thread = 0  # while the consumer runs, a step in any thread counts
        yield item
        watcher.thread = reader
        if watcher.optimizers:
            break
    else:
        return
    reads = _Reads(watcher)
    while True:
        with reads:
            item = next(iterator, _END)
        if reads.found or reads.stepped(item):
            raise Error(
                Reason.SOURCE_CHANGED,
                "the optimizer stepped while the generator was reading its parameters; step after the call returns, "
                "or send a copy that was made beforehand",
            )
        if item is _END:
            return
        yield item


class _Reads(torch.overrides.TorchFunctionMode):
    """Notices a torch call that reads a parameter of an optimizer which has stepped."""

    def __init__(self, watcher: StepWatcher) -> None:
        super().__init__()
        self.found = False
        self._watcher = watcher
        self._optimizers = 0
        self._storages: set[int] = set()

    def stepped(self, values: Any) -> bool:
        """Whether any tensor among `values` lies in a parameter of an optimizer that has stepped."""
        optimizers = list(self._watcher.optimizers)
        if len(optimizers) != self._optimizers:
            groups = (group for optimizer in optimizers for group in optimizer.param_groups)
            self._storages = {_storage(parameter) for group in groups for parameter in group["params"]} - {0}
            self._optimizers = len(optimizers)
        tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
        return not self._storages.isdisjoint(map(_storage, tensors))

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and self.stepped((args, kwargs)):
            self.found = True
        return result


def _storage(tensor: Any) -> int:
    tensor = unwrapped(tensor._local_tensor if is_dtensor(tensor) else tensor)
    dense = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if dense else 0
