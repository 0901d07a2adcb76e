"""Offers tensors that an iterator makes one by one. Each is copied before the next is asked for.

A stream usually yields the same names and shapes as last time. Its series of offers is kept, with a view of the staging
memory for each tensor, so a tensor costs one comparison and one copy. The workers keep what they compiled for the
offers. From the first tensor that differs, the series is made anew.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.owner import steps
from omnictl.owner.base import Manifest, Requirements, Transfer, changed, check_tensor, device_of
from omnictl.owner.ring import Cut, Cutter, Ring, aligned, offer_of
from omnictl.owner.staging import Staging
from omnictl.recent import Recent
from omnictl.sources.source import Pairs
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import INFINITE, Copier, Memory, Move, Sums
from omnictl.tensors.dtypes import to_wire
from omnictl.tensors.inspect import check_flags, reader
from omnictl.transport import cuda
from omnictl.transport.base import Offer
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.v1.weight_service_pb2 import Update

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")

_Sums = tuple[np.ndarray, np.ndarray]


class _Bucket(NamedTuple):
    offer: Offer
    size: int
    #: The tensors that the bucket has a part of, and what digests those parts in the staging memory.
    tensors: range
    reader: Copier


@dataclasses.dataclass(eq=False)
class Series:
    """What a stream yielded, and where it went."""

    #: The component, the first name, the ring, and the packing memory's slots and device.
    key: tuple[Any, ...]
    #: For each tensor: its name, shape and dtype, the same as a message, and its cuts.
    signatures: list[tuple[str, torch.Size, torch.dtype]] = dataclasses.field(default_factory=list)
    specs: list[TensorSpec] = dataclasses.field(default_factory=list)
    cuts: list[list[Cut]] = dataclasses.field(default_factory=list)
    names: set[str] = dataclasses.field(default_factory=set)
    buckets: list[_Bucket] = dataclasses.field(default_factory=list)
    #: Set once the stream has ended.
    manifest: Manifest | None = None
    #: Whether the engines have taken the stream as a whole model or component.
    applied: bool = False


class StreamTransfer(Transfer):
    """The transfer of tensors that can be read only once, in their order."""

    repeatable = False

    def __init__(
        self,
        pairs: Pairs,
        again: Callable[[], Pairs] | None,
        update: Update,
        recent: Recent[tuple, Series],
        staging: Staging,
        ring: Ring | None = None,
    ) -> None:
        """`again` makes the same tensors anew, where that is possible. `recent` has the series of the connection's last
        streams. Ranks that stream side by side give the same `ring`, so that all pause at the same tensor.
        """
        self._component = update.component
        self._partial = update.partial
        self._recent = recent
        self._staging = staging
        self._ring = ring
        self._steps = steps.StepWatcher()
        #: The manifest, digests and flags of a first pass over all the tensors.
        self._checked = _check_ahead(again(), update.component) if again else None
        first = list(itertools.islice(pairs, 1))
        self._first_name = first[0][0] if first else ""
        self.device = device_of(first[0][1]) if first and type(first[0][1]) in _PLAIN else _CPU
        if self.device.type == "meta":
            check_tensor(*first[0])
        self._pairs = itertools.chain(_emptying(first), pairs)
        self._buckets: Iterator[bool] | None = None
        #: The digests and flags of each bucket that has been packed.
        self._sums: list[_Sums] = []
        self._packed = 0
        self._ended = False
        #: The first tensor that differs from the series, and the address of each tensor's storage.
        self._departure: int | None = None
        self._addresses: list[Any] = []
        self._wanted: tuple[tuple[int, ...], ...] = ()
        self._follows_plan = False

    def start(self) -> Manifest:
        if self._buckets is None:
            self._series = self._find_series()
            self._buckets = self._pack()
            while not self._ended and self._packed < self._slots:
                self._pack_next()
            self._staging.flush()
        series = self._series
        if self._checked:
            self._manifest = self._checked[0]
        elif series.manifest and (self._ended or (series.applied and not self._partial)):
            self._manifest = series.manifest
        else:
            self._manifest = Manifest(series.specs[: series.buckets[self._packed - 1].tensors.stop], "", whole=False)
        return self._manifest

    def stage(self, requirements: Requirements) -> None:
        """A stream that has ended is sealed now, as a mapping is. Any other is sealed after its last bucket."""
        planned = bool(requirements.fingerprint) and requirements.fingerprint == self._manifest.fingerprint
        self._streamed = not self._ended
        #: How many tensors the workers have been told of, and where they have to forget the planned ones.
        self._named = len(self._manifest.specs) if planned else 0
        self._departure = 0 if requirements.fingerprint and not planned else None
        self._follows_plan = planned
        self._wanted = requirements.wanted if planned or not requirements.fingerprint else ()
        if self._checked:
            self._check(range(len(self._manifest.specs)), self._checked[2])
        for bucket, (_, flags) in zip(self._series.buckets, self._sums, strict=False):
            self._check(bucket.tensors, flags)
        if self._ended:
            self._seal()
        for number in range(self._packed):
            self._post(number, more_staged=number + 1 < self._packed)

    def finish(self) -> None:
        while not self._ended and self._staging.listening():
            self._pack_next()
            if self._ended:
                self._seal()
            self._post(self._packed - 1, more_staged=False)
        self._staging.flush()

    def digests(self) -> bytes:
        self._staging.flush()
        while not self._ended:
            self._pack_next()
            self._staging.flush()  # no worker reads these buckets, so no receipt keeps their slots from being reused
        total = np.zeros(len(self._series.specs), "<u8")
        for bucket, (digests, _) in zip(self._series.buckets, self._sums, strict=True):
            total[bucket.tensors.start : bucket.tensors.stop] += digests
        return total.tobytes()

    def content(self, *, read_on: bool) -> tuple[list[TensorSpec], bytes] | None:
        if self._checked:
            return list(self._checked[0].specs), self._checked[1].astype("<u8").tobytes()
        return (self._series.specs, self.digests()) if self._ended or read_on else None

    def applied(self, update_id: str) -> None:
        self._series.applied = self._ended and not self._partial

    def close(self) -> None:
        self._buckets = None

    def _find_series(self) -> Series:
        """Makes room for the stream's ring, and returns the remembered series that fits it, or a new one."""
        staging = self._staging
        budget = self._ring.size if self._ring else staging.budget(None, self.device)
        ring = self._ring or staging.ring_for(None, budget)
        staging.hold(ring, budget, lazily=True)
        self._slots = ring.slots
        key = self._component, self._first_name, ring, staging.packing, staging.device
        series = self._recent.get(key) or Series(key)
        self._recent[key] = series
        staging.views = {kept: views for kept, views in staging.views.items() if kept in self._recent.values()}
        return series

    def _pack_next(self) -> None:
        """Packs one bucket, and has it checked and carried in the background."""
        assert self._buckets is not None
        staging, series, number = self._staging, self._series, self._packed
        staging.claim(number)
        self._ended = next(self._buckets)
        if number == len(series.buckets):
            series.buckets.append(self._compile(number))
        bucket, memory = series.buckets[number], staging.memory
        sums = Sums(len(bucket.tensors))
        if staging.device == _CPU:
            fetch: Callable[[], _Sums] = functools.partial(_read, bucket.reader, memory, sums)
        else:
            self._follow_stream()
            bucket.reader.run(memory, None, sums)
            fetch = sums.fetch()

        def packed() -> None:
            self._sums.append(fetch())
            self._check(bucket.tensors, self._sums[-1][1])

        staging.carry(number, bucket.offer, series.specs, bucket.size, packed, in_background=True)
        self._packed += 1
        total = sum(bucket.size for bucket in series.buckets) if self._ended else None
        staging.report(bucket.size, total)

    def _pack(self) -> Iterator[bool]:
        """Copies the tensors. Each time that a bucket is full, it yields whether the stream has ended."""
        series, staging, addresses = self._series, self._staging, self._addresses
        signatures, views = series.signatures, staging.views.setdefault(series, [])
        gpu = staging.device.index if staging.device.type == "cuda" else None
        # The driver queues a copy in two thirds of the time that torch takes, which is most of what a tensor costs.
        driver_copy = cuda.driver().cuMemcpyDtoDAsync if cuda.usable(staging.device) else None
        self._stream: Any = None
        index = bucket = 0
        raw_stream = None
        for name, tensor in self._pairs:
            try:
                pointer, signature = tensor.data_ptr(), (name, tensor.shape, tensor.dtype)
                address = pointer - tensor.storage_offset() * tensor.element_size()
            except (AttributeError, RuntimeError):
                check_tensor(name, tensor)
                raise
            if not address or type(tensor) not in _PLAIN or tensor.is_neg() or tensor.is_conj():
                check_tensor(name, tensor)
            if index >= len(signatures) or signatures[index] != signature:
                self._learn(index, bucket, name, tensor)
            if index == len(views):
                views.append(self._views(series.cuts[index]))
            if gpu is not None and raw_stream != torch._C._cuda_getCurrentRawStream(gpu):
                raw_stream = self._follow_stream()
            for number, view, part, target, size in views[index]:
                if number != bucket:
                    yield False
                    bucket = number
                flat = driver_copy and part is None and tensor.is_contiguous()
                if flat and tensor.get_device() == gpu == torch._C._cuda_getDevice():
                    (failed,) = driver_copy(target, pointer, size, raw_stream)  # type: ignore[misc]
                    if not failed:
                        continue
                # The iterator may refill host memory as soon as it runs again, so a copy from there is waited for.
                values = tensor.detach() if tensor.requires_grad else tensor
                view.copy_(values if part is None else values[part], gpu is not None and tensor.is_cuda)
                del values
            addresses.append(address)
            index += 1
            del tensor
        if index < len(signatures):
            self._depart(index, bucket)
        series.manifest = series.manifest or Manifest(list(series.specs), self._component)
        self._check_source()
        yield True

    def _follow_stream(self) -> int:
        """Keeps the copies in order though an iterator yields inside a `torch.cuda.stream` block.

        Returns the current stream's handle.
        """
        stream = torch.get_device_module(self._staging.device).current_stream(self._staging.device)
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        return getattr(stream, "cuda_stream", 0)

    def _learn(self, index: int, bucket: int, name: str, tensor: torch.Tensor) -> None:
        """Adds a tensor that the series does not have at `index`, in place of all that the series has from there on."""
        series = self._series
        check_tensor(name, tensor)
        if index < len(series.signatures) or series.manifest:
            self._depart(index, bucket)
        if name in series.names:
            raise manifests.duplicates([name])
        shape = tuple(tensor.shape)
        spec = TensorSpec(name=name, dtype=to_wire(tensor.dtype, name), shape=shape)
        cutter = Cutter(self._staging.packing.slot, series.cuts[-1][-1] if index else None)
        series.cuts.append(list(cutter.cut(index, shape, Box.whole(shape), tensor.dtype)))
        series.specs.append(spec)
        series.names.add(name)
        series.signatures.append((name, tensor.shape, tensor.dtype))

    def _depart(self, index: int, bucket: int) -> None:
        """Forgets the series from this tensor on."""
        series = self._series
        self._staging.flush()  # the checks that are queued refer to the old series
        if self._follows_plan and not self._checked:
            self._departure = self._named = index
            self._follows_plan = False
            self._wanted = ()
        series.manifest = None
        series.applied = False
        del series.signatures[index:], series.specs[index:], series.cuts[index:], series.buckets[bucket:]
        del self._staging.views[series][index:]
        series.names = {spec.name for spec in series.specs}

    def _views(self, cuts: list[Cut]) -> list[tuple[int, torch.Tensor, Any, int, int]]:
        """Returns for each cut its bucket, its view, its slices of the tensor, and the view's address and size."""
        views = []
        for cut in cuts:
            view = self._staging.view(cut)
            part = None if len(cuts) == 1 else cut.box.slices()
            views.append((cut.bucket, view, part, view.data_ptr(), cut.end - cut.offset))
        return views

    def _compile(self, number: int) -> _Bucket:
        series, staging = self._series, self._staging
        first = max(0, series.buckets[-1].tensors.stop - 1) if number else 0
        cuts = [cut for own in series.cuts[first:] for cut in own if cut.bucket == number]
        tensors = range(cuts[0].tensor, cuts[-1].tensor + 1) if cuts else range(0)
        start = staging.packing.start(number)
        moves = [
            Move(cut.tensor - tensors.start, cut.shape, *cut.box, cut.region(start), None, cut.dtype) for cut in cuts
        ]
        _, _, ring, _, _ = series.key
        offer = Offer(offer_of(cuts, ring.start(number)))
        return _Bucket(offer, aligned(cuts[-1].end) if cuts else 0, tensors, Copier(moves, staging.memory))

    def _check(self, tensors: range, flags: np.ndarray) -> None:
        if flags.any():
            specs = self._checked[0].specs if self._checked else self._series.specs
            names = [spec.name for spec in specs[tensors.start : tensors.stop]]
            for dtypes in self._wanted or [()]:
                check_flags(flags, names, dtypes[tensors.start : tensors.stop] if tensors.stop <= len(dtypes) else ())

    def _check_source(self) -> None:
        specs = self._series.specs
        if stepped := self._steps.stepped(self._addresses):
            raise changed([specs[index].name for index in stepped])
        if self._checked and specs != self._checked[0].specs:
            raise changed(["the source's names or shapes"])

    def _seal(self) -> None:
        digests = self.digests()
        if self._checked:
            differing = np.flatnonzero(np.frombuffer(digests, "<u8") != self._checked[1]).tolist()
            if differing:
                raise changed([self._series.specs[index].name for index in differing])
        self._staging.seal(digests)

    def _post(self, number: int, *, more_staged: bool) -> None:
        bucket = self._series.buckets[number]
        frame = pb.Bucket(
            last=self._ended and number + 1 == self._packed,
            more_staged=more_staged,
            streamed=self._streamed,
            departs_at=self._departure,
            tensors=self._series.specs[self._named : bucket.tensors.stop],
        )
        self._named = max(self._named, bucket.tensors.stop)
        self._departure = None

        def with_flags() -> pb.Bucket:
            first, flags = bucket.tensors.start, self._sums[number][1]
            if self._checked and not number:
                first, flags = 0, self._checked[2]
            frame.infinite.extend((np.flatnonzero(flags & INFINITE) + first).tolist())
            return frame

        self._staging.post(bucket.offer, bucket.size, with_flags)


def _emptying(items: list[tuple[str, torch.Tensor]]) -> Pairs:
    """Yields the pairs, and keeps no tensor alive once it has been taken."""
    while items:
        yield items.pop()


def _read(copier: Copier, memory: Memory, sums: Sums) -> _Sums:
    copier.run(memory, None, sums)
    return sums.read()


def _check_ahead(pairs: Pairs, component: str) -> tuple[Manifest, np.ndarray, np.ndarray]:
    """Makes every tensor once only to check it, so that the stream is not refused half-way."""
    specs, digests, flags = [], [], []
    readers: dict[tuple[Any, ...], Copier] = {}
    for name, tensor in pairs:
        check_tensor(name, tensor)
        specs.append(TensorSpec(name=name, dtype=to_wire(tensor.dtype, name), shape=tensor.shape))
        memory = Memory([tensor])
        kind = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        if kind not in readers:
            readers[kind] = reader([tensor], memory)
        digest, flag = _read(readers[kind], memory, Sums(1))
        digests.append(digest[0])
        flags.append(flag[0])
    manifests.check(specs)
    return Manifest(specs, component), np.array(digests, np.uint64), np.array(flags, np.uint8)
