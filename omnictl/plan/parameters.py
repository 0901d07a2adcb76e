"""The parameters and buffers of a rank, and whether they are still where they were."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from omnictl.tensors.copy import Memory


class Slot(NamedTuple):
    """A module's attribute that holds a tensor. It outlasts the tensor, and any wrapper that renames the layer."""

    module: torch.nn.Module
    key: str

    def table(self) -> dict[str, Any]:
        """The dict in which the module keeps the tensor."""
        return self.module._parameters if self.key in self.module._parameters else self.module._buffers


class Span(NamedTuple):
    """Some elements of a parameter, from `offset` bytes after its first."""

    slot: Slot
    offset: int
    count: int  # type: ignore[assignment]
    dtype: torch.dtype


class Parameters:
    """A model's parameters and buffers, as they are now."""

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

    def at(self, slot: Slot) -> torch.Tensor:
        return self.tensors[self.index[slot]]

    def view(self, span: Span, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
        held = self.at(span.slot)
        start = (held.storage_offset() * held.element_size() + span.offset) // span.dtype.itemsize
        return torch.empty(0, dtype=span.dtype, device=held.device).set_(held.untyped_storage(), start, shape, strides)


class LiveParameters(Parameters):
    """The parameters that updates write to, whose addresses are followed from one update to the next."""

    def __init__(self, roots: Sequence[torch.nn.Module]) -> None:
        super().__init__(roots)
        self._tables = [slot.table() for slot in self.slots]
        self._keys = [slot.key for slot in self.slots]
        self._children = self._children_now()
        self._geometry = self._geometry_now()
        self._pointers = [tensor.data_ptr() for tensor in self.tensors]
        self._strides = list(map(torch.Tensor.stride, self.tensors))
        self._inference = any(tensor.is_inference() for tensor in self.tensors)
        # An engine that offloads layers empties their parameters between two commands.
        self.memory = Memory(self.tensors, self._pointers).measured()
        sizes: dict[torch.device, int] = {}
        for tensor in self.tensors:
            sizes[tensor.device] = sizes.get(tensor.device, 0) + tensor.nbytes
        #: The device that has most of the parameters' bytes.
        self.device = max(sizes, key=sizes.__getitem__, default=torch.device("cpu"))

    def follow(self) -> bool:
        """Follows tensors to new addresses. False if more than addresses changed, so that a plan no longer holds."""
        tensors: list[Any] = [table.get(key) for table, key in zip(self._tables, self._keys, strict=True)]
        if self._children_now() != self._children or type(None) in set(map(type, tensors)):
            return False
        self.tensors = tensors
        with torch._C.DisableTorchFunctionSubclass():  # vLLM's parameters would run Python for each call
            pointers = list(map(torch.Tensor.data_ptr, tensors))
            if pointers == self._pointers:  # a transpose in place keeps the address
                return list(map(torch.Tensor.stride, tensors)) == self._strides
        if self._geometry_now() != self._geometry:
            return False
        self.memory = Memory(self.tensors, pointers).measured()
        self._pointers = pointers
        return True

    def writing(self) -> contextlib.AbstractContextManager[object]:
        """The mode in which torch allows writes to the parameters."""
        return torch.inference_mode() if self._inference else torch.no_grad()

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Makes the model's device this thread's current one.

        Kernels start there, and a new context would be made there.
        """
        if self.device.type == "cpu":
            return contextlib.nullcontext()
        return torch.get_device_module(self.device).device(self.device)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)

    def room_for(self, size: int) -> torch.device:
        """The model's own device if `size` more bytes leave it plenty, and otherwise the CPU."""
        module = torch.get_device_module(self.device)
        plenty = hasattr(module, "mem_get_info") and module.mem_get_info(self.device)[0] > 2 * size + (2 << 30)
        return self.device if plenty else torch.device("cpu")

    def _children_now(self) -> list[torch.nn.Module | None]:
        return [child for _, module in self.modules for child in module._modules.values()]

    def _geometry_now(self) -> list[object]:
        sharing: dict[int, int] = {}
        geometry: list[object] = []
        for index, tensor in enumerate(self.tensors):
            first = sharing.setdefault(storage_of(tensor), index)
            geometry.append(
                (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.storage_offset(), first)
            )
        return geometry


def storage_of(tensor: torch.Tensor) -> int:
    """An id of the tensor's storage. Views share it, also on the meta device, where there are no addresses."""
    return tensor.untyped_storage()._cdata
