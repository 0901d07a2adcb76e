"""A live module's tensors, under the names that its Hugging Face checkpoint has for them."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import nn

from omnictl.sources.layout import layout_of


def module_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters and persistent buffers, with a tied one given once. Of a PEFT model, it returns the base.

    Each is the live tensor itself, which may require grad, or a view of it. It is a copy only where transformers
    computed with the checkpoint's tensor. A fused DTensor keeps its name in memory: gather it, then `unfuse` it.
    """
    layout, scan = layout_of(module)
    return layout.tensors(scan)


def module_aliases(module: nn.Module) -> dict[str, str]:
    """Returns the tied names that `module_tensors` leaves out, each with the name that it gives instead."""
    return layout_of(module)[0].aliases


def module_ties(module: nn.Module) -> dict[str, str]:
    """Returns what `module_aliases` does, but each tied name is the one in the module's `state_dict()`."""
    layout, _ = layout_of(module)
    return {name: layout.renamed.get(kept, kept) for name, kept in layout.tied.items()}


def unfuse(
    module: nn.Module, name: str, gathered: torch.Tensor, held: Container[str] = ()
) -> list[tuple[str, torch.Tensor]]:
    """Splits what was gathered from the DTensor that `module_tensors` gave under `name` into checkpoint tensors."""
    layout, _ = layout_of(module)
    return list(layout.parts(name, gathered, held)) if name in layout.split else [(name, gathered)]
