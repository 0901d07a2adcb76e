"""Offers only what has changed since the last update.

The tensors are packed into windows, one at a time, and each is compared with the owner's copy of it. A worker packs
the same window from its live weights and patches it. From there on it is a bucket like any other, digests included.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl.internal.v1 import link_pb2 as pb
from omnictl.owner.base import Requirements
from omnictl.owner.layout import Layout, WireFormat
from omnictl.owner.offer import MappingTransfer
from omnictl.owner.ring import ALIGNMENT, Cut, Ring, aligned, offer_of
from omnictl.tensors import sparse
from omnictl.tensors.copy import Copier, Memory, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.fp8 import Quantiser
from omnictl.transport.base import STAGING, Offer
from omnictl.v1.weight_service_pb2 import Update

_WINDOW_BYTES = {"cpu": 16 << 20}
_DEVICE_WINDOW_BYTES = 256 << 20
#: Beyond this share of a window's words, or of the whole update's bytes, a patch gains too little.
_DENSEST_WINDOW = 0.4
_LARGEST_SHARE = 0.6
#: A window's row in the table of patches is three int64.
_ROW_BYTES = 24

_Patch = tuple[torch.Tensor, torch.Tensor]


class _Window(NamedTuple):
    copier: Copier | Quantiser
    #: The owner's copy of what it last sent, as int16.
    words: torch.Tensor


class DeltaBase:
    """The last version of the tensors that can be patched, in the engines' dtypes, on the tensors' own device.

    A delta's bucket holds the table of patches, then the tensors that are sent whole, and from `start` on the patches.
    """

    def __init__(
        self, layout: Layout, wire_format: WireFormat, memory: Memory, requirements: Requirements, budget: int | None
    ) -> None:
        self.made_for = wire_format, requirements.wanted, requirements.patchable, budget
        self.names = {f"{layout.component}.{name}" for name in layout.names}
        #: The id of the update that the copy holds, or "" unless that update was applied.
        self.update_id = ""
        # A worker can give back only values of its own dtype.
        patchable = [
            able and set(answers) == {to_wire(dtype)} and 0 not in shape
            for able, dtype, shape, *answers in zip(
                requirements.patchable, wire_format.dtypes, layout.shapes, *requirements.wanted, strict=True
            )
        ]
        self._device = layout.home
        size = min(
            _WINDOW_BYTES.get(self._device.type, _DEVICE_WINDOW_BYTES), (budget or 1 << 62) // 4, wire_format.size
        )
        self._window_bytes = Ring.of(size, 1).slot
        scratch = Memory([torch.empty(self._window_bytes, dtype=torch.uint8, device=self._device)])
        delta = pb.Delta(buffer=STAGING, window_bytes=self._window_bytes)
        self.windows = []
        for cuts in layout.cut(wire_format.dtypes, self._window_bytes, patchable):
            words = torch.zeros((cuts[-1].end + 1) // 2, dtype=torch.int16, device=self._device)
            self.windows.append(_Window(layout.packer(cuts, 0, memory, scratch), words))
            delta.windows.append(offer_of(cuts, 0))
        table = aligned(_ROW_BYTES * len(self.windows))
        whole: Sequence[Cut] = next(iter(layout.cut(wire_format.dtypes, 1 << 62, [not able for able in patchable])), [])
        #: The cuts that are sent whole, and their offset in the bucket.
        self.whole = whole, table
        self.start = table + aligned(whole[-1].end if whole else 0)
        self.offer = Offer(offer_of(whole, table))
        self.offer.message.start = 0
        self.offer.message.delta.CopyFrom(delta)

    @torch.inference_mode()
    def advance(self, source: Memory, sums: Sums, room: int) -> list[_Patch] | None:
        """Makes the copy equal the source. Returns each window's patch, unless they take more than `room` bytes."""
        scratch = torch.zeros(self._window_bytes // 2, dtype=torch.int16, device=self._device)
        memory = Memory([scratch.view(torch.uint8)])
        patches = []
        self.update_id = ""
        for window in self.windows:
            window.copier.run(source, memory, sums)
            new = scratch[: len(window.words)]
            if room >= 0:
                differs = new != window.words
                if int(differs.count_nonzero()) > max(_DENSEST_WINDOW * len(scratch), 4096):
                    room = -1
                else:
                    patches.append(sparse.encode(differs, window.words, new))
                    room -= _size(patches[-1])
            window.words.copy_(new)
        return patches if room >= 0 else None


class DeltaTransfer(MappingTransfer):
    """Offers patches, or whole tensors where there is no base or a patch would gain too little."""

    def __init__(self, bases: dict[bytes, DeltaBase], update: Update, *arguments: Any) -> None:
        """`bases` has the connection's bases by manifest.

        `start` writes into `update` which one the replicas must hold.
        """
        super().__init__(*arguments)
        self._bases = bases
        self._update = update

    def start(self) -> Any:
        manifest = super().start()
        self.casts = True
        base = self._bases.get(manifest.fingerprint)
        self._update.transfer.base_update_id = base.update_id if base else ""
        return manifest

    def stage(self, requirements: Requirements) -> None:
        staging = self._staging
        self._packing = None
        self._wire_format = wire_format = self._wire_format_for(requirements.wanted)
        base = self._base_for(wire_format, requirements)
        budget = staging.budget(wire_format.size, staging.device)
        usable = base.windows and base.update_id and base.update_id == self._update.transfer.base_update_id
        room = min(budget, int(_LARGEST_SHARE * wire_format.size)) - base.start if usable else -1
        sums = Sums(len(wire_format.dtypes))
        patches = base.advance(self._memory, sums, room)
        if patches is None:
            return super().stage(requirements)
        size = base.start + sum(map(_size, patches))
        staging.hold(Ring.of(min(budget, max(ALIGNMENT, 1 << size.bit_length())), 1), budget)
        self._layout.packer(*base.whole, self._memory, staging.memory).run(self._memory, staging.memory, sums)
        _write(patches, staging.memory.tensors[0], base.start)
        self._compare(sums.read()[0].tolist(), self._read(wire_format).read()[0].tolist())
        self._accept(*sums.read(), requirements)
        self._unplanned = ()
        staging.seal(self.digests())
        staging.carry(0, base.offer, self._layout.manifest.specs, size, lambda: None)
        staging.post(base.offer, size, functools.partial(self._frame, 0, 1, 1))
        staging.report(size, size)
        staging.flush()

    def applied(self, update_id: str) -> None:
        self._bases[self._layout.manifest.fingerprint].update_id = update_id

    def _base_for(self, wire_format: WireFormat, requirements: Requirements) -> DeltaBase:
        """Returns the manifest's base. A new one replaces every base that has any of the same tensors."""
        bases = self._bases
        key = self._layout.manifest.fingerprint
        budget = self._staging.max_bytes
        if key not in bases or bases[key].made_for != (
            wire_format,
            requirements.wanted,
            requirements.patchable,
            budget,
        ):
            names = {f"{self._layout.component}.{name}" for name in self._layout.names}
            for outdated in [other for other, base in bases.items() if base.names & names]:
                del bases[outdated]
            bases[key] = DeltaBase(self._layout, wire_format, self._memory, requirements, budget)
        return bases[key]


def _size(patch: _Patch) -> int:
    return aligned(patch[0].nbytes + patch[1].nbytes)


@torch.inference_mode()
def _write(patches: Sequence[_Patch], bucket: torch.Tensor, offset: int) -> None:
    """Writes the patches into a bucket from `offset` on, and their table at its start."""
    table = []
    for values, gaps in patches:
        table.append((offset, len(values), len(gaps)))
        bucket[offset : offset + values.nbytes].copy_(values)
        bucket[offset + values.nbytes : offset + values.nbytes + len(gaps)].copy_(gaps)
        offset += _size((values, gaps))
    bucket[: _ROW_BYTES * len(table)].copy_(torch.from_numpy(np.array(table, "<i8").reshape(-1).view(np.uint8)))
    if bucket.device.type != "cpu":
        torch.get_device_module(bucket.device).current_stream(bucket.device).synchronize()
