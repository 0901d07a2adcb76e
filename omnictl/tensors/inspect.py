"""Digests whole tensors, and refuses the values that no engine should get."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from omnictl.errors import Error, Reason, listing
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import NAN, TOO_BIG_FOR_HALF, Copier, Memory, Move, Region, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.v1.types_pb2 import DTYPE_FLOAT16


def reader(tensors: Sequence[torch.Tensor], memory: Memory, dtypes: Sequence[torch.dtype] | None = None) -> Copier:
    """Digests each tensor into the slot of its index, as `dtypes` if given."""
    moves = []
    for index, tensor in enumerate(tensors):
        box, source = Box.whole(tensor.shape), Region(index, 0, tensor.stride(), tensor.dtype)
        moves.append(Move(index, box.extent, *box, source, None, dtypes[index] if dtypes else tensor.dtype))
    return Copier(moves, memory)


def digests_of(tensors: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype] | None = None) -> np.ndarray:
    memory, sums = Memory(tensors), Sums(len(tensors), flags=False)
    reader(tensors, memory, dtypes).run(memory, None, sums)
    return sums.read()[0]


def digestible(tensor: torch.Tensor) -> bool:
    with contextlib.suppress(Error):
        plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
        return plain and bool(to_wire(tensor.dtype)) and not tensor.is_meta
    return False


def check_flags(flags: np.ndarray, names: Sequence[str], wanted: Sequence[int] = ()) -> None:
    """`wanted` has the wire dtype that the engine holds each tensor in, where that is known."""
    if not flags.any():
        return
    if bad := [names[index] for index in np.flatnonzero(flags & NAN).tolist()]:
        raise Error(Reason.NOT_FINITE, f"NaN in {listing(bad)}; the training step may have diverged")
    if bad := [
        names[i] for i in np.flatnonzero(flags & TOO_BIG_FOR_HALF).tolist() if wanted and wanted[i] == DTYPE_FLOAT16
    ]:
        raise Error(Reason.NOT_FINITE, f"{listing(bad)} would overflow the engine's float16; run it in bfloat16")
