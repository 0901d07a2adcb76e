"""Watches a loader's tensor operations, suppresses its writes, and records where each checkpoint tensor goes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from omnictl.plan.parameters import Parameters, Slot, Span, storage_of
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.copy import Region
from omnictl.tensors.dtypes import fits

aten = torch.ops.aten


class Copy(NamedTuple):
    """A box of a checkpoint tensor that is copied as it is. `strides` are the target's, in the box's dimensions."""

    box: Box
    span: Span
    strides: Shape


class Fill(NamedTuple):
    """A constant that the loader writes, such as the padding of a vocabulary."""

    span: Span
    shape: Shape
    strides: Shape
    value: float


@dataclasses.dataclass
class Trace:
    """What the loader did with one checkpoint tensor."""

    shape: Shape
    copies: list[Copy] = dataclasses.field(default_factory=list)
    spans: set[Span] = dataclasses.field(default_factory=set)
    #: Whether the loader did more than copy the tensor, and which other tensors it combined it with.
    computed: bool = False
    companions: set[str] = dataclasses.field(default_factory=set)


class Recorder(TorchDispatchMode):
    """While it is active, no operation changes a parameter, and `traces` fills with what would have been written."""

    def __init__(self, parameters: Parameters, sources: dict[str, torch.Tensor]) -> None:
        """`sources` are row-major meta tensors, each with a storage of its own."""
        super().__init__()
        self.traces = {name: Trace(tuple(source.shape)) for name, source in sources.items()}
        self.fills: set[Fill] = set()
        #: Parameters that the loader reads, or changes other than from the checkpoint.
        self.involved: set[Slot] = set()
        self._held: dict[int, list[tuple[Slot, torch.Tensor]]] = {}
        for slot, tensor in zip(parameters.slots, parameters.tensors, strict=True):
            self._held.setdefault(storage_of(tensor), []).append((slot, tensor))
        self._sources = {storage_of(source): (name, source.dtype) for name, source in sources.items()}
        #: For each storage, the checkpoint tensors that its values depend on.
        self._taint = {storage: {name} for storage, (name, _) in self._sources.items()}
        #: For a clone or a cast of a source, the view of the source that has the same values.
        self._originals: dict[tuple[Any, ...], torch.Tensor] = {}
        self._temporary: dict[int, StorageWeakRef] = {}
        #: The checkpoint tensors that have been read as Python numbers, which the next fill is taken to write.
        self._scalar: set[str] = set()

    def depends_on(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        """The names of the checkpoint tensors that the values of `tensors` come from."""
        return {name for tensor in tensors for name in self._taint.get(storage_of(tensor), ())}

    def computed(self, names: set[str], span: Span | None = None) -> None:
        """Notes that the loader computes with these checkpoint tensors together, and writes the result to `span`."""
        for name in names:
            trace = self.traces[name]
            trace.computed = True
            trace.companions |= names - {name}
            if span:
                trace.spans.add(span)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # in inference mode, `narrow` and `to` arrive whole
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or func is aten._unsafe_view.default:
            return self._view(func, args, kwargs)
        if func is aten.copy_.default:
            return self._copy(args[0], args[1])
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func._schema.is_mutable:
            return self._mutate(func, args, kwargs, tensors)
        return self._compute(func, args, kwargs, tensors)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if self._originals and (original := self._originals.get(_key(args[0]))) is not None:
            try:
                views = tree_leaves(func(original, *args[1:], **kwargs))
            except RuntimeError:
                return result
            if func not in (aten.view.dtype, aten.as_strided.default):  # these depend on how the values are stored
                self._originals.update(zip(map(_key, tree_leaves(result)), views, strict=True))
        return result

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        original = self._original(source)
        span = self._span(target)
        if original is None or span is None:
            return self._mutate(aten.copy_.default, (target, source), {}, [target, source])
        if [size for size in target.shape if size != 1] != [size for size in source.shape if size != 1]:
            raise AssertionError(f"a {list(source.shape)} part of it does not fit a {list(target.shape)} parameter")
        name, dtype = self._sources[storage_of(original)]
        trace = self.traces[name]
        trace.spans.add(span)
        if target.numel():
            plain = fits(dtype, target.dtype) and source.dtype in (dtype, target.dtype)
            if plain and (placed := _place(trace.shape, original, target)):
                trace.copies.append(Copy(placed[0], span, placed[1]))
            else:
                trace.computed = True
        return target

    def _mutate(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        targets = written_by(func, args, kwargs)
        names = self.depends_on(tensors)
        if func in (aten.fill_.Scalar, aten.zero_.default) and (span := self._span(args[0])):
            if not self._scalar:
                value = args[1] if len(args) > 1 else 0
                self.fills.add(Fill(span, tuple(args[0].shape), args[0].stride(), value))
                return args[0]
            names, self._scalar = self._scalar, set()
        written_from_checkpoint = {id(target) for target in targets} if names else set()
        self._involve(tensor for tensor in tensors if id(tensor) not in written_from_checkpoint)
        if not names and all(storage_of(target) in self._temporary for target in targets):
            return func(*args, **kwargs)
        for target in targets:
            span = self._span(target)
            self.computed(names, span)
            if span is None:
                self._taint[storage_of(target)] = names | self.depends_on([target])
                if target.is_meta and torch.Tag.inplace_view in func.tags:
                    return func(*args, **kwargs)
        return suppressed(func, targets)

    def _compute(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        names = self.depends_on(tensors)
        self._involve(tensors)
        if names and func is aten._local_scalar_dense.default:
            self.computed(names)
            self._scalar = self._scalar | names
            return 1.0 if args[0].is_floating_point() else 1
        if names:
            args = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
            kwargs = kwargs | {key: new for key, new in (("device", "meta"), ("pin_memory", None)) if key in kwargs}
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._temporary[storage_of(tensor)] = StorageWeakRef(tensor.untyped_storage())  # keeps the id unique
                self._taint[storage_of(tensor)] = names
        original = self._original(args[0]) if names and func in (aten.clone.default, aten._to_copy.default) else None
        if (
            original is not None
            and args[0].dtype in (original.dtype, result.dtype)
            and fits(original.dtype, result.dtype)
        ):
            self._originals[_key(result)] = original
        else:
            self.computed(names)
        return result

    def _original(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The view of a checkpoint tensor that has the same values as `tensor`, if there is one."""
        source = self._sources.get(storage_of(tensor))
        return tensor if source and source[1] == tensor.dtype else self._originals.get(_key(tensor))

    def _involve(self, tensors: Iterable[torch.Tensor]) -> None:
        self.involved.update(span.slot for span in map(self._span, tensors) if span)

    def _span(self, view: torch.Tensor) -> Span | None:
        """The part of a parameter that `view` is, if any.

        Parameters may share a storage, as tied ones or as neighbours in a flat buffer.
        """
        start = view.storage_offset() * view.element_size()
        offsets = [
            (int(start - held.storage_offset() * held.element_size()), slot)
            for slot, held in self._held.get(storage_of(view), ())
        ]
        if not offsets:
            return None
        offset, slot = min(offsets, key=lambda found: (found[0] < 0, abs(found[0])))
        return Span(slot, offset, view.numel(), view.dtype)


