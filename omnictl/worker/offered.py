"""The tensors that a generated client offers: in uploads, in files, or in CUDA memory. A rank reads what it needs."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl import offer as offers
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.plan.plan import RankManifest
from omnictl.sources.files import Disk
from omnictl.sources.tensor_file import stamp
from omnictl.tensors.boxes import Box
from omnictl.tensors.copy import Copier, Move, Sums
from omnictl.tensors.dtypes import from_wire
from omnictl.transport import cuda_ipc
from omnictl.v1 import offer_pb2
from omnictl.worker.checked import CheckedSource, aligned
from omnictl.worker.offer import Bucket, MappedOffer
from omnictl.worker.uploads import Uploads, require_room

BUCKET_BYTES = 32 << 20


class _Piece(NamedTuple):
    """A shard, or some of its rows."""

    tensor: int
    box: Box
    buffer: int
    offset: int
    size: int


class _File:
    """An offered file. It is read and never mapped: a mapped file that its owner truncates would kill the engine."""

    def __init__(self, disk: Disk, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._file = io.FileIO(disk.open(disk.find(path)))
        status = os.fstat(self._file.fileno())
        self._stamp = stamp(status)
        self.nbytes = status.st_size

    def read(self, into: np.ndarray, offset: int) -> None:
        with self._lock:
            if self._file.closed:
                raise Error(Reason.ABORTED, "the update has ended")
            while len(into) and (count := os.preadv(self._file.fileno(), [into.data], offset)):
                into, offset = into[count:], offset + count
            if len(into) or stamp(os.fstat(self._file.fileno())) != self._stamp:
                raise Error(Reason.SOURCE_CHANGED, f"{self._path} changed during the update; offer it again")

    def close(self) -> None:
        with self._lock:
            self._file.close()


class OfferSource(CheckedSource[_Piece]):
    """Reads the offer once at prepare, to check it. What comes from files is kept for the commit, if it fits."""

    name = "the offer"

    def __init__(self, offer: offer_pb2.Offer, roots: Sequence[str], uploads: Uploads, device: torch.device) -> None:
        """`offer` must have passed `omnictl.offer.check`."""
        super().__init__()
        self._offer = offer
        self._device = device
        self.specs = [tensor.spec for tensor in offer.tensors]
        self._dtypes = [from_wire(spec.dtype, spec.name) for spec in self.specs]
        self._given = {index: tensor.digest for index, tensor in enumerate(offer.tensors) if tensor.HasField("digest")}
        self._files: dict[int, _File] = {}
        #: CUDA memory is mapped when it is first read, as a rank may be unable to reach what it does not need.
        self._memory: dict[int, torch.Tensor] = {}
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._pieces = self._cut(self._open(Disk(Reason.INVALID_ARGUMENT, roots, on_engine=True), uploads))
            on_failure.pop_all()

    def confirm(self, digests: np.ndarray, names: Sequence[str]) -> None:
        if changed := [names[index] for index in np.flatnonzero(digests != self.digests).tolist()]:
            raise Error(
                Reason.SOURCE_CHANGED,
                f"{listing(changed)} changed during the update; offer them again, and keep them as they are",
            )

    def whole_tensors(self, deadline: Deadline) -> dict[str, torch.Tensor]:
        """Copies every tensor into host memory, for an adapter."""
        require_room(manifests.size(self.specs))
        forms = zip(self.specs, self._dtypes, strict=True)
        tensors = [torch.empty(tuple(spec.shape), dtype=dtype, device="cpu") for spec, dtype in forms]
        for bucket in self._verified(self._buckets(self._pieces)):
            deadline.check("the offer to be read")
            for shard in bucket.offer.shards(self.specs):
                tensors[shard.tensor][shard.box.slices()] = bucket.offer.view(shard)
        return {spec.name: tensor for spec, tensor in zip(self.specs, tensors, strict=True)}

    def close(self, why: Error | None = None) -> None:
        super().close(why)
        self._memory = {}
        for file in self._files.values():
            file.close()

    def _open(self, disk: Disk, uploads: Uploads) -> list[int]:
        """Takes the uploads and opens the files. Returns each buffer's size."""
        sizes = []
        for number, buffer in enumerate(self._offer.buffers):
            if buffer.upload_id:
                self._memory[number] = uploads.take(buffer.upload_id)
                sizes.append(self._memory[number].nbytes)
            elif buffer.path:
                self._files[number] = _File(disk, buffer.path)
                sizes.append(self._files[number].nbytes)
            else:
                sizes.append(buffer.cuda.size)
        return sizes

    def _cut(self, buffer_sizes: Sequence[int]) -> list[_Piece]:
        pieces = []
        for index, (tensor, dtype) in enumerate(zip(self._offer.tensors, self._dtypes, strict=True)):
            for shard in tensor.shards:
                box = Box(*offers.box_of(shard, tensor.spec.shape))
                piece = _Piece(index, box, shard.buffer, shard.offset, box.size * dtype.itemsize)
                if shard.offset % dtype.itemsize:
                    raise offers.malformed(f"the offset of {tensor.spec.name} is no multiple of {dtype.itemsize}")
                if shard.offset + piece.size > buffer_sizes[shard.buffer]:
                    ends = f"ends at byte {shard.offset + piece.size:,} of {buffer_sizes[shard.buffer]:,}"
                    raise offers.malformed(f"a shard of {tensor.spec.name} {ends}")
                if piece.size:
                    pieces += _bands(piece) if shard.buffer in self._files else [piece]
        return pieces

    def _staged_bytes(self, pieces: Sequence[_Piece]) -> int:
        return sum(piece.size for piece in pieces if piece.buffer in self._files)

    def _needed(self, manifest: RankManifest, *, whole: bool) -> list[_Piece]:
        if whole:
            return self._pieces
        return [
            piece
            for piece in self._pieces
            if piece.tensor in self._given
            or not all(route.replayed for route in manifest.routes[piece.tensor])  # the loader takes whole tensors
            or any(box.overlap(piece.box) for box in manifest.boxes[piece.tensor])
        ]

    def _buckets(
        self, pieces: Sequence[_Piece], manifest: RankManifest | None = None, *, reuse: bool = False
    ) -> Iterator[Bucket]:
        groups: list[list[_Piece]] = [[]]
        filled = 0
        for piece in pieces:
            size = piece.size if piece.buffer in self._files else 0
            if filled and filled + size > BUCKET_BYTES:
                groups.append([])
                filled = 0
            groups[-1].append(piece)
            filled += size
        for group in groups:
            yield Bucket(self._read(group), last=group is groups[-1], infinite=self._infinite)

    def _read(self, pieces: Sequence[_Piece]) -> MappedOffer:
        """Makes an offer of the pieces. Those that lie in files are read into one more buffer."""
        size = sum(aligned(piece.size) for piece in pieces if piece.buffer in self._files)
        copies = torch.empty(size, dtype=torch.uint8, device="cpu")
        filled = 0
        shards = []
        buffers = {len(self._offer.buffers): copies}
        for tensor, box, number, offset, size in pieces:
            if file := self._files.get(number):
                file.read(copies.numpy()[filled : filled + size], offset)
                number, offset, filled = len(self._offer.buffers), filled, filled + aligned(size)
            elif number not in buffers:
                buffers[number] = self._mapped(number)
            dtype = self.specs[tensor].dtype
            shards.append(
                pb.Shard(tensor=tensor, origin=box.origin, extent=box.extent, dtype=dtype, buffer=number, offset=offset)
            )
        return MappedOffer(pb.Offer(shards=shards), buffers)

    def _mapped(self, number: int) -> torch.Tensor:
        memory = self._memory
        self._require_open()
        if number not in memory:
            cuda = self._offer.buffers[number].cuda
            buffer = pb.Buffer(id=number, size=cuda.size, cuda=pb.CudaMemory(ipc_handle=cuda.ipc_handle))
            try:
                memory[number] = cuda_ipc.open_buffer(buffer, self._device)
            except Error as error:
                cause = f"the worker on {self._device} cannot map buffer {number} ({error})"
                raise Error(Reason.INVALID_ARGUMENT, f"{cause}; see omnictl.v1.CudaMemory, or upload it") from None
        return memory[number]

    def _verified(self, buckets: Iterator[Bucket]) -> Iterator[Bucket]:
        """Compares the tensors with the digests that the client has given for them."""
        sums = Sums(len(self.specs))
        for bucket in buckets:
            yield bucket
            if self._given:
                offer = bucket.offer
                moves = [
                    Move(index, tuple(self.specs[index].shape), *box, region, None, region.dtype)
                    for index, box, region in offer.shards(self.specs)
                    if index in self._given
                ]
                Copier(moves, offer.memory).run(offer.memory, None, sums)
        found = sums.read()[0].tolist()
        if wrong := [self.specs[index].name for index, digest in self._given.items() if found[index] != digest]:
            raise Error(
                Reason.DIGEST_MISMATCH,
                f"the values of {listing(wrong)} have other digests than the offer gives; check offsets and dtypes",
            )


def _bands(piece: _Piece) -> list[_Piece]:
    """Cuts a piece along its first dimension that is longer than 1, until the parts fit a bucket."""
    if piece.size <= BUCKET_BYTES:
        return [piece]
    origin, extent = piece.box
    axis = next(axis for axis, count in enumerate(extent) if count > 1)
    row = piece.size // extent[axis]
    step, bands = max(BUCKET_BYTES // row, 1), []
    for first in range(0, extent[axis], step):
        count = min(step, extent[axis] - first)
        box = Box(
            (*origin[:axis], origin[axis] + first, *origin[axis + 1 :]), (*extent[:axis], count, *extent[axis + 1 :])
        )
        bands += _bands(piece._replace(box=box, offset=piece.offset + first * row, size=count * row))
    return bands
