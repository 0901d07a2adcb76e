"""Gets the tensors out of whatever the caller passed, under their checkpoint's names."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, as_error, listing
from omnictl.shard import shards_in
from omnictl.sources.checkpoint import Checkpoint, read_checkpoint
from omnictl.sources.formats import Listing
from omnictl.sources.generators import of_one_step
from omnictl.sources.layout import ModuleLayout, Scan, is_sharded, layout_of, unwrapped
from omnictl.sources.merge import check_base, merged_tensors
from omnictl.sources.module import module_aliases, unfuse
from omnictl.sources.names import Patterns, is_ignored, names_of, patterns_of, treatment_of
from omnictl.sources.originals import Originals
from omnictl.sources.shards import Splitter, gathered, gathering, local_shards
from omnictl.sources.spelling import PACKED, Shapes, Spelling, spelling_of
from omnictl.sources.unsent import UnsentAdapter

Pair = tuple[str, torch.Tensor]
Pairs = Iterator[Pair]
#: Lists the engines' tensors. It may cost a call, so a mapping asks only if its names leave something open.
ListTensors = Callable[[], Listing]

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_NO_NAMES: Shapes = {}
_REMEMBERED_NAMES = 1 << 18


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the caller has said about which of a source's tensors to send."""

    component: str = ""
    merge: bool | None = None
    ignore: Sequence[str] = ()


@dataclasses.dataclass
class TensorMap:
    """A source whose tensors all exist at once."""

    #: Each value is a tensor, or a list of shards.
    tensors: Mapping[str, Any]
    #: Whether some values are shards, and whether those come from a library that shards over the default group.
    sharded: bool = False
    collective: bool = False
    #: Set if some values are copies, to notice a change in what they were made from.
    originals: Originals | None = None
    repeatable = True


@dataclasses.dataclass
class TensorStream:
    """A source that makes its tensors one by one."""

    tensors: Pairs
    #: Makes the same tensors anew, where that is possible.
    again: Callable[[], Pairs] | None = None
    originals = None
    sharded = False
    repeatable = False


@contextlib.contextmanager
def opened(
    source: Any, selection: Selection, list_tensors: ListTensors, together: bool
) -> Iterator[TensorMap | TensorStream]:
    """Yields all that the source holds, or raises, unless `selection` asks for less.

    `together` says that all the trainer's ranks go through an iterator in step, so that it can gather DTensors.
    """
    merge = selection.merge
    ignore = () if selection.ignore == () else patterns_of(selection.ignore)
    if merge and not isinstance(source, torch.nn.Module):
        raise Error(Reason.INVALID_ARGUMENT, f"merge=True needs a PEFT model, not a {type(source).__name__}")
    if isinstance(source, (str, os.PathLike)):
        with read_checkpoint(source, component=selection.component, merge=merge, ignore=ignore) as checkpoint:
            read = functools.partial(_read, checkpoint, list_tensors, ignore)
            yield TensorStream(read(), read)
    elif merge:
        merged = functools.partial(_merged, source, list_tensors, ignore)
        yield TensorStream(merged(), merged)
    elif isinstance(source, torch.nn.Module):
        yield _from_module(source, merge, list_tensors, ignore)
    elif isinstance(source, (Mapping, list, tuple, ItemsView)):
        yield _from_mapping(source if isinstance(source, Mapping) else _as_mapping(source), merge, list_tensors, ignore)
    elif isinstance(source, Iterable) and not isinstance(source, (torch.Tensor, bytes)):
        engine = list_tensors()
        pairs = _from_iterable(of_one_step(source), merge, spelling_of(engine), ignore, together)
        yield TensorStream(engine.converting(pairs))
    else:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"cannot send a {type(source).__name__}; pass a module, a mapping, (name, tensor) pairs or a path",
        )


def is_collective(source: Any) -> bool:
    """Whether a module or a mapping is sharded over the default group. It never raises."""
    with contextlib.suppress(Error):
        values = Scan(source).tensors if isinstance(source, torch.nn.Module) else ()
        return any(map(is_sharded, source.values() if isinstance(source, Mapping) else values))
    return False


def adapter_map(tensors: Mapping[str, Any]) -> TensorMap:
    return _as_map(tensors, _NO_NAMES, ())


def _read(checkpoint: Checkpoint, list_tensors: ListTensors, ignore: Patterns) -> Pairs:
    engine = list_tensors()
    return engine.converting(_each_fitted(checkpoint.tensors(), spelling_of(engine), ignore))


