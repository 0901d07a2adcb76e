"""The tensors of a checkpoint on the engine's disk, under the engine's names and in its shapes and format."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from omnictl.plan.parameters import LiveParameters
from omnictl.sources.checkpoint import Checkpoint
from omnictl.sources.formats import Listing, is_padded, require_zeros
from omnictl.sources.shards import place_of
from omnictl.sources.spelling import Spelling
from omnictl.tensors import fp8
from omnictl.tensors.boxes import Box, Shape, row_major


class Saved(NamedTuple):
    """A tensor that is a view of one in the files: all of it, one expert of it, or its transpose."""

    name: str
    shape: Shape
    dtype: torch.dtype
    saved_as: str
    #: Where the view starts in the saved tensor, and the saved dimension that each of the view's runs along.
    origin: Shape
    axes: Shape

    def read(self, checkpoint: Checkpoint, box: Box, into: torch.Tensor) -> Shape:
        """Reads a box into as many bytes, and returns the strides with which it lies there."""
        origin = list(self.origin)
        extent = [1] * len(self.origin)
        for axis, start, size in zip(self.axes, *box, strict=True):
            if axis >= 0:
                origin[axis], extent[axis] = origin[axis] + start, size
        checkpoint.read_box(self.saved_as, Box(tuple(origin), tuple(extent)), into.numpy())
        steps = row_major(extent)
        return tuple(steps[axis] for axis in self.axes)

    def tensor(self, checkpoint: Checkpoint, box: Box) -> torch.Tensor:
        data = torch.empty(box.size * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        return data.view(self.dtype).as_strided(box.extent, self.read(checkpoint, box, data))


class Quantised(NamedTuple):
    """The fp8 values of a saved weight, or their scales. The rank reads the whole blocks that its box touches."""

    name: str
    shape: Shape
    dtype: torch.dtype
    weight: Saved
    arithmetic: torch.dtype

    def read(self, checkpoint: Checkpoint, box: Box, into: torch.Tensor, live: LiveParameters) -> Shape:
        unit = fp8.BLOCK if self.dtype == fp8.DTYPE else 1
        whole = self.weight.shape
        parts = box.slices()[-2:]
        starts = [part.start // unit * fp8.BLOCK for part in parts]
        ends = [
            min(math.ceil(part.stop / unit) * fp8.BLOCK, size) for part, size in zip(parts, whole[-2:], strict=True)
        ]
        sizes = (end - start for start, end in zip(starts, ends, strict=True))
        weight = self.weight.tensor(checkpoint, Box((*box.origin[:-2], *starts), (*box.extent[:-2], *sizes)))
        values, scales = fp8.quantise(weight.to(live.room_for(2 * weight.nbytes)), self.arithmetic)
        rows, columns = (slice(part.start % unit, part.start % unit + part.stop - part.start) for part in parts)
        into.view(self.dtype).view(box.extent).copy_(
            (values if self.dtype == fp8.DTYPE else scales)[..., rows, columns]
        )
        return row_major(box.extent)


def fitted(checkpoint: Checkpoint, spelling: Spelling) -> Iterator[Saved | Quantised]:
    """The checkpoint's tensors as the engine takes them: renamed, split, unpadded and quantised where needed."""
    engine = spelling.shapes
    assert isinstance(engine, Listing)
    for saved_as, entry in checkpoint.entries.items():
        whole = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
        for name, view in spelling.parts(spelling.name(saved_as), whole):
            saved = Saved(name, tuple(view.shape), entry.dtype, saved_as, *place_of(name, view, whole))
            shape = engine.unpadded(name, saved.shape)
            if shape != saved.shape:
                if not is_padded(saved.shape[0], shape[0]):
                    (extra,) = Box.whole(saved.shape).without(Box.whole(shape))
                    require_zeros(name, saved.tensor(checkpoint, extra))
                saved = saved._replace(shape=shape)
            if scales := engine.scales_for(name, shape, saved.dtype):
                yield Quantised(name, shape, fp8.DTYPE, saved, scales.dtype)
                yield Quantised(scales.name, fp8.grid_of(shape), torch.float32, saved, scales.dtype)
            else:
                yield saved
