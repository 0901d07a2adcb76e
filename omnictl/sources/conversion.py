"""Undoes what transformers does to a checkpoint as it loads it: renames, and fusions such as packed experts.

transformers' own reversal runs once, on meta tensors and without its calls to `contiguous`. What comes out as a view
is kept as a shape, strides and an offset, to be applied to the live tensor.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from omnictl.errors import Error, Reason
from omnictl.sources.tree import is_a, wrapped

Geometry = tuple[torch.Size, tuple[int, ...]]


@dataclass
class _Run:
    """Views of one shape at evenly spaced offsets, which one `unbind` makes."""

    geometry: Geometry
    offset: int
    step: int = 0
    names: list[str] = field(default_factory=list)


@dataclass
class Split:
    """How one fused tensor falls into a checkpoint's tensors."""

    geometry: Geometry
    runs: list[_Run]

    def views(self, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        tensor = tensor.detach()
        if geometry_of(tensor) != self.geometry:  # a merged or gathered copy may have other strides
            tensor = tensor.new_empty_strided(*self.geometry).copy_(tensor)
        for run in self.runs:
            shape, strides = run.geometry
            stack = tensor.as_strided(
                (len(run.names), *shape), (run.step, *strides), tensor.storage_offset() + run.offset
            )
            yield from zip(run.names, stack.unbind(0), strict=True)


class Conversion:
    """What becomes of each tensor of one transformers model. It refers to no module and no tensor."""

    def __init__(self, model: torch.nn.Module, prefix: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self._prefix = prefix
        #: Tensors that only change their name.
        self.renamed: dict[str, str] = {}
        self.split: dict[str, Split] = {}
        #: Tensors from which the checkpoint's must be computed.
        self.computed: list[str] = []

        stand_ins = {
            name: torch.empty_strided(*geometry_of(tensor), dtype=tensor.dtype, device="meta")
            for name, tensor in tensors.items()
        }
        parts = defaultdict(list)
        for name, part in self.revert(model, stand_ins).items():
            parts[part.untyped_storage()._cdata].append((name, part))
        for name, whole in stand_ins.items():
            own = parts[whole.untyped_storage()._cdata]
            if len(own) == 1 and geometry_of(own[0][1]) == geometry_of(whole):
                self.renamed[name] = own[0][0]
            elif own and sum(part.numel() for _, part in own) == whole.numel():
                self.split[name] = Split(geometry_of(whole), _runs(own))
            else:
                self.computed.append(name)

    def revert(self, model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs transformers' own reversal, which returns the tensors as the checkpoint has them."""
        try:
            from transformers.core_model_loading import revert_weight_conversion
        except ImportError:  # before version 5, transformers fused nothing
            return dict(tensors)
        own = {name.removeprefix(self._prefix): tensor for name, tensor in tensors.items()}
        try:
            with torch.no_grad(), _KeepViews():
                reverted = revert_weight_conversion(_plain(model), own)
        except Exception as error:
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"transformers cannot give {type(model).__name__} its checkpoint's names ({error!r}); "
                "send a mapping with those names",
            ) from error
        return {self._prefix + name: tensor for name, tensor in reverted.items()}


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tensor.shape, tensor.stride()


def _plain(module: Any) -> Any:
    """Returns the tree as transformers built it: FSDP and PEFT hide classes and parameters that conversions need."""
    while (inner := wrapped(module)) is not None:
        module = inner
    children = {name: None if child is None else _plain(child) for name, child in module._modules.items()}
    sharded = is_a(module, "torch.distributed.fsdp", "FSDPModule")
    if not sharded and all(map(operator.is_, children.values(), module._modules.values())):
        return module
    twin: Any = object.__new__(type(module).__bases__[-1] if sharded else type(module))
    vars(twin).update(vars(module), _modules=children)
    return twin


class _KeepViews(torch.overrides.TorchFunctionMode):
    """Makes `contiguous` do nothing, so that a view stays a view."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})


def _runs(parts: list[tuple[str, torch.Tensor]]) -> list[_Run]:
    runs: list[_Run] = []
    for name, part in sorted(parts, key=lambda item: item[1].storage_offset()):
        geometry = geometry_of(part)
        offset = int(part.storage_offset())
        last = runs[-1] if runs and runs[-1].geometry == geometry else None
        if last and len(last.names) == 1:
            last.step = offset - last.offset
        if last and offset == last.offset + last.step * len(last.names):
            last.names.append(name)
        else:
            runs.append(_Run(geometry, offset, names=[name]))
    return runs