def _merged(module: torch.nn.Module, list_tensors: ListTensors, ignore: Patterns) -> Pairs:
    held = list_tensors()
    spelling = spelling_of(held)
    tensors = gathering(merged_tensors(module, held), functools.partial(unfuse, module, held=held))
    apart = [(alias, kept) for alias, kept in module_aliases(module).items() if spelling.name(alias) in held]
    untied = (
        (sent_as, tensor)
        for name, tensor in tensors
        for sent_as in (name, *(alias for alias, kept in apart if kept == name))
    )
    return held.converting(_each_fitted(untied, spelling, ignore))


def _from_module(module: torch.nn.Module, merge: bool | None, list_tensors: ListTensors, ignore: Patterns) -> TensorMap:
    layout, scan = layout_of(module)
    if layout.has_adapters:
        check_base(layout, scan, merge)
    held = list_tensors() if layout.variable or layout.aliases else _NO_NAMES
    inputs = {name: scan.tensors[layout.slots[name]] for _, each in layout.computed for name in each.computed}
    originals = Originals(inputs.items()) if inputs else None
    tensors = layout.tensors(scan, held)
    for alias, kept in layout.aliases.items():
        if kept in tensors and spelling_of(held).name(alias) in held:  # the engine keeps apart what the trainer ties
            tensors[alias] = tensors[kept]
    if ignore:
        for name in _ignored(tuple(tensors), ignore):
            del tensors[name]
    if layout.fused:
        tensors = _without_fused(tensors, layout.fused, list_tensors)
    found = _as_map(tensors, held if layout.variable else _NO_NAMES, ignore, layout)
    found.originals = originals
    return found


@functools.lru_cache(maxsize=8)
def _ignored(names: tuple[str, ...], ignore: Patterns) -> list[str]:
    return [name for name in names if is_ignored(ignore, name)]


def _from_mapping(
    tensors: Mapping[str, Any], merge: bool | None, list_tensors: ListTensors, ignore: Patterns
) -> TensorMap:
    names = names_of(tuple(tensors), ignore)
    if names.audited and merge is None:
        unsent = UnsentAdapter()
        for name in names.audited:
            unsent.add(name, tensors[name])
        unsent.finish()
    if names.sent is not None:
        tensors = dict(zip(names.sent.values(), map(tensors.__getitem__, names.sent), strict=True))
    if names.fused:
        tensors = _without_fused(tensors, names.fused, list_tensors)
    return _as_map(tensors, list_tensors() if names.variable else _NO_NAMES, ignore)


def _as_map(
    tensors: Mapping[str, Any], held: Shapes, ignore: Patterns, layout: ModuleLayout | None = None
) -> TensorMap:
    """Fits names and packed experts to the engine's, and turns sharded values into lists of shards.

    `layout` is that of the module, if any, whose sharded tensors are still fused.
    """
    spelling = spelling_of(held)
    changing = _changing(tuple(tensors), spelling) if held else ()
    if not changing and set(map(type, tensors.values())) <= _PLAIN:
        return TensorMap(tensors)
    pairs: list[tuple[str, Any]] = []
    splitter = _splitter(layout, spelling, ignore)
    sharded = False
    for name, value in tensors.items():
        shards = None if type(value) in _PLAIN else local_shards(name, value)
        if shards is None:
            if name in changing:
                pairs += _fitted(name, unwrapped(value), spelling, ignore)
            else:
                pairs.append((name, unwrapped(value)))
            continue
        sharded = True
        parts = collections.defaultdict(list)
        for shard in shards:
            for part_name, part in splitter.split(name, shard):
                parts[part_name].append(part)
        pairs += parts.items()
    fitted = dict(pairs)
    if len(fitted) < len(pairs):
        raise _duplicates(name for name, _ in pairs)
    return TensorMap(fitted, sharded, collective=sharded and any(map(is_sharded, tensors.values())))


@functools.lru_cache(maxsize=8)
def _splitter(layout: ModuleLayout | None, spelling: Spelling, ignore: Patterns) -> Splitter:
    def split(name: str, whole: torch.Tensor) -> list[Pair]:
        parts = layout.parts(name, whole, spelling.shapes) if layout and name in layout.split else [(name, whole)]
        return list(_each_fitted(parts, spelling, ignore))

    return Splitter(split)


@functools.lru_cache(maxsize=8)
def _changing(names: tuple[str, ...], spelling: Spelling) -> frozenset[str]:
    return frozenset(name for name in names if spelling.name(name) != name or PACKED.fullmatch(name))


def _each_fitted(pairs: Iterable[Pair], spelling: Spelling, ignore: Patterns) -> Pairs:
    for name, tensor in pairs:
        if not is_ignored(ignore, name):
            yield from _fitted(name, tensor, spelling, ignore)


