"""Which of a module's tensors goes under which checkpoint name, worked out once and checked at every use.

A layout holds positions, never modules or tensors, so it keeps no memory alive. Not even weak references to tensors
would do: `torch.utils.swap_tensors` refuses a tensor that has one.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from omnictl.errors import Error, Reason
from omnictl.shard import Shard
from omnictl.sources.conversion import Conversion, Split, geometry_of
from omnictl.sources.names import fused_among
from omnictl.sources.partitions import Partition, partitioned_tables
from omnictl.sources.spelling import VARIABLE
from omnictl.sources.tree import Node, is_a, is_adapter_layer, is_trained_copy, peft_configs, walk

_MAX_DEPTH = 100
_CHILDREN, _PARAMETERS, _BUFFERS = map(attrgetter, ("_modules", "_parameters", "_buffers"))
_layouts: weakref.WeakKeyDictionary[nn.Module, ModuleLayout] = weakref.WeakKeyDictionary()


class Scan:
    """A tree's modules and tensors as they are now. They are gathered with next to no Python work for each."""

    def __init__(self, root: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        keys: list[list[str]] = []
        level = [root]
        while level:
            if len(keys) > _MAX_DEPTH:
                raise Error(Reason.INVALID_ARGUMENT, "the module contains itself; send a mapping of its tensors")
            self.modules += level
            children = list(filter(None, map(_CHILDREN, level)))
            keys.append(list(chain.from_iterable(children)))
            level = [child for table in children for child in table.values() if child is not None]
        self._partitioned = partitioned_tables(self.modules)
        parameters = map(self.parameters_of if self._partitioned else _PARAMETERS, self.modules)
        self.tables: list[dict[str, Any]] = [*filter(None, parameters), *filter(None, map(_BUFFERS, self.modules))]
        self.tensors: list[Any] = [tensor for table in self.tables for tensor in table.values()]
        try:
            addresses = [tensor is not None and (tensor.data_ptr() or -id(tensor)) for tensor in self.tensors]
        except RuntimeError:  # sparse tensors and some subclasses have no address
            addresses = [tensor is not None and -id(tensor) for tensor in self.tensors]
        last = dict(zip(addresses, range(len(addresses)), strict=True))
        #: Tensors with the same number here start at the same address. Moving a model leaves these as they were.
        self.sharing = list(map(last.__getitem__, addresses))
        self.signature = (
            list(map(weakref.ref, self.modules)),
            keys,
            list(map(len if self._partitioned else id, self.tables)),
            list(chain.from_iterable(self.tables)),
            self.sharing,
            last.get(False),
        )

    def parameters_of(self, module: nn.Module) -> dict[str, Any]:
        """Returns the module's own parameters, with a `Partition` for each that FSDP1 or ZeRO-3 has flattened."""
        return self._partitioned.get(id(module), module._parameters)


class ModuleLayout:
    """Maps a module's tensors to checkpoint names.

    Names here are the unwrapped model's own, in memory, unless they are said to be the checkpoint's.
    """

    def __init__(self, scan: Scan) -> None:
        self._signature = scan.signature
        nodes = list(walk(scan.modules[0]))
        number = {id(module): index for index, module in enumerate(scan.modules)}
        #: Positions in `Scan.modules` of the layers whose matrix FSDP1 manages under its own name (use_orig_params).
        self._flattened = [
            index
            for index, module in enumerate(scan.modules)
            if isinstance(module, nn.Linear | nn.Embedding)
            and hasattr(module._parameters.get("weight"), "_fsdp_flattened")
        ]
        self._check_whole(scan)
        #: Each tensor's position in `Scan.tensors`.
        self.slots = _slots(scan, nodes)
        #: Positions in `Scan.modules` of PEFT's layers, by the prefix of the module that they wrap, outermost first.
        self.adapted: dict[str, list[int]] = {}
        for node in nodes:
            layers = [wrapper for wrapper in node.wrappers if is_adapter_layer(wrapper) or is_trained_copy(wrapper)]
            if layers:
                self.adapted[node.prefix] = [number[id(layer)] for layer in layers]
        self._configured = [
            (number[id(node.module)], [number[id(wrapper)] for wrapper in node.wrappers])
            for node in nodes
            if not node.prefix or peft_configs(node)
        ]
        self.has_adapters = bool(self.adapted or self.peft_configs(scan))
        models = _outermost_models(nodes)
        #: Each tied name that is dropped, with the one that is kept.
        self.tied = _ties(scan, self.slots, models)
        #: Checkpoint names of the tensors that keep their shape.
        self.renamed = {name: name for name in self.slots}
        self.split: dict[str, Split] = {}
        self.computed: list[tuple[int, Conversion]] = []
        for node in models:
            own = {name: scan.tensors[slot] for name, slot in self.slots.items() if name.startswith(node.prefix)}
            conversion = Conversion(node.module, node.prefix, own)
            for name in (*conversion.split, *conversion.computed):
                del self.renamed[name]
            self.renamed.update(conversion.renamed)
            self.split.update(conversion.split)
            if conversion.computed:
                self.computed.append((number[id(node.module)], conversion))

        #: The same as `tied`, by checkpoint name.
        self.aliases = {self.renamed.get(name, name): self.renamed.get(kept, kept) for name, kept in self.tied.items()}
        whole = {new: self.slots[name] for name, new in self.renamed.items() if name not in self.tied}
        self._whole_names = list(whole)
        self._whole_slots = list(whole.values())
        self._order: dict[str, Any] = dict.fromkeys(
            new for name in self.slots if name not in self.tied for new in self._names_for(name)
        )
        self.fused = fused_among(self._order)
        #: Whether an engine may spell the model's names otherwise.
        self.variable = any(map(VARIABLE.search, self._order))

    def fits(self, scan: Scan) -> bool:
        """Whether the layout still describes the module."""
        if scan.signature != self._signature:
            return False
        if self._flattened:
            self._check_whole(scan)
        return all(geometry_of(scan.tensors[self.slots[name]]) == split.geometry for name, split in self.split.items())

    def peft_configs(self, scan: Scan) -> dict[str, Any]:
        found = {}
        for module, wrappers in self._configured:
            found.update(peft_configs(Node("", scan.modules[module], tuple(scan.modules[i] for i in wrappers))))
        return found

    def tensors(self, scan: Scan, held: Container[str] = ()) -> dict[str, torch.Tensor]:
        """Returns all tensors by checkpoint name, in the model's order.

        One that the engine has `held` fused stays so.
        """
        found = self._order.copy()
        found.update(zip(self._whole_names, map(scan.tensors.__getitem__, self._whole_slots), strict=True))
        for name, split in self.split.items():
            if name in self.tied:
                continue
            tensor = scan.tensors[self.slots[name]]
            if is_sharded(tensor) or self.stays_fused(name, held):
                for part in self._names_for(name):
                    del found[part]
                found[name] = tensor
            else:
                found.update(split.views(tensor))
        if self.computed:
            found.update(self.compute(scan, {name: scan.tensors[slot] for name, slot in self.slots.items()}))
        return found

    def stays_fused(self, name: str, held: Container[str]) -> bool:
        return name in held and self.split[name].runs[0].names[0] not in held

    def parts(self, name: str, tensor: torch.Tensor, held: Container[str] = ()) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields what the checkpoint has for one tensor that needs no computing. A sharded tensor stays fused."""
        if name in self.split and not is_sharded(tensor) and not self.stays_fused(name, held):
            return self.split[name].views(tensor)
        return iter([(self.renamed.get(name, name), tensor)])

    def compute(self, scan: Scan, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """Computes the checkpoint's tensors that no view can give."""
        for model, conversion in self.computed:
            own: dict[str, Any] = {name: tensors[name] for name in conversion.computed if name not in self.tied}
            own |= {name: tensor.full_tensor() for name, tensor in own.items() if isinstance(tensor, Partition)}
            yield from conversion.revert(scan.modules[model], own).items()

    def _check_whole(self, scan: Scan) -> None:
        """Refuses a module inside FSDP1's wrapper, which alone knows this rank's range of a flattened parameter."""
        weights = (scan.parameters_of(scan.modules[index])["weight"] for index in self._flattened)
        if any(len(weight.shape) == 1 for weight in weights) or any("_flat_param" in table for table in scan.tables):
            raise Error(
                Reason.INVALID_ARGUMENT,
                "FSDP1 has flattened this module's parameters; pass the FullyShardedDataParallel that wraps it",
            )

    def _names_for(self, name: str) -> list[str]:
        if name in self.split:
            return [part for run in self.split[name].runs for part in run.names]
        return [self.renamed[name]] if name in self.renamed else []


def layout_of(module: nn.Module) -> tuple[ModuleLayout, Scan]:
    scan = Scan(module)
    layout = _layouts.get(module)
    if layout is None or not layout.fits(scan):
        layout = _layouts[module] = ModuleLayout(scan)
    return layout, scan


def is_dtensor(tensor: object) -> bool:
    return is_a(tensor, "torch.distributed.tensor", "DTensor")


def is_sharded(tensor: object) -> bool:
    """Whether the value stands for a whole tensor that the trainer's ranks can gather."""
    return isinstance(tensor, Partition) or is_dtensor(tensor)


def local_part(tensor: Any) -> Any:
    if isinstance(tensor, Shard):
        return tensor.tensor
    return unwrapped(tensor.detach().to_local() if is_dtensor(tensor) else tensor)


def unwrapped(tensor: Any) -> Any:
    """Takes a weight out of torchao's float8 wrapper, which keeps it in full precision and casts it when gathered."""
    return tensor._tensor if is_a(tensor, "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor") else tensor


def _slots(scan: Scan, nodes: list[Node]) -> dict[str, int]:
    starts = {}
    position = 0
    for table in scan.tables:
        starts[id(table)] = position
        position += len(table)
    slots = {}
    for prefix, module, _ in nodes:
        for table in (scan.parameters_of(module), module._buffers):
            for index, (name, tensor) in enumerate(table.items()):
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    slots[prefix + name] = starts[id(table)] + index
    return slots


def _outermost_models(nodes: list[Node]) -> list[Node]:
    models: list[Node] = []
    for node in nodes:
        inside = models and node.prefix.startswith(models[-1].prefix)
        if not inside and is_a(node.module, "transformers.modeling_utils", "PreTrainedModel"):
            models.append(node)
    return models


def _ties(scan: Scan, slots: dict[str, int], models: list[Node]) -> dict[str, str]:
    """Maps each tied name to the name that is kept, which is the one that transformers saves where it says so."""
    unsaved = {node.prefix + name for node in models for name in getattr(node.module, "all_tied_weights_keys", ())}
    groups = defaultdict(list)
    for name in sorted(slots, key=unsaved.__contains__):
        groups[scan.sharing[slots[name]]].append(name)
    tied = {}
    for names in groups.values():
        for index, name in enumerate(names):
            tensor = scan.tensors[slots[name]]
            if kept := next((other for other in names[:index] if _same(scan.tensors[slots[other]], tensor)), None):
                tied[name] = kept
    return tied


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if is_sharded(a) or is_sharded(b):
        return a is b
    return a is b or ((a.dtype, a.device, geometry_of(a)) == (b.dtype, b.device, geometry_of(b)) and a.numel() > 0)
