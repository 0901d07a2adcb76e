"""Notices that another thread steps an optimizer while a stream yields its parameters.

A stream can be read only once, and may change the tensors that it has yielded. So neither a second reading nor torch's
version counters can tell that it is a mix of two steps.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_watchers: list[weakref.ref[StepWatcher]] = []


class StepWatcher:
    """Records the optimizers that other threads step, from when it is made until it is dropped."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.optimizers: set[torch.optim.Optimizer] = set()
        _watchers.append(weakref.ref(self, _watchers.remove))

    def stepped(self, addresses: Sequence[int]) -> list[int]:
        """Returns the indices of the storages that hold a parameter of an optimizer which has stepped meanwhile."""
        storages: set[int] = set()
        for optimizer in list(self.optimizers):
            for group in optimizer.param_groups:
                dense = (parameter for parameter in group["params"] if type(parameter.data) is torch.Tensor)
                storages.update(parameter.untyped_storage().data_ptr() for parameter in dense if parameter.numel())
        return [index for index, address in enumerate(addresses) if address in storages] if storages else []


def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for reference in list(_watchers):
        watcher = reference()
        if watcher and watcher.thread != threading.get_ident():
            watcher.optimizers.add(optimizer)


# These stay registered: removing a hook while another thread runs it would raise in that thread's step.
register_optimizer_step_pre_hook(_note_step)
register_optimizer_step_post_hook(_note_step)
