"""Writes an update into the model. This runs on the engine's own thread, while no request does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.internal.v1.worker_pb2 import Written
from omnictl.plan.infinite import refuse_infinite
from omnictl.plan.plan import RankManifest
from omnictl.tensors.copy import Sums
from omnictl.tensors.inspect import check_flags
from omnictl.worker.delta import Delta
from omnictl.worker.layers import Layers
from omnictl.worker.offer import Bucket, MappedOffer, malformed
from omnictl.worker.program import Program
from omnictl.worker.source import PulledSource
from omnictl.worker.staged import Staged, incomplete


class Write:
    """One rank's write of one staged update."""

    def __init__(self, staged: Staged, manifest: RankManifest, written: Written) -> None:
        """`written` is filled in as the write goes on."""
        self._staged = staged
        self._source = staged.source
        self._written = written
        self.manifest = manifest
        #: Whether the whole manifest has been known from the start.
        self.closed = staged.manifest is not None
        #: The dtype that each tensor came in, for those that cannot be read back.
        self.dtypes: dict[int, torch.dtype] = {}
        # An owner that did not know the manifest did not know which values the engine's dtypes can hold either.
        self._sums = _GrowingSums(flags=not self.closed)
        #: For each tensor, how many elements have passed by, and how many of them this rank has read.
        self._offered, self._read = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self._unchecked_infinite: set[int] = set()
        self._layers: Layers | None = None

    def run(self, deadline: Deadline) -> np.ndarray:
        """Writes all buckets, and returns the digests of what the rank read."""
        staged = self._staged
        live = self.manifest.plan.live
        if self.closed and not staged.streamed:
            self._expect(deadline)  # the sender has then found every value fit to be written
        live.synchronize()
        try:
            with live.writing():
                self._take_buckets(deadline)
                manifest = self.manifest
                self._read = _padded(self._read, len(manifest.specs))
                if (self._read != manifest.reads).any():
                    raise incomplete(manifest, self._read)
                if not self.closed:
                    manifest.message()  # refuses a layer that a stream has left half-filled
                if self._layers:
                    self._layers.finish(manifest)
                self._finish_models()
        finally:
            self._layers = None
            live.synchronize()
        digests, flags = self._sums.total(len(manifest.specs))
        if not self.closed:
            check_flags(flags, manifest.names, manifest.dtypes)
        if manifest.ties:
            manifest.check_ties(digests)
        if isinstance(self._source, PulledSource):  # for senders, the replica compares the digests of all ranks
            self._source.confirm(digests, manifest.names)
        self._written.digests = digests.astype("<u8").tobytes()
        self._expect(deadline)
        return digests

    def _take_buckets(self, deadline: Deadline) -> None:
        # Each rank of a sharded trainer has a part of every layer, so a layer is filled from all of them in one go.
        together = self._staged.all_here and self._staged.senders > 1
        held: list[Bucket] = []
        while bucket := self._source.next(deadline):
            self._admit(bucket)
            if bucket.offer.delta:
                for window in Delta.of(bucket.offer, self.manifest).patched():
                    self._apply([window])
            if together:
                held.append(bucket)
            else:
                self._apply([bucket.offer])
                bucket.release()
        if held:
            self._apply([bucket.offer for bucket in held])
        for bucket in held:
            bucket.release()

    def _admit(self, bucket: Bucket) -> None:
        """Follows the manifest as a stream tells it, and refuses a bucket before any of it is written."""
        manifest = self.manifest
        if bucket.departs_at is not None:
            if bucket.departs_at > len(manifest.specs) or self._offered[bucket.departs_at :].any():
                raise malformed(f"it cannot depart from its manifest at tensor {bucket.departs_at}")
            manifest = self.manifest = RankManifest(
                manifest.plan, manifest.component, manifest.specs[: bucket.departs_at]
            )
            self.closed = False
            self._written.changed = True
            self._sums.with_flags = True
        if bucket.tensors and not self.closed:
            manifest.extend(bucket.tensors)
        self._unchecked_infinite.update(bucket.infinite)
        if known := sorted(index for index in self._unchecked_infinite if index < len(manifest.names)):
            refuse_infinite(manifest.plan, [manifest.names[index] for index in known], self._staged.infinite)
            self._unchecked_infinite.difference_update(known)

    def _apply(self, offers: Sequence[MappedOffer]) -> None:
        """Copies the offers into the model, and returns when their memory has been read."""
        manifest = self.manifest
        written = self._written
        count = len(self.manifest.specs)
        programs = [Program.of(offer, manifest) for offer in offers]
        sums = self._sums.sums(count)
        self._offered, self._read = _padded(self._offered, count), _padded(self._read, count)
        for offer, program in zip(offers, programs, strict=True):
            written.touched |= program.touches
            program.copier.run(offer.memory, manifest.plan.live.memory, sums)
            written.replayed_bytes += program.replayed_bytes
            written.reloaded_bytes += program.reloaded_bytes
            self.dtypes |= program.dtypes
            np.add.at(self._offered, program.tensors, program.sizes)
            np.add.at(self._offered, *offer.unsent)
            np.add.at(self._read, program.tensors, program.reads)
        if manifest.groups:
            # Processing may wait for the other ranks, and a sender for all ranks. So a sender's tensor counts as here
            # only when the others' slices have passed too. From files, each rank reads just its own, at its own pace.
            arrived = self._offered >= manifest.sizes if self._staged.senders else self._read >= manifest.reads
            self._layers = self._layers or Layers(self._staged.options, written)
            self._layers.take(manifest, list(zip(offers, programs, strict=True)), sums, arrived, closed=self.closed)
        for program in programs:
            program.copier.wait()

    def _finish_models(self) -> None:
        live = self.manifest.plan.live
        for model in self.manifest.plan.models:
            for fill in model.fills:  # constants never change, but a sleep may have discarded them
                live.view(fill.span, fill.shape, fill.strides).fill_(fill.value)
            if model.model.hooks_whole_model and self.manifest.routes_into(model):
                model.model.process_model()

    def _expect(self, deadline: Deadline) -> None:
        """Waits for the senders' digests, and adds them to the rank's account of the write."""
        self._written.expected = self._source.expected(deadline)
        if self._staged.senders and len(self._written.expected) != 8 * len(self.manifest.specs):
            raise malformed("it has not one digest for each tensor")


class _GrowingSums:
    """Sums for a manifest that may change its length. They stay on the device until they are asked for."""

    def __init__(self, flags: bool) -> None:
        self.with_flags = flags
        self._sums: Sums | None = None
        self._count = 0
        self._digests = np.zeros(0, np.uint64)
        self._flags = np.zeros(0, np.uint8)

    def sums(self, count: int) -> Sums:
        if self._sums is None or (count, self.with_flags) != (self._count, self._sums.wants_flags):
            self.total(count)
            self._sums = Sums(count, flags=self.with_flags)
            self._count = count
        return self._sums

    def total(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._digests, self._flags = _padded(self._digests, count), _padded(self._flags, count)
        if self._sums is not None:
            digests, flags = self._sums.read()
            self._digests += _padded(digests, count)
            self._flags |= _padded(flags, count)
            self._sums = None
        return self._digests, self._flags


def _padded(values: np.ndarray, count: int) -> np.ndarray:
    if len(values) >= count:
        return values[:count]
    return np.concatenate([values, np.zeros(count - len(values), values.dtype)])
