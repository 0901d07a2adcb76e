"""Checks a trace against the real loader, on random values and in scratch memory. The model stays as it was."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omnictl.plan.parameters import LiveParameters, Parameters, storage_of
from omnictl.plan.recorder import Copy, region_of, suppressed, written_by
from omnictl.plan.trace import Assignments
from omnictl.shim.model import Model
from omnictl.tensors.boxes import Box, Shape, row_major
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums

_log = logging.getLogger("omnictl")
_BATCH_BYTES = 64 << 20
#: Random values repeat after this many elements. A prime makes it unlikely that two rows of a tensor are equal.
_PERIOD = 65521
#: No two tensors get the same values, so that nothing left in reused memory can pass for a copy.
_seeds = itertools.count()


class TracedTensor(NamedTuple):
    """A checkpoint tensor, and the copies that the trace says the loader makes of it."""

    name: str
    shape: Shape
    dtype: torch.dtype
    copies: Sequence[Copy]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def passing(model: Model, live: LiveParameters, tensors: Sequence[TracedTensor]) -> set[str]:
    """Returns the names of the tensors for which the loader leaves exactly what their recorded copies would."""
    passed = {traced.name for traced in tensors if not traced.copies}
    pending = _batches([traced for traced in tensors if traced.copies])
    if not pending:
        return passed
    with model.tracing(), live.writing():
        held = Parameters([model.module])
        while pending:
            batch = pending.pop()
            try:
                agreeing = _agreeing(model, live, held, batch)
            except Exception:
                _log.debug("the loader failed on random values of %s", batch[0].name, exc_info=True)
                agreeing = set()
            passed |= agreeing
            if len(batch) > 1:  # one tensor may have spoilt the batch, so each failure is tried alone
                pending += [[traced] for traced in batch if traced.name not in agreeing]
    if live.device.type != "cpu":
        torch.get_device_module(live.device).empty_cache()
    return passed


def _batches(tensors: Sequence[TracedTensor]) -> list[list[TracedTensor]]:
    batches: list[list[TracedTensor]] = []
    size = math.inf
    for traced in tensors:
        if size + traced.nbytes > _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(traced)
        size += traced.nbytes
    return batches


def _agreeing(model: Model, live: LiveParameters, held: Parameters, batch: Sequence[TracedTensor]) -> set[str]:
    """Runs the loader on random values, replays the recorded copies, and names the tensors on which both agree."""
    written = dict.fromkeys(copy.span.slot for traced in batch for copy in traced.copies)
    slots = {slot: number for number, slot in enumerate(written)}
    sizes = {storage_of(held.at(slot)): held.at(slot).untyped_storage().nbytes() for slot in slots}
    device = live.room_for(sum(sizes.values()) + sum(traced.nbytes for traced in batch))
    scratch = {storage: torch.empty(size, dtype=torch.uint8, device=device) for storage, size in sizes.items()}
    sources = [_random(traced, device) for traced in batch]
    targets = Memory([_twin(held.at(slot), scratch[storage_of(held.at(slot))]) for slot in slots])
    with _moved(held, scratch), _Confined([*scratch.values(), *sources]):
        model.load(iter([(traced.name, source.detach()) for traced, source in zip(batch, sources, strict=True)]))

    reads, replays = [], []
    for index, traced in enumerate(batch):
        whole = Box.whole(traced.shape)
        strides = row_major(traced.shape)
        for copy in traced.copies:
            source = Region(index, whole.offset(copy.box, strides) * traced.dtype.itemsize, strides, traced.dtype)
            target = region_of(copy, copy.box, slots[copy.span.slot])
            reads.append(Move(index, traced.shape, *copy.box, target, None, target.dtype))
            replays.append(Move(index, traced.shape, *copy.box, source, target, target.dtype))
    loaded = Sums(len(batch), flags=False)
    replayed = Sums(len(batch), flags=False)
    memory = Memory(sources)
    Copier(reads, targets).run(targets, None, loaded)
    # Digests of the sources would do, but a real replay also compiles the kernel that the first update needs.
    Copier(replays, memory, targets).run(memory, targets, replayed)
    return set(itertools.compress((traced.name for traced in batch), loaded.read()[0] == replayed.read()[0]))


def _random(traced: TracedTensor, device: torch.device) -> torch.Tensor:
    """Finite random values in the tensor's shape and dtype."""
    count = math.prod(traced.shape)
    generator = torch.Generator().manual_seed(next(_seeds))
    values = torch.rand(min(count, _PERIOD), generator=generator, dtype=torch.float32, device="cpu") * 4 - 2
    if traced.dtype == torch.bool:
        values = values > 0
    elif traced.dtype.itemsize == 1:  # these bytes are finite in every such type, and some types have no casts
        values = (values.abs() * 55 + 1).to(torch.uint8).view(traced.dtype)
    else:
        values = (values if traced.dtype.is_floating_point else values.abs() * 10_000).to(traced.dtype)
    period = values.view(torch.uint8).to(device)
    repeated = period.expand(-(-count // len(values)), -1).contiguous()
    return repeated.view(-1).view(traced.dtype)[:count].view(traced.shape)


def _twin(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """A tensor that lies in `memory` as `tensor` lies in its own storage."""
    with torch.inference_mode(tensor.is_inference()):
        empty = torch.empty(0, dtype=tensor.dtype, device=memory.device)
        return empty.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def _moved(held: Parameters, scratch: dict[int, torch.Tensor]) -> Iterator[None]:
    """Points the parameters on `scratch`'s storages at that memory, in place: a loader may have kept the objects."""
    before = Assignments(held)
    storages = list(map(storage_of, held.tensors))
    try:
        for slot, tensor, storage in zip(held.slots, held.tensors, storages, strict=True):
            if storage not in scratch:
                continue
            twin = _twin(tensor, scratch[storage])
            if tensor.is_meta:  # `data` cannot leave the meta device
                stand_in = torch.Tensor._make_subclass(type(tensor), twin)
                vars(stand_in).update(vars(tensor))
                slot.table()[slot.key] = stand_in
            else:
                tensor.data = twin
        yield
    finally:
        before.restore()


class _Confined(TorchDispatchMode):
    """Suppresses every write but those to the given tensors and to new ones."""

    def __init__(self, writable: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._writable: dict[int, StorageWeakRef] = {}
        self._allow(writable)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            targets = written_by(func, args, kwargs)
            if not all(storage_of(target) in self._writable for target in targets):
                return suppressed(func, targets)
        result = func(*args, **kwargs)
        given = {storage_of(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self._allow([tensor for tensor in made if storage_of(tensor) not in given])
        return result

    def _allow(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self._writable[storage_of(tensor)] = StorageWeakRef(tensor.untyped_storage())  # keeps the id unique
