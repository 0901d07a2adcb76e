"""An engine can be in block fp8 by its configuration alone, beside a checkpoint that is not, as verl starts one."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from omnictl.plan.parameters import Parameters, Slot
from omnictl.plan.trace import Tracing
from omnictl.tensors import fp8
from omnictl.tensors.dtypes import CASTABLE


def quantised_entries(catalog: Mapping[str, torch.Tensor], tracing: Tracing) -> dict[str, torch.Tensor]:
    """The fp8 values and the scales that stand for each unquantised weight which the loader puts into block fp8."""
    entries = {}
    for name, traced in tracing.traces.items():
        weight = catalog[name]
        slots = {span.slot for span in traced.spans}
        if weight.dtype in CASTABLE and slots and all(_is_block_fp8(slot, tracing.parameters) for slot in slots):
            entries[name] = weight.to(fp8.DTYPE)
            entries[f"{name}_scale_inv"] = weight.new_empty(fp8.grid_of(weight.shape), dtype=torch.float32)
    return entries


def _is_block_fp8(slot: Slot, parameters: Parameters) -> bool:
    weight = parameters.at(slot)
    scales = Slot(slot.module, f"{slot.key}_scale_inv")
    has_scales = weight.dtype == fp8.DTYPE and scales in parameters.index
    return has_scales and parameters.at(scales).shape == fp8.grid_of(weight.shape)
