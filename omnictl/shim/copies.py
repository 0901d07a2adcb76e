"""Finds the copies of weights that a model makes at its first forward pass, which no update would reach."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from omnictl.errors import Error, Reason, listing

_NOTED = "_omnictl_loaded"
#: A copy is recognised if it joins at most this many weights.
_MOST_PARTS = 4
#: A module with more weights than this is not searched.
_MOST_WEIGHTS = 24


def note_loaded(model: nn.Module) -> None:
    """Notes the tensors that the model has. Call it between loading and the first forward pass.

    The loader made these, and so an update makes them again.
    """
    vars(model)[_NOTED] = {name for name, _, _ in _plain_tensors(model)}


def first_pass_copies(model: nn.Module) -> list[str]:
    """The attributes that have appeared since `note_loaded`, and that hold the values of their module's weights.

    A copy may be transposed, reordered, joined, padded or widened. None of that changes its sum of squares.
    """
    known = vars(model).get(_NOTED)
    if known is None:
        return []
    return [name for name, module, tensor in _plain_tensors(model) if name not in known and _is_copy(tensor, module)]


def refuse_copies(names: Collection[str]) -> None:
    if names:
        raise Error(
            Reason.UNIMPLEMENTED,
            f"the model has copied weights to {listing(names, 3)} at its first forward pass, and an update would "
            "leave those old; start the engine with other kernels for these layers, or use a newer release of it",
        )


def _plain_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """The buffers and the tensors in plain attributes, each with its name and its module. Caches are left out."""
    for prefix, module in model.named_modules():
        for key, value in (*vars(module).items(), *module._buffers.items()):
            if "cache" not in key and isinstance(value, torch.Tensor | tuple | list):
                for leaf in tree_leaves(value):
                    if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and not leaf.is_meta:
                        yield f"{prefix}.{key}".replace(".base_layer", ""), module, leaf


def _is_copy(tensor: torch.Tensor, module: nn.Module) -> bool:
    weights = [weight for weight in module.parameters() if weight.is_floating_point() and not weight.is_meta]
    if tensor.untyped_storage().data_ptr() in {weight.untyped_storage().data_ptr() for weight in weights}:
        return False
    weights = [weight for weight in weights if 1 < weight.numel() <= tensor.numel()]
    if not 0 < len(weights) <= _MOST_WEIGHTS:
        return False
    total, parts = _sum_of_squares(tensor), list(map(_sum_of_squares, weights))
    choices = (chosen for count in range(1, _MOST_PARTS + 1) for chosen in itertools.combinations(parts, count))
    # A sum that is a whole number comes from constants, such as a norm's ones.
    return not total.is_integer() and any(math.isclose(total, sum(chosen), rel_tol=1e-11) for chosen in choices)


def _sum_of_squares(tensor: torch.Tensor) -> float:
    return sum(float(piece.double().square().sum()) for piece in tensor.detach().reshape(-1).split(1 << 22))
