"""Element types, in torch and on the wire."""

from __future__ import annotations

import torch

from omnictl.errors import Error, Reason
from omnictl.v1.types_pb2 import Dtype

#: The only types that are converted into one another.
CASTABLE = frozenset({torch.float32, torch.bfloat16, torch.float16})

_FROM_WIRE: dict[int, torch.dtype] = {
    number: getattr(torch, name)
    for label, number in Dtype.items()
    if hasattr(torch, name := label.removeprefix("DTYPE_").lower())
}
_TO_WIRE = {dtype: number for number, dtype in _FROM_WIRE.items()}


def to_wire(dtype: torch.dtype, name: str = "a tensor") -> Dtype:
    if dtype not in _TO_WIRE:
        raise Error(Reason.DTYPE_MISMATCH, f"{name} is {dtype}, which cannot be sent; convert it first")
    return _TO_WIRE[dtype]  # type: ignore[return-value]


def from_wire(number: int, name: str = "a tensor") -> torch.dtype:
    if number not in _FROM_WIRE:
        raise Error(Reason.DTYPE_MISMATCH, f"{name} has dtype number {number}, which torch {torch.__version__} lacks")
    return _FROM_WIRE[number]


def fits(sent: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether values of type `sent` can fill a tensor of type `wanted`."""
    return sent == wanted or (sent in CASTABLE and wanted in CASTABLE)
