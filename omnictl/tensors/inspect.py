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
    """A copier that only digests: each tensor into the slot of its index, cast to `dtypes` if they are given."""
    moves = []
    for index, tensor in enumerate(tensors):
        box = Box.whole(tensor.shape)
        source = Region(index, 0, tensor.stride(), tensor.dtype)
        moves.append(Move(index, box.extent, *box, source, None, dtypes[index] if dtypes else tensor.dtype))
    return Copier(moves, memory)


def digests_of(tensors: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype] | None = None) -> np.ndarray:
    memory = Memory(tensors)
    sums = Sums(len(tensors), flags=False)
    reader(tensors, memory, dtypes).run(memory, None, sums)
    return sums.read()[0]


def digestible(tensor: torch.Tensor) -> bool:
    """Whether the tensor is dense, has values, and is of a type that can be sent."""
    with contextlib.suppress(Error):
        plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
        return plain and bool(to_wire(tensor.dtype)) and not tensor.is_meta
    return False


def check_flags(flags: np.ndarray, names: Sequence[str], wanted: Sequence[int] = ()) -> None:
    """Raises for a NaN, or for a value that is too large for the engine's float16.

    `wanted` has the wire dtype that the engine holds each tensor in, where that is known.
    """
    if not flags.any():
        return
    if bad := [names[index] for index in np.flatnonzero(flags & NAN).tolist()]:
        raise Error(Reason.NOT_FINITE, f"NaN in {listing(bad)}; the training step may have diverged")
    too_big = np.flatnonzero(flags & TOO_BIG_FOR_HALF).tolist()
    if bad := [names[index] for index in too_big if wanted and wanted[index] == DTYPE_FLOAT16]:
        raise Error(Reason.NOT_FINITE, f"{listing(bad)} would overflow the engine's float16; run it in bfloat16")
