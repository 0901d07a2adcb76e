"""Checks the description of the tensors that a generated client offers. Their buffers are the workers' to check."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason
from omnictl.v1.offer_pb2 import Offer, OfferedTensor, Shard

_MOST_SHARDS = 1024
#: A worker keeps a descriptor or a mapping for each.
_MOST_FILES, _MOST_BUFFERS = 256, 4096


def check(offer: Offer) -> None:
    if not offer.tensors:
        raise Error(Reason.MISSING_TENSOR, "the offer has no tensors; list them in `offer.tensors`")
    if len(offer.buffers) > _MOST_BUFFERS or sum(bool(buffer.path) for buffer in offer.buffers) > _MOST_FILES:
        raise Error(Reason.LIMIT_EXCEEDED, f"an offer has at most {_MOST_BUFFERS} buffers, {_MOST_FILES} of them files")
    for index, buffer in enumerate(offer.buffers):
        if not (buffer.upload_id or buffer.path or buffer.HasField("cuda")):
            raise malformed(f"buffer {index} has no upload_id, path or cuda")
    manifests.check([tensor.spec for tensor in offer.tensors])
    for tensor in offer.tensors:
        _check_shards(tensor, len(offer.buffers))


def box_of(shard: Shard, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shard's origin and extent, in a tensor of `shape`."""
    if shard.origin or shard.extent:
        return tuple(shard.origin), tuple(shard.extent)
    return (0,) * len(shape), tuple(shape)


def malformed(cause: str) -> Error:
    return Error(Reason.INVALID_ARGUMENT, f"the offer is malformed: {cause}; see omnictl.v1.Offer")


def _check_shards(tensor: OfferedTensor, buffers: int) -> None:
    name, shape = tensor.spec.name, tuple(tensor.spec.shape)
    if len(tensor.shards) > _MOST_SHARDS:
        raise Error(Reason.LIMIT_EXCEEDED, f"{name} has more than {_MOST_SHARDS} shards; join some")
    boxes = [box_of(shard, shape) for shard in tensor.shards]
    for shard, (origin, extent) in zip(tensor.shards, boxes, strict=True):
        if shard.buffer >= buffers:
            raise malformed(f"a shard of {name} lies in buffer {shard.buffer}, and there are {buffers}")
        if not len(origin) == len(extent) == len(shape):
            raise malformed(f"a shard of {name} does not have {len(shape)} dimensions")
        if any(start + size > limit for start, size, limit in zip(origin, extent, shape, strict=True)):
            raise malformed(f"a shard of {name} lies outside the tensor")
    if len(boxes) > 1 and _overlap(boxes):
        raise malformed(f"two shards of {name} overlap")
    held = sum(math.prod(extent) for _, extent in boxes)
    if held != math.prod(shape):
        raise malformed(f"the shards of {name} hold {held:,} of its {math.prod(shape):,} elements")


def _overlap(boxes: Sequence[tuple[Sequence[int], Sequence[int]]]) -> bool:
    starts = np.array([origin for origin, _ in boxes], np.int64)
    ends = starts + np.array([extent for _, extent in boxes], np.int64)
    intersect = (np.maximum(starts[:, None], starts) < np.minimum(ends[:, None], ends)).all(axis=2)
    return bool(np.triu(intersect, 1).any())
