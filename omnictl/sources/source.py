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
from omnictl.sources.checkpoint import Checkpoint, read_checkpoint
from omnictl.sources.generators import of_one_step
from omnictl.sources.layout import is_sharded, layout_of, unwrapped
from omnictl.sources.merge import check_base, merged_tensors
from omnictl.sources.module import module_aliases, unfuse
from omnictl.sources.names import Patterns, fate_of, is_ignored, names_of, patterns_of
from omnictl.sources.originals import Originals
from omnictl.sources.shards import Unfuse, any_sharded, gathered, gathering
from omnictl.sources.spelling import PACKED, Shapes, Spelling, spelling_of
from omnictl.sources.unsent import Unsent

Pair = tuple[str, torch.Tensor]
Pairs = Iterator[Pair]
#: Lists the engines' tensors. It may cost a call, so a mapping asks only if its names leave something open.
Known = Callable[[], Shapes]

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_REMEMBERED_NAMES = 1 << 18


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the caller has said about which of a source's tensors to send."""

    component: str = ""
    merge: bool | None = None
    ignore: Sequence[str] = ()


@dataclasses.dataclass
class TensorMap:
    tensors: Mapping[str, torch.Tensor]
    #: Set if some are DTensors.
    unfuse: Unfuse | None = None
    #: Set if some are copies.
    originals: Originals | None = None
    repeatable = True


@dataclasses.dataclass
class TensorStream:
    tensors: Pairs
    #: Makes the same tensors anew, where that is possible.
    again: Callable[[], Pairs] | None = None
    unfuse = originals = None
    repeatable = False


@contextlib.contextmanager
def opened(source: Any, selection: Selection, known: Known, together: bool) -> Iterator[TensorMap | TensorStream]:
    """Gives all that the source holds, or raises, unless `selection` asks for less.

    `together` says that all the trainer's ranks go through an iterator in step, so that it can gather DTensors.
    """
    merge, ignore = selection.merge, () if selection.ignore == () else patterns_of(selection.ignore)
    if merge and not isinstance(source, torch.nn.Module):
        raise Error(Reason.INVALID_ARGUMENT, f"merge=True needs a PEFT model, not a {type(source).__name__}")
    if isinstance(source, (str, os.PathLike)):
        with read_checkpoint(source, component=selection.component, merge=merge, ignore=ignore) as checkpoint:
            read = functools.partial(_read, checkpoint, known, ignore)
            yield TensorStream(read(), read)
    elif merge:
        merged = functools.partial(_merged, source, known, ignore)
        yield TensorStream(merged(), merged)
    elif isinstance(source, torch.nn.Module):
        yield _from_module(source, merge, known, ignore)
    elif isinstance(source, (Mapping, list, tuple, ItemsView)):
        yield _from_mapping(source if isinstance(source, Mapping) else _as_mapping(source), merge, known, ignore)
    elif isinstance(source, Iterable) and not isinstance(source, (torch.Tensor, bytes)):
        yield TensorStream(_from_iterable(of_one_step(source), merge, spelling_of(known()), ignore, together))
    else:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"cannot send a {type(source).__name__}; pass a module, a mapping, (name, tensor) pairs or a path",
        )


def whole_adapter(tensors: Mapping[str, Any]) -> TensorMap:
    """Every rank of a trainer must ask, since a sharded adapter is gathered."""
    sharded = {key: tensor for key, tensor in tensors.items() if is_sharded(tensor)}
    originals = Originals(sharded) if sharded else None
    return TensorMap({key: gathered(tensor) for key, tensor in tensors.items()}, originals=originals)


def _read(checkpoint: Checkpoint, known: Known, ignore: Patterns) -> Pairs:
    return _each_fitted(checkpoint.tensors(), spelling_of(known()), ignore)


def _merged(module: torch.nn.Module, known: Known, ignore: Patterns) -> Pairs:
    spelling = spelling_of(held := known())
    tensors = gathering(merged_tensors(module, held), functools.partial(unfuse, module, held=held))
    apart = [(alias, kept) for alias, kept in module_aliases(module).items() if spelling.name(alias) in held]
    untied = (
        (sent_as, tensor)
        for name, tensor in tensors
        for sent_as in (name, *(alias for alias, kept in apart if kept == name))
    )
    return _each_fitted(untied, spelling, ignore)


def _from_module(module: torch.nn.Module, merge: bool | None, known: Known, ignore: Patterns) -> TensorMap:
    layout, scan = layout_of(module)
    if layout.has_adapters:
        check_base(layout, scan, merge)
    held = known() if layout.variable or layout.aliases else {}
    inputs = {name: scan.tensors[layout.slots[name]] for _, each in layout.computed for name in each.computed}
    originals = Originals(inputs) if inputs else None
    tensors = layout.tensors(scan, held)
    for alias, kept in layout.aliases.items():
        if kept in tensors and spelling_of(held).name(alias) in held:  # the engine keeps apart what the trainer ties
            tensors[alias] = tensors[kept]
    for name in _ignored(tuple(tensors), ignore) if ignore else ():
        del tensors[name]
    if layout.fused:
        tensors = _without_fused(tensors, layout.fused, known)
    found = _as_map(tensors, held if layout.variable else {}, ignore, functools.partial(unfuse, module, held=held))
    found.originals = originals
    return found


