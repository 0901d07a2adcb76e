"""What every shim needs for adapters: the refusals of one that does not fit, and a model without its LoRA layers."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from omnictl.errors import Error, Reason, listing
from omnictl.shim.model import LoraPair


def refuse(modules: Collection[str], why: str) -> None:
    """Raises BAD_ADAPTER if there are any `modules`."""
    if modules:
        raise Error(Reason.BAD_ADAPTER, f"{why}: {listing(modules)}")


def refuse_unbound(modules: Collection[str], way_out: str) -> None:
    """Refuses modules for which the engine has no LoRA layer."""
    refuse(modules, f"these modules have no LoRA layer in the engine; {way_out}")


def refuse_misshapen(pairs: Mapping[str, LoraPair], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses a pair that does not fit its module's weight, which an engine would pad in silence.

    `shapes` has the weight's shape for each module that is to be checked.
    """
    refuse(
        [
            f"{module} is for {list(pairs[module].shape)} and the engine's is {list(shape)}"
            for module, shape in shapes.items()
            if pairs[module].shape != shape
        ],
        "these modules do not have the shape of the model's weight; check that the adapter is for this model",
    )


def refuse_high_ranks(pairs: Mapping[str, LoraPair], limit: int, setting: str) -> None:
    """Refuses a pair whose rank is above `limit`. `setting` is what the user must raise."""
    ranks = {module: len(pair.a) for module, pair in pairs.items() if len(pair.a) > limit}
    refuse(
        [f"{module} (rank {rank})" for module, rank in ranks.items()],
        f"these modules have a rank above {limit}; raise {setting} to {max(ranks.values(), default=0)} "
        "and restart the engine",
    )


class Wrapper(NamedTuple):
    """A LoRA layer, which holds the model's own layer as `base_layer`, and its place in the model."""

    parent: nn.Module
    name: str
    layer: Any


def find_wrappers(model: nn.Module, kind: type) -> list[Wrapper]:
    return [
        Wrapper(parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if isinstance(child, kind)
    ]


@contextlib.contextmanager
def unwrapped(wrappers: Iterable[Wrapper]) -> Iterator[None]:
    """Puts the model's own layers back in place of their LoRA wrappers, until the block ends. It may be nested.

    Wrappers put `base_layer` into the names of parameters, which loaders then skip in silence.
    """
    in_place = [wrapper for wrapper in wrappers if wrapper.parent._modules[wrapper.name] is wrapper.layer]
    for parent, name, layer in in_place:
        parent._modules[name] = layer.base_layer
    try:
        yield
    finally:
        for parent, name, layer in in_place:
            parent._modules[name] = layer
