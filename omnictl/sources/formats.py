"""What an engine's checkpoint asks of a trainer's values: block fp8, and a vocabulary without padding."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason
from omnictl.tensors import fp8
from omnictl.tensors.dtypes import CASTABLE, from_wire
from omnictl.v1.weight_service_pb2 import WeightInfo

BLOCK_FP8 = "block fp8"
#: Trainers round a vocabulary up to a multiple of a power of two, from this one up.
_PADDING = 64
_VOCABULARY = re.compile(
    r"(?<![^.])(?:embed_(?:tokens|in|out)|(?:word_|tok_)?embeddings|lm_head|wte)\.(?:weight|bias)$"
)
#: Formats that a tensor beside the weight tells, by what its name has in place of ".weight". The first match counts.
_BY_NEIGHBOUR = {
    ".g_idx": "GPTQ",
    ".qweight": "AWQ or GPTQ",
    ".weight_global_scale": "NVFP4",
    ".weight_scale_2": "NVFP4",
    ".weight_packed": "compressed-tensors' packed format (int4, int8 or fp4)",
    ".weight.absmax": "bitsandbytes' 4-bit format",
    ".SCB": "bitsandbytes' 8-bit format",
    "_blocks": "MXFP4",
}


class BlockScales(NamedTuple):
    """The tensor in which a checkpoint has a scale for each block of an fp8 weight."""

    name: str
    dtype: torch.dtype


class Listing(dict[str, Sequence[int]]):
    """The shape of each tensor that an engine holds, by name."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], scales: Mapping[str, BlockScales]) -> None:
        """`scales` describes the scales of each block-fp8 weight."""
        super().__init__(shapes)
        self.scales = scales
        self.vocabularies = {name: tuple(shape) for name, shape in shapes.items() if _VOCABULARY.search(name)}

    @classmethod
    def of(cls, weights: Iterable[WeightInfo]) -> Listing:
        shapes, scales, tied = {}, {}, {}
        for weight in weights:
            shapes[weight.spec.name] = shape = tuple(weight.spec.shape)
            tied.update({alias: shape for alias in weight.aliases if _VOCABULARY.search(alias)})
            if weight.HasField("block_scales"):
                scales[weight.spec.name] = BlockScales(weight.block_scales.name, from_wire(weight.block_scales.dtype))
        listing = cls(shapes, scales)
        listing.vocabularies |= tied
        return listing

    @functools.cached_property
    def digest(self) -> int:
        """A number that is equal for listings that ask the same of a source."""
        return manifests.summary((repr(item), 0) for item in (*self.scales.items(), *self.vocabularies.items()))

    def unpadded(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the engine's shape for a vocabulary that has further rows, and otherwise `shape`."""
        shape = tuple(shape)
        own = self.vocabularies.get(name, ())
        has_further_rows = len(own) == len(shape) > 0 and own[1:] == shape[1:] and own[0] < shape[0]
        return own if has_further_rows else shape

    def scales_for(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> BlockScales | None:
        """Returns the tensor's scales if it has to be quantised, and otherwise None."""
        scales = self.scales.get(name)
        return scales if scales and dtype in CASTABLE and tuple(shape) == tuple(self[name]) else None

    def converts(self, tensors: Mapping[str, Any]) -> bool:
        """Whether any of these whole tensors has to be quantised or cut short."""
        for name in (*self.vocabularies, *self.scales):
            tensor = tensors.get(name)
            if isinstance(tensor, torch.Tensor) and (
                self.unpadded(name, tensor.shape) != tensor.shape or self.scales_for(name, tensor.shape, tensor.dtype)
            ):
                return True
        return False

    def converting(self, pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Yields a stream's tensors as the engine takes them."""
        from omnictl.owner.base import check_tensor

        special = self.vocabularies.keys() | self.scales.keys()
        for name, tensor in pairs:
            if name in special:
                check_tensor(name, tensor)
                shape = self.unpadded(name, tensor.shape)
                if shape != tensor.shape:
                    if not is_padded(len(tensor), shape[0]):
                        require_zeros(name, tensor[shape[0] :])
                    tensor = tensor[: shape[0]]
                if scales := self.scales_for(name, tensor.shape, tensor.dtype):
                    values, tensor = fp8.quantise(tensor, scales.dtype)
                    yield name, values
                    del values
                    name = scales.name
            yield name, tensor
            del tensor


def is_padded(rows: int, unpadded: int) -> bool:
    """Whether a vocabulary has only been rounded up, so that its extra rows are padding, whatever their values."""
    unit = rows & -rows  # the largest power of two that divides it
    return unit >= _PADDING and rows - unpadded < unit


def require_zeros(name: str, extra_rows: torch.Tensor) -> None:
    if extra_rows.detach().bool().any():
        raise Error(
            Reason.SHAPE_MISMATCH,
            f"{name} has more rows than the engine's, and they look like added tokens: they are not zero, nor do they "
            f"just round the count up to a multiple of {_PADDING}, {2 * _PADDING} or the like; "
            "restart the engine from a checkpoint that has them, or slice them off",
        )


def block_scales_of(name: str, catalog: Mapping[str, torch.Tensor]) -> BlockScales | None:
    """Finds a block-fp8 weight's scales.

    DeepSeek and Qwen call them `weight_scale_inv`, and compressed-tensors `weight_scale`. Both are multiplied with the
    weight.
    """
    weight = catalog.get(name)
    if weight is None or weight.dtype != fp8.DTYPE or weight.ndim < 2:
        return None
    for scales_name in (f"{name}_scale_inv", f"{name}_scale"):
        scales = catalog.get(scales_name)
        if scales is not None and scales.dtype in CASTABLE and scales.shape == fp8.grid_of(weight.shape):
            return BlockScales(scales_name, scales.dtype)
    return None


def format_of(name: str, catalog: Mapping[str, torch.Tensor]) -> str | None:
    """Names the format in which a checkpoint has the weight that a trainer calls `name`, or None if unquantised."""
    weight = catalog.get(name)
    if weight is not None and weight.dtype in CASTABLE:
        return None
    for ending, known in _BY_NEIGHBOUR.items():
        if name.removesuffix(".weight") + ending in catalog:
            return known
    scales = next((catalog[key] for key in (f"{name}_scale_inv", f"{name}_scale") if key in catalog), None)
    if weight is None or scales is None:
        return None
    if block_scales_of(name, catalog):
        return BLOCK_FP8
    is_fp8 = weight.dtype.is_floating_point and weight.dtype.itemsize == 1
    if scales.dtype.itemsize == 1:
        return "MXFP8" if is_fp8 else "MXFP4"
    kind = "fp8" if weight.dtype == fp8.DTYPE else str(weight.dtype).removeprefix("torch.")
    if scales.numel() == 1:
        return f"{kind} with one scale a tensor"
    if scales.numel() * weight.shape[-1] == weight.numel():
        return f"{kind} with one scale a channel"
    return f"{kind} with {list(scales.shape)} scales for a weight of {list(weight.shape)}"