def _fitted(name: str, tensor: Any, spelling: Spelling, ignore: Patterns) -> list[Pair]:
    """Returns a tensor as the engine's checkpoint has it: under that name, and unpacked into experts if need be."""
    name = spelling.name(name)
    parts = spelling.parts(name, tensor) if type(tensor) in _PLAIN else [(name, tensor)]
    return [(part, view) for part, view in parts if not is_ignored(ignore, part)] if ignore else parts


def _without_fused(
    tensors: Mapping[str, Any], fused: Mapping[str, list[str]], list_tensors: ListTensors
) -> dict[str, Any]:
    """Drops fused copies that still equal their separate layers, from which engines fuse for themselves."""
    kept = dict(tensors)
    for name, parts in fused.items():
        if name in list_tensors() or not all(type(kept.get(key)) in _PLAIN for key in (name, *parts)):
            continue
        if not torch.equal(kept.pop(name), torch.cat([kept[part].detach() for part in parts])):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"{name} differs from the {listing(parts)} that it was fused from, and engines take only those; "
                "train without fuse_qkv_projections(), or leave a stale copy out with `ignore`",
            )
    return kept


def _as_mapping(items: Collection[Any]) -> dict[str, Any]:
    """Turns a list of pairs into a mapping. A name may come several times, with shards."""
    tensors: dict[str, Any] = dict(map(_pair, items))
    if len(tensors) == len(items):
        return tensors
    counts = collections.Counter(name for name, _ in items)
    joined: dict[str, list[Any]] = collections.defaultdict(list)
    if whole := {name: None for name, value in items if counts[name] > 1 and not shards_in(value)}:
        raise manifests.duplicates(whole)
    for name, value in items:
        if counts[name] > 1:
            joined[name] += shards_in(value)
    return tensors | joined


def _pair(item: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)):
        cause = f"the source gave a {type(item).__name__}, not a (name, tensor) pair"
        raise Error(Reason.INVALID_ARGUMENT, f"{cause}; pass the module itself, or yield each tensor with its name")
    return item[0], item[1]


def _duplicates(names: Iterable[str]) -> Error:
    return manifests.duplicates(name for name, count in collections.Counter(names).items() if count > 1)


def _from_iterable(
    items: Iterable[Any], merge: bool | None, spelling: Spelling, ignore: Patterns, together: bool
) -> Pairs:
    """Yields the pairs under the engine's names. An ordinary tensor under a name seen before costs no call here."""
    treatments = _treatments(spelling, ignore)
    unsent = UnsentAdapter()
    if len(treatments) > _REMEMBERED_NAMES:
        treatments.clear()
    try:
        for item in items:
            name, tensor = item if type(item) is tuple and len(item) == 2 and type(item[0]) is str else _pair(item)
            sent_as, audited, packed = treatments.get(name) or treatments.setdefault(
                name, _treatment(name, spelling, ignore)
            )
            if type(tensor) not in _PLAIN and (sent_as or (audited and merge is None)):
                if shards_in(tensor):
                    cause = f"{name} is an omnictl.Shard, and ranks must see all their shards before any is sent"
                    raise Error(Reason.INVALID_ARGUMENT, f"{cause}; pass a mapping or a list, not a generator")
                if is_sharded(tensor) and not together:
                    raise Error(Reason.INVALID_ARGUMENT, f"{name} is a DTensor; pass connect() its process_group")
                tensor = gathered(tensor)
            if audited and merge is None:
                unsent.add(name, tensor)
            if sent_as is None:
                continue
            if packed:
                yield from _fitted(sent_as, tensor, spelling, ignore)
            else:
                yield sent_as, tensor
        unsent.finish()
    except Error:
        raise
    except Exception as exception:
        error = as_error(exception, Reason.TRANSFER_FAILED)
        raise Error(error.reason, f"the source raised {error.message}") from exception


@functools.lru_cache(maxsize=8)
def _treatments(spelling: Spelling, ignore: Patterns) -> dict[str, tuple[str | None, bool, bool]]:
    """Returns the cache of `_treatment` by name, which the caller fills."""
    return {}


def _treatment(name: str, spelling: Spelling, ignore: Patterns) -> tuple[str | None, bool, bool]:
    """Returns the name that a tensor is sent under, whether it is audited, and whether it may be packed experts."""
    own, audited = treatment_of(name, ignore)
    if own is None or is_ignored(ignore, sent_as := spelling.name(own)):
        return None, audited, False
    return sent_as, audited, PACKED.fullmatch(sent_as) is not None
