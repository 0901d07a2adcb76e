"""An adapter in one piece of memory, and a way to load the next one like it with no Python for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums

if TYPE_CHECKING:
    from omnictl.shim.model import LoraPair

aten = torch.ops.aten


class PackedAdapter(NamedTuple):
    """All pairs of an adapter in one tensor."""

    #: Every pair's values, on the model's device if it has room. Do not keep it: that memory is only borrowed.
    memory: torch.Tensor
    #: Gives a copy of `memory` on the CPU, to keep and not to change. It waits for the copy, which is on its way.
    on_host: Callable[[], torch.Tensor]
    #: Gives the pairs as views of `memory` or of its copy. Two adapters with the same modules, shapes and scales have
    #: equal `unpack`s, so it can key a cache.
    unpack: Callable[[torch.Tensor], dict[str, LoraPair]]


class Replay:
    """The writes that a function made, to make them again from other memory of the same layout."""

    def __init__(self, recorded: _Recorder, memory: torch.Tensor) -> None:
        covered = {(target.data_ptr(), target.numel()) for target in recorded.targets if target.is_contiguous()}
        fills = [
            (target, value)
            for target, value in recorded.fills
            if not (target.is_contiguous() and (target.data_ptr(), target.numel()) in covered)
        ]
        self._zeroed = [target for target, value in fills if not value]
        self._filled = [(target, value) for target, value in fills if value]
        self._targets = Memory(recorded.targets)
        self._copier = Copier(recorded.moves, Memory([memory]), self._targets)

    @classmethod
    def record(cls, memory: torch.Tensor, function: Callable[[], object]) -> Replay | None:
        """Calls `function`, and records its writes.

        Returns None if it did more than fill tensors with constants and then copy from `memory`.
        """
        with _Recorder(memory) as recorded:
            function()
        return cls(recorded, memory) if recorded.replayable else None

    def run(self, memory: torch.Tensor) -> None:
        """Repeats the writes from `memory`, and returns when `memory` has been read."""
        with torch.inference_mode():
            if self._zeroed:
                torch._foreach_zero_(self._zeroed)
            for target, value in self._filled:
                target.fill_(value)
        self._copier.run(Memory([memory]), self._targets, Sums(0, flags=False))
        self._copier.wait()


class _Recorder(TorchDispatchMode):
    """Records the fills, and the copies from `memory`, that are made while it is active."""

    def __init__(self, memory: torch.Tensor) -> None:
        super().__init__()
        self.replayable = True
        self.fills: list[tuple[torch.Tensor, Any]] = []
        self.moves: list[Move] = []
        self.targets: list[torch.Tensor] = []
        self._memory = memory
        #: The storages that hold something other than zeros by now. A replay zeroes first.
        self._written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.copy_.default and self._in_memory(args[1]):
            self._copy(*args[:2])
        elif func is aten.zero_.default:
            self._fill(args[0], 0)
        elif func in (aten.fill_.Scalar, aten.fill_.Tensor, aten.copy_.default):
            self._fill(*args[:2])
        elif not func.is_view and (func._schema.is_mutable or any(map(self._in_memory, tree_leaves((args, kwargs))))):
            self.replayable = False
        return func(*args, **(kwargs or {}))

    def _in_memory(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and _storage(value) == _storage(self._memory)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if (target.shape, target.dtype) != (source.shape, source.dtype) or self._in_memory(target):
            self.replayable = False
            return
        box, dtype = Box.whole(source.shape), source.dtype
        origin = Region(0, source.data_ptr() - self._memory.data_ptr(), source.stride(), dtype)
        self.moves.append(
            Move(-1, box.extent, *box, origin, Region(len(self.targets), 0, target.stride(), dtype), dtype)
        )
        self.targets.append(target)
        self._written.add(_storage(target))

    def _fill(self, target: torch.Tensor, value: Any) -> None:
        varies = isinstance(value, torch.Tensor) and (value.dim() > 0 or self._in_memory(value))
        if varies or self._in_memory(target) or _storage(target) in self._written:
            self.replayable = False
            return
        value = value.item() if isinstance(value, torch.Tensor) else value
        self.fills.append((target, value))
        if value:
            self._written.add(_storage(target))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
