"""How checkpoints name their tensors, for a shim whose engine does not load them itself."""

from collections.abc import Mapping

import torch

from omnictl.sources.catalog import saved_catalog
from omnictl.sources.module import module_aliases, module_tensors, module_ties
from omnictl.sources.names import FUSED
from omnictl.sources.spelling import PACKED, Spelling, is_interleaved

__all__ = [
    "FUSED",
    "PACKED",
    "Spelling",
    "is_interleaved",
    "module_aliases",
    "module_tensors",
    "module_ties",
    "saved_catalog",
    "under_prefix",
]


def under_prefix(catalog: Mapping[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    """The tensors whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in catalog.items() if name.startswith(prefix)}
