"""A live module's tensors, under the names that its Hugging Face checkpoint has for them."""

from __future__ import annotations

import torch
from torch import nn

from omnictl.errors import Error, Reason, listing
from omnictl.sources.layout import Layout, Scan, layout_of
from omnictl.sources.lora_config import changes_base
from omnictl.sources.merge import merged_adapters


def module_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers, with a tied one given once. Of a PEFT model, the base.

    Each is the live tensor itself, which may require grad, or a view of it. It is a copy only where transformers
    computed with the checkpoint's tensor. A fused DTensor keeps its name in memory: gather it, then `unfuse` it.
    """
    layout, scan = layout_of(module)
    if layout.adapted:
        _check_base(layout, scan)
    return layout.tensors(scan)


def module_aliases(module: nn.Module) -> dict[str, str]:
    """The tied names that `module_tensors` leaves out, each with the name that it gives instead."""
    layout, _ = layout_of(module)
    return {layout.renamed.get(name, name): layout.renamed.get(kept, kept) for name, kept in layout.tied.items()}


def unfuse(module: nn.Module, name: str, gathered: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The checkpoint's tensors in what was gathered from the DTensor that `module_tensors` gave under `name`."""
    layout, _ = layout_of(module)
    return list(layout.split[name].views(gathered)) if name in layout.split else [(name, gathered)]


def _check_base(layout: Layout, scan: Scan) -> None:
    if merged := merged_adapters(layout, scan):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"the adapter {listing(merged)} is merged into the model, so its base is not at hand; "
            "pass merge=True to send base plus adapter, or call unmerge_adapter() first",
        )
    for name, config in layout.peft_configs(scan).items():
        if cause := changes_base(vars(config)):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"the adapter {name} has {cause}, which took part of the weights out of the base; "
                "pass merge=True to send base plus adapter",
            )
