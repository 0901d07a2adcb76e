"""How checkpoints name their tensors, for a shim whose engine does not load them itself."""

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
]
