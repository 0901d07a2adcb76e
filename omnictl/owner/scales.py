"""The fp8 scales of the blocks that an owner's shards touch. A block may lie across shards, and so across ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from omnictl.owner.base import changed
from omnictl.owner.division import ManifestEntry
from omnictl.tensors import fp8
from omnictl.tensors.boxes import Box, row_major
from omnictl.tensors.copy import Memory, Move, Region, Sums
from omnictl.tensors.dtypes import from_wire

#: Given numbers for blocks and the bits of a peak for each, returns each block's highest peak on any rank.
Highest = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Fp8Scales:
    """Measures and holds an owner's scales.

    It is kept from one update to the next, and holds none of the source's tensors.
    """

    def __init__(self, manifest: Sequence[ManifestEntry], places: Sequence[tuple[int, Box]], shards: Memory) -> None:
        """`places` has the index into the manifest and the box of each tensor in `shards`."""
        self._manifest = manifest
        self._shard_places = places
        quantised = [number for number, (index, _) in enumerate(places) if manifest[index].arithmetic]
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for number in quantised:
            arithmetic = from_wire(manifest[places[number][0]].arithmetic)
            groups.setdefault((shards.devices[number], arithmetic), []).append(number)

        #: The blocks of each quantised shard. In memory, the states that they refer to follow the shards.
        self.blocks: dict[int, fp8.Blocks] = {}
        #: For each device and arithmetic, a row of scales and a row of peaks.
        self.states: list[torch.Tensor] = []
        self._arithmetics = [arithmetic for _, arithmetic in groups]
        #: The scales that this owner sends, which are those of the blocks whose first element it has.
        self.sent: list[torch.Tensor] = []
        self.places: list[tuple[int, Box]] = []
        #: For each state, the columns of the blocks that other shards touch too, and those blocks' numbers.
        self._shared: list[tuple[torch.Tensor, np.ndarray]] = []
        with torch.inference_mode(False):
            for (device, arithmetic), numbers in groups.items():
                self._add_state(device, arithmetic, numbers)
        moves = [(self._move(number, shards.tensors[number]), blocks) for number, blocks in self.blocks.items()]
        self._finder = fp8.Quantiser(moves, Memory([*shards.tensors, *self.states]), None)
        self._measured: list[torch.Tensor] = []

    def measure(self, shards: Sequence[torch.Tensor], highest: Highest) -> None:
        """Reads the shards, and sets the scales."""
        peaks = [state.data[1].zero_() for state in self.states]
        self._finder.run(Memory([*shards, *self.states]), None, Sums(0))
        self._measured = [own.clone() for own in peaks]
        numbers = [np.zeros(0, np.int64)]
        bits = [np.zeros(0, np.int32)]
        for own, (columns, shared) in zip(peaks, self._shared, strict=True):
            if len(shared):
                numbers.append(shared)
                bits.append(own[columns].view(torch.int32).cpu().numpy())
        agreed = torch.from_numpy(highest(np.concatenate(numbers), np.concatenate(bits))).view(torch.float32)
        parts = agreed.split([len(shared) for _, shared in self._shared]) if peaks else ()
        for index, (own, part) in enumerate(zip(peaks, parts, strict=True)):
            if len(part):
                own[self._shared[index][0]] = part.to(own.device)
            self.states[index].data[0].copy_(fp8.scales_of(own, self._arithmetics[index]))
            own.zero_()

    def confirm(self) -> None:
        """Raises if the shards' peaks are no longer those measured. Call it once all the shards have been digested."""
        differing = {}
        for base, (state, measured) in enumerate(zip(self.states, self._measured, strict=True)):
            # NaNs have several bit patterns, so they count as equal here. The update is refused for any of them.
            same = torch.isclose(state.data[1], measured, rtol=0, atol=0, equal_nan=True)
            state.data[1].zero_()
            if not same.all():
                differing[len(self._shard_places) + base] = ~same
        if differing:
            raise changed(self._names_in(differing))

    def _names_in(self, masks: Mapping[int, torch.Tensor]) -> list[str]:
        return [
            self._manifest[self._shard_places[number][0]].name
            for number, (base, first, box, _) in self.blocks.items()
            if base in masks and masks[base][first : first + box.size].any()
        ]

    def _move(self, number: int, shard: torch.Tensor) -> Move:
        index, box = self._shard_places[number]
        return Move(
            -1, self._manifest[index].shape, *box, Region(number, 0, shard.stride(), shard.dtype), None, fp8.DTYPE
        )

    def _add_state(self, device: torch.device, arithmetic: torch.dtype, numbers: Sequence[int]) -> None:
        """Allocates the scales and peaks of the shards `numbers`, and notes the blocks that other shards touch."""
        base = len(self._shard_places) + len(self.states)
        size = 0
        for number in numbers:
            touched = _in_blocks(self._shard_places[number][1], math.floor, math.ceil)
            self.blocks[number] = fp8.Blocks(base, size, touched, arithmetic)
            size += -(-touched.size // 4) * 4  # so that each shard's scales start at a multiple of 16 bytes
        state = torch.zeros(2, size, dtype=torch.float32, device=device)
        self.states.append(state)
        columns = [np.zeros(0, np.int64)]
        shared = [np.zeros(0, np.int64)]
        for number in numbers:
            index, box = self._shard_places[number]
            _, first, touched, _ = self.blocks[number]
            own = _in_blocks(box, math.ceil, math.ceil)
            steps = row_major(touched.extent)
            if own.size:
                self.sent.append(state.as_strided(own.extent, steps, first + touched.offset(own, steps)))
                self.places.append((index + 1, own))
            weight, grid = self._manifest[index].shape, self._manifest[index + 1].shape
            for edge in _edges(box, touched, weight):
                at = np.indices(edge.extent).reshape(len(grid), -1) + np.array(edge.origin)[:, None]
                columns.append(first + np.array(steps) @ (at - np.array(touched.origin)[:, None]))
                shared.append((index << 32) + np.array(row_major(grid)) @ at)
        self._shared.append((torch.from_numpy(np.concatenate(columns)).to(device), np.concatenate(shared)))


def highest_peaks(numbers: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Returns for each entry the highest peak of its block. Peaks are ordered by their bits, with NaN above all."""
    blocks, positions = np.unique(numbers, return_inverse=True)
    highest = np.zeros(len(blocks), np.uint32)
    np.maximum.at(highest, positions, bits.view(np.uint32))
    return highest[positions].view(np.int32)


def _in_blocks(box: Box, round_start: Callable[[float], int], round_end: Callable[[float], int]) -> Box:
    """Converts a box of a weight to a box of the weight's grid of blocks."""
    starts = [round_start(part.start / fp8.BLOCK) for part in box.slices()[-2:]]
    ends = [round_end(part.stop / fp8.BLOCK) for part in box.slices()[-2:]]
    sizes = (max(0, end - start) for start, end in zip(starts, ends, strict=True))
    return Box((*box.origin[:-2], *starts), (*box.extent[:-2], *sizes))


def _edges(box: Box, touched: Box, shape: Sequence[int]) -> list[Box]:
    """Returns the blocks that a box touches and does not fill. A weight's last block may be short."""
    sizes = (
        size + fp8.BLOCK - 1 if start + size == end else size for start, size, end in zip(*box, shape, strict=True)
    )
    filled = _in_blocks(Box(box.origin, (*box.extent[:-2], *list(sizes)[-2:])), math.ceil, math.floor)
    return touched.without(filled) if filled.size else [touched]
