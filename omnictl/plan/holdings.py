"""The parameters and buffers of a rank, and whether they are still where they were."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from omnictl.tensors.copy import Memory


class Slot(NamedTuple):
    """A place for a tensor. It outlasts the tensor, and any wrapper that renames the layer."""

    owner: torch.nn.Module
    key: str


class Holdings:
    def __init__(self, roots: Sequence[torch.nn.Module]) -> None:
        self.modules = [named for root in roots for named in root.named_modules(remove_duplicate=False)]
        self.slots: list[Slot] = []
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        for prefix, module in self.modules:
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and tensor.layout == torch.strided:
                    self.slots.append(Slot(module, key))
                    self.names.append(f"{prefix}.{key}" if prefix else key)
                    self.tensors.append(tensor)
        self.index = {slot: index for index, slot in enumerate(self.slots)}


class LiveHoldings(Holdings):
    """Holdings that are written to, again and again."""

    def __init__(self, roots: Sequence[torch.nn.Module]) -> None:
        super().__init__(roots)
        self._tables = [owner._parameters if key in owner._parameters else owner._buffers for owner, key in self.slots]
        self._keys = [slot.key for slot in self.slots]
        self._children = self._children_now()
        self._geometry = self._geometry_now()
        self._pointers = [tensor.data_ptr() for tensor in self.tensors]
        self._strides = list(map(torch.Tensor.stride, self.tensors))
        self.memory = Memory(self.tensors, self._pointers)

    def follow(self) -> bool:
        """Follows tensors to new addresses. False if more than addresses changed, so that a plan no longer holds."""
        tensors: list[Any] = [table.get(key) for table, key in zip(self._tables, self._keys, strict=True)]
        if self._children_now() != self._children or any(tensor is None for tensor in tensors):
            return False
        self.tensors = tensors
        pointers = [tensor.data_ptr() for tensor in tensors]
        if pointers == self._pointers:  # a transpose in place keeps the address
            return list(map(torch.Tensor.stride, tensors)) == self._strides
        if self._geometry_now() != self._geometry:
            return False
        self._pointers, self.memory = pointers, Memory(self.tensors, pointers)
        return True

    def view(self, landing: Any, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
        held = self.tensors[self.index[landing.slot]]
        start = (held.storage_offset() * held.element_size() + landing.offset) // landing.dtype.itemsize
        empty = torch.empty(0, dtype=landing.dtype, device=held.device)
        return empty.set_(held.untyped_storage(), start, shape, strides)

    def device(self) -> torch.device:
        """Where most of the bytes are."""
        sizes: dict[torch.device, int] = {}
        for tensor in self.tensors:
            sizes[tensor.device] = sizes.get(tensor.device, 0) + tensor.nbytes
        return max(sizes, key=sizes.__getitem__, default=torch.device("cpu"))

    def _children_now(self) -> list[torch.nn.Module | None]:
        return [child for _, module in self.modules for child in module._modules.values()]

    def _geometry_now(self) -> list[object]:
        sharing: dict[int, int] = {}
        return [
            (it.shape, it.stride(), it.dtype, it.device, it.storage_offset(), sharing.setdefault(storage_of(it), index))
            for index, it in enumerate(self.tensors)
        ]


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for views of one storage, also on the meta device, where there are no addresses."""
    return tensor.untyped_storage()._cdata