def region_of(copy: Copy, part: Box, base: int) -> Region:
    """Where a part of a copy's box goes, in a memory whose tensor number `base` is the copy's parameter."""
    span = copy.span
    return Region(
        base, span.offset + copy.box.offset(part, copy.strides) * span.dtype.itemsize, copy.strides, span.dtype
    )


def written_by(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that an operation changes in place."""
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [
        given.get(argument.name) for argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def suppressed(func: Any, targets: list[torch.Tensor]) -> Any:
    """What an operation that changes `targets` would have returned."""
    returns = func._schema.returns
    if not returns:
        return None
    return targets[0] if len(returns) == 1 else tuple(targets)


@functools.cache
def _is_composite(func: Any) -> bool:
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeImplicitAutograd"
    )


def _key(view: torch.Tensor) -> tuple[Any, ...]:
    return storage_of(view), view.storage_offset(), view.shape, view.stride(), view.dtype


def _place(shape: Shape, source: torch.Tensor, target: torch.Tensor) -> tuple[Box, Shape] | None:
    """The box of a row-major tensor that `source` views, and the target's strides along it. None if it is no box."""
    steps, whole = row_major(shape), Box.whole(shape)
    if source.numel() == whole.size and source.is_contiguous() and target.is_contiguous():
        return whole, steps
    origin = tuple(source.storage_offset() // step % size for step, size in zip(steps, shape, strict=True))
    extent = [1] * len(shape)
    strides = [1] * len(shape)
    free = {step: dimension for dimension, step in enumerate(steps) if shape[dimension] > 1}
    along = [
        [(size, step) for size, step in zip(view.shape, view.stride(), strict=True) if size != 1]
        for view in (source, target)
    ]
    for (size, step), (_, stride) in zip(*along, strict=True):
        dimension = free.pop(step, None)
        if dimension is None or origin[dimension] + size > shape[dimension]:
            return None
        extent[dimension] = size
        strides[dimension] = stride
    return Box(origin, tuple(extent)), tuple(strides)
