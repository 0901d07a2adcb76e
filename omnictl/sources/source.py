"""Gets the tensors out of whatever the caller passed, under their checkpoint's names."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Container, ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, as_error
from omnictl.sources.checkpoint import Checkpoint, read_checkpoint
from omnictl.sources.layout import is_sharded
from omnictl.sources.merge import merged_tensors
from omnictl.sources.module import module_tensors, unfuse
from omnictl.sources.names import checkpoint_names, is_adapter_key, packed_among, strip_wrappers, unpack_experts
from omnictl.sources.shards import Unfuse, any_sharded, gathered, gathering

Pairs = Iterator[tuple[str, torch.Tensor]]
#: The names that the engines hold. It costs a call, so it is asked only when a name may need unpacking.
Known = Callable[[], Container[str]]


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the caller has said about which of a source's tensors to send."""

    component: str = ""
    merge: bool | None = None
    ignore: Sequence[str] = ()


@dataclasses.dataclass
class TensorMap:
    tensors: Mapping[str, torch.Tensor]
    checkpoint: Any = None
    #: Set if some are DTensors.
    unfuse: Unfuse | None = None
    repeatable = True


@dataclasses.dataclass
class TensorStream:
    tensors: Pairs
    #: Makes the same tensors anew, where that is possible.
    again: Callable[[], Pairs] | None = None
    unfuse = None
    repeatable = False


@contextlib.contextmanager
def opened(source: Any, selection: Selection, known: Known, together: bool) -> Iterator[TensorMap | TensorStream]:
    """`together` says that all the trainer's ranks go through an iterator in step, so that it can gather DTensors."""
    component, merge = selection.component, selection.merge
    if merge and not isinstance(source, torch.nn.Module):
        raise Error(Reason.INVALID_ARGUMENT, f"merge=True needs a PEFT model, not a {type(source).__name__}")
    if isinstance(source, (str, os.PathLike)):
        with read_checkpoint(source, component=component) as checkpoint:
            read = functools.partial(_read, checkpoint, known)
            yield TensorStream(read(), read)
    elif merge:
        yield TensorStream(_merged(source), functools.partial(_merged, source))
    elif isinstance(source, torch.nn.Module):
        tensors = module_tensors(source)
        yield TensorMap(tensors, unfuse=functools.partial(unfuse, source) if any_sharded(tensors) else None)
    elif isinstance(source, (Mapping, list, tuple, ItemsView)):
        named = _unpacked(checkpoint_names(source if isinstance(source, Mapping) else _as_mapping(source)), known)
        yield TensorMap(named, unfuse=functools.partial(_parts, known=known) if any_sharded(named) else None)
    elif isinstance(source, Iterable) and not isinstance(source, (torch.Tensor, bytes)):
        yield TensorStream(_renamed(source, known, together))
    else:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"cannot send a {type(source).__name__}; pass a module, a mapping, (name, tensor) pairs or a path",
        )


def _read(checkpoint: Checkpoint, known: Known) -> Pairs:
    packed = packed_among(tuple(checkpoint.entries))
    for name, tensor in checkpoint.tensors():
        yield from _parts(name, tensor, known) if name in packed else [(name, tensor)]


def _merged(module: torch.nn.Module) -> Pairs:
    return gathering(merged_tensors(module), functools.partial(unfuse, module))


def _as_mapping(items: Collection[Any]) -> dict[str, torch.Tensor]:
    tensors = dict(map(_pair, items))
    if len(tensors) < len(items):
        raise manifests.duplicates(it for it, count in collections.Counter(it[0] for it in items).items() if count > 1)
    return tensors


def _pair(item: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)):
        raise Error(Reason.INVALID_ARGUMENT, f"the source gave a {type(item).__name__}, not a (name, tensor) pair")
    return item[0], item[1]


def _unpacked(tensors: Mapping[str, torch.Tensor], known: Known) -> Mapping[str, torch.Tensor]:
    packed = packed_among(tuple(tensors))
    if not packed:
        return tensors
    unpacked: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        parts = _parts(name, tensor, known) if name in packed else [(name, tensor)]
        if twice := [part for part, _ in parts if part in unpacked]:
            raise manifests.duplicates(twice)
        unpacked.update(parts)
    return unpacked


def _parts(name: str, tensor: torch.Tensor, known: Known) -> list[tuple[str, torch.Tensor]]:
    plain = isinstance(tensor, torch.Tensor) and type(tensor.data) is torch.Tensor
    return (unpack_experts(name, tensor, known()) if plain else None) or [(name, tensor)]


def _renamed(items: Iterable[Any], known: Known, together: bool) -> Pairs:
    try:
        for name, tensor in map(_pair, items):
            if not is_adapter_key(name := strip_wrappers(name)):
                if is_sharded(tensor) and not together:
                    raise Error(Reason.INVALID_ARGUMENT, f"{name} is a DTensor; pass connect() its process_group")
                tensor = gathered(tensor)
                yield from _parts(name, tensor, known) if ".experts." in f".{name}" else [(name, tensor)]
    except Error:
        raise
    except Exception as exception:
        error = as_error(exception, Reason.TRANSFER_FAILED)
        raise Error(error.reason, f"the source raised {error.message}") from exception