@functools.lru_cache(maxsize=8)
def _ignored(names: tuple[str, ...], ignore: Patterns) -> list[str]:
    return [name for name in names if is_ignored(ignore, name)]


def _from_mapping(tensors: Mapping[str, Any], merge: bool | None, known: Known, ignore: Patterns) -> TensorMap:
    names = names_of(tuple(tensors), ignore)
    if names.audited and merge is None:
        unsent = Unsent()
        for name in names.audited:
            unsent.add(name, tensors[name])
        unsent.finish()
    if names.sent is not None:
        tensors = dict(zip(names.sent.values(), map(tensors.__getitem__, names.sent), strict=True))
    if names.fused:
        tensors = _without_fused(tensors, names.fused, known)
    return _as_map(tensors, known() if names.variable else {}, ignore, lambda name, whole: [(name, whole)])


def _as_map(tensors: Mapping[str, Any], held: Shapes, ignore: Patterns, split: Unfuse) -> TensorMap:
    """`split` is for DTensors, which are fitted to the engine only as they are cut up or gathered."""
    spelling = spelling_of(held) if held else None
    if spelling and (changing := _changing(tuple(tensors), spelling)):
        pairs: list[Pair] = []
        for name, tensor in tensors.items():
            keep = name not in changing or is_sharded(tensor)
            pairs += [(name, tensor)] if keep else _fitted(name, tensor, spelling, ignore)
        if len(tensors := dict(pairs)) < len(pairs):
            raise _duplicates(name for name, _ in pairs)
    if set(map(type, tensors.values())) <= _PLAIN:
        return TensorMap(tensors)
    if not any_sharded(tensors := {name: unwrapped(tensor) for name, tensor in tensors.items()}):
        return TensorMap(tensors)
    return TensorMap(
        tensors, unfuse=lambda name, whole: list(_each_fitted(split(name, whole), spelling or Spelling({}), ignore))
    )


@functools.lru_cache(maxsize=8)
def _changing(names: tuple[str, ...], spelling: Spelling) -> frozenset[str]:
    return frozenset(name for name in names if spelling.name(name) != name or PACKED.fullmatch(name))


def _each_fitted(pairs: Iterable[Pair], spelling: Spelling, ignore: Patterns) -> Pairs:
    for name, tensor in pairs:
        if not is_ignored(ignore, name):
            yield from _fitted(name, tensor, spelling, ignore)


def _fitted(name: str, tensor: Any, spelling: Spelling, ignore: Patterns) -> list[Pair]:
    name = spelling.name(name)
    parts = spelling.parts(name, tensor) if type(tensor) in _PLAIN else [(name, tensor)]
    return [(part, view) for part, view in parts if not is_ignored(ignore, part)] if ignore else parts


def _without_fused(tensors: Mapping[str, Any], fused: Mapping[str, list[str]], known: Known) -> dict[str, Any]:
    """Engines fuse for themselves, from the separate layers. A copy that still equals those adds nothing."""
    kept = dict(tensors)
    for name, parts in fused.items():
        if name in known() or not all(type(kept.get(key)) in _PLAIN for key in (name, *parts)):
            continue
        if not torch.equal(kept.pop(name), torch.cat([kept[part].detach() for part in parts])):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"{name} differs from the {listing(parts)} that it was fused from, and engines take only those; "
                "train without fuse_qkv_projections(), or leave a stale copy out with `ignore`",
            )
    return kept


def _as_mapping(items: Collection[Any]) -> dict[str, torch.Tensor]:
    tensors = dict(map(_pair, items))
    if len(tensors) < len(items):
        raise _duplicates(name for name, _ in items)
    return tensors


def _pair(item: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)):
        raise Error(Reason.INVALID_ARGUMENT, f"the source gave a {type(item).__name__}, not a (name, tensor) pair")
    return item[0], item[1]


def _duplicates(names: Iterable[str]) -> Error:
    return manifests.duplicates(name for name, count in collections.Counter(names).items() if count > 1)


def _from_iterable(
    items: Iterable[Any], merge: bool | None, spelling: Spelling, ignore: Patterns, together: bool
) -> Pairs:
    """An ordinary tensor under a name that has been seen before costs no call here."""
    fates, unsent = _fates(spelling, ignore), Unsent()
    if len(fates) > _REMEMBERED_NAMES:
        fates.clear()
    try:
        for item in items:
            name, tensor = item if type(item) is tuple and len(item) == 2 and type(item[0]) is str else _pair(item)
            sent_as, audited, packed = fates.get(name) or fates.setdefault(name, _fate(name, spelling, ignore))
            if type(tensor) not in _PLAIN and (sent_as or (audited and merge is None)):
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
def _fates(spelling: Spelling, ignore: Patterns) -> dict[str, tuple[str | None, bool, bool]]:
    return {}


def _fate(name: str, spelling: Spelling, ignore: Patterns) -> tuple[str | None, bool, bool]:
    """The name that a tensor is sent under, whether it is audited, and whether it may be packed experts."""
    own, audited = fate_of(name, ignore)
    if own is None or is_ignored(ignore, sent_as := spelling.name(own)):
        return None, audited, False
    return sent_as, audited, PACKED.fullmatch(sent_as) is not None
