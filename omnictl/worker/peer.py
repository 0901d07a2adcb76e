"""Another replica's workers, as the owners of an update's tensors. A rank fetches only its own slices."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.fanout import Call, wait
from omnictl.internal.v1 import link_pb2
from omnictl.internal.v1 import peer_pb2 as pb
from omnictl.internal.v1.remote_pb2 import Payload, RelayRequest, SurveyRequest
from omnictl.plan.plan import RankManifest
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel
from omnictl.tensors.boxes import Box, joined
from omnictl.tensors.dtypes import from_wire
from omnictl.tensors.inspect import digests_of
from omnictl.transport.survey import nccl_obstacle, survey
from omnictl.transport.trial import PROOF_SECONDS
from omnictl.v1.engine_service_pb2 import WorkerStatus
from omnictl.worker.offer import Bucket, MappedOffer
from omnictl.worker.remote import RemoteIncomingLink, RemoteService
from omnictl.worker.source import PulledSource, closing_error

BUCKET_BYTES = {"cpu": 8 << 20, "cuda": 64 << 20}

_log = logging.getLogger("omnictl")
#: One bucket is packed while another is sent, and a third is written.
_IN_FLIGHT = 3
_ALIGNMENT = 16
_POLL_SECONDS = 0.05


@dataclasses.dataclass(eq=False)
class _Owner:
    """One of the peer's workers."""

    channel: Channel
    listing: pb.ListOfferResponse
    #: "nccl" or "gloo", once `_choose_transport` has run.
    transport: str = ""


class _PeerBox(NamedTuple):
    """A box that one of the peer's workers holds."""

    owner: _Owner
    #: The tensor's index in that owner's listing.
    tensor: int
    box: Box


class _Piece(NamedTuple):
    """A box to fetch, and the bytes that it takes in a payload."""

    #: The tensor's index in `specs`.
    tensor: int
    source: _PeerBox
    size: int
    #: Whether the write digests the piece. The engine's loader may need a whole tensor, and still take only a part.
    digested: bool = True


class _Fetch(NamedTuple):
    """A payload that has been asked for."""

    pieces: Sequence[_Piece]
    request: pb.SendShardsRequest
    link: RemoteIncomingLink
    call: Call


class PeerSource(PulledSource):
    """Fetches the tensors during the write, and so takes no staging: a replica that is behind serves nothing anyway."""

    def __init__(
        self,
        offer: pb.PeerOffer,
        worker: WorkerStatus,
        device: torch.device,
        remote: RemoteService,
        connect: Callable[[str], Channel],
    ) -> None:
        self._offer = offer
        self._worker = worker
        self._device = device
        self._remote = remote
        self._connect = connect
        self._owners: list[_Owner] = []
        self._held: dict[str, list[_PeerBox]] = collections.defaultdict(list)
        #: Links and their names, by the bucket's slot and the owner, since a link takes one payload at a time.
        self._links: dict[tuple[int, _Owner], tuple[str, RemoteIncomingLink]] = {}
        self._buckets: collections.deque[list[_Piece]] = collections.deque()
        self._arriving: collections.deque[tuple[int, list[_Fetch]]] = collections.deque()
        self._free_slots = list(range(_IN_FLIGHT))
        self._sent = np.zeros(0, np.uint64)
        self._lock = threading.RLock()
        self._closing = contextlib.ExitStack()

    def first(self, deadline: Deadline) -> list[Bucket]:
        if not self._owners:
            self._list(deadline)
        return []

    def check(self, manifest: RankManifest, deadline: Deadline) -> None:
        """Sorts what the rank reads into buckets, and tries the transport from each of the peer's workers."""
        if other := [spec.name for spec, dtype in zip(self.specs, manifest.dtypes, strict=True) if spec.dtype != dtype]:
            raise Error(Reason.DTYPE_MISMATCH, f"the peer holds {listing(other, 3)} in another dtype")
        pieces: list[_Piece] = []
        size = 0
        limit = BUCKET_BYTES.get(self._device.type, BUCKET_BYTES["cpu"])
        self._buckets = collections.deque()
        self._sent = np.zeros(len(self.specs), np.uint64)
        for together in self._pieces(manifest, limit):
            added = sum(piece.size for piece in together)
            if pieces and size + added > limit:
                self._buckets.append(pieces)
                pieces, size = [], 0
            pieces += together
            size += added
        self._buckets.append(pieces)
        one_of_each_owner = {piece.source.owner: piece for bucket in self._buckets for piece in bucket}
        for piece in one_of_each_owner.values():
            self._choose_transport(piece, deadline)

    def next(self, deadline: Deadline) -> Bucket | None:
        while self._buckets and self._free_slots:
            by_owner = collections.defaultdict(list)
            for piece in self._buckets.popleft():
                by_owner[piece.source.owner].append(piece)
            slot = self._free_slots.pop()
            self._arriving.append((slot, [self._fetch(pieces, slot, deadline) for pieces in by_owner.values()]))
        if not self._arriving:
            return None
        slot, fetches = self._arriving.popleft()
        offer, buffers = link_pb2.Offer(), {}
        for number, fetch in enumerate(fetches):
            buffers[number], digests = self._arrived(fetch)
            for piece, shard, digest in zip(fetch.pieces, fetch.request.shards, digests, strict=True):
                shard.tensor = piece.tensor
                shard.buffer = number
                shard.dtype = self.specs[piece.tensor].dtype
                if piece.digested:
                    np.add.at(self._sent, piece.tensor, np.uint64(digest))
            offer.shards.extend(fetch.request.shards)
        last = not (self._buckets or self._arriving)
        return Bucket(MappedOffer(offer, buffers), last=last, release=lambda: self._free_slots.append(slot))

    def confirm(self, digests: np.ndarray, names: Sequence[str]) -> None:
        if wrong := [names[index] for index in np.flatnonzero(digests != self._sent).tolist()]:
            raise Error(Reason.TRANSFER_FAILED, f"{listing(wrong)} arrived with other values than the peer sent")

    def adapter(self, deadline: Deadline) -> tuple[pb.ListOfferResponse, torch.Tensor]:
        """What the peer says of its adapter, and the adapter's flat tensor in host memory."""
        self.first(deadline)
        [spec] = self.specs
        held = self._held[spec.name][0]
        dtype = from_wire(spec.dtype)
        folded = torch.empty(tuple(spec.shape), dtype=dtype, device="cpu")
        pieces = [self._piece(0, held, band) for band in held.box.bands(BUCKET_BYTES["cpu"] // dtype.itemsize)]
        self._choose_transport(pieces[0], deadline)
        self._buckets = collections.deque([piece] for piece in pieces)
        self._sent = np.zeros(1, np.uint64)
        while bucket := self.next(deadline):
            for shard in bucket.offer.shards(self.specs):
                folded[shard.box.slices()] = bucket.offer.view(shard)
            bucket.release()
        self.confirm(digests_of([folded]), ["the adapter's tensors"])
        return held.owner.listing, folded

    def close(self, why: Error | None = None) -> None:
        with self._lock:
            self._closed = closing_error(why)
            self._closing.close()

    def _list(self, deadline: Deadline) -> None:
        """Asks the peer's workers what they hold.

        Every rank gets the same `specs`: the tensors that are wanted, or all if the peer has other names.
        """
        with self._lock:
            self._require_open()
            channels = [
                self._closing.enter_context(contextlib.closing(self._connect(to))) for to in self._offer.workers
            ]
        request = pb.ListOfferRequest(offer=self._offer.id)
        calls = [channel.start(stubs.ListOffer, request, deadline.left()) for channel in channels]
        self._owners = [_Owner(channel, self._reply(call)) for channel, call in zip(channels, calls, strict=True)]
        specs = {spec.name: spec for owner in self._owners for spec in owner.listing.tensors}
        wanted = set(self._offer.wanted)
        if repacked := wanted & {name for owner in self._owners for name in owner.listing.repacked}:
            raise Error(Reason.UNIMPLEMENTED, f"the peer's engine has repacked {listing(sorted(repacked), 3)}")
        known = bool(wanted) and wanted <= specs.keys()
        self.specs = [spec for name, spec in specs.items() if name in wanted or not known]
        # Ranks begin with different owners, so that all of the peer's links carry some.
        start = self._worker.rank.rank % len(self._owners)
        for owner in self._owners[start:] + self._owners[:start]:
            for shard in owner.listing.shards:
                spec = owner.listing.tensors[shard.tensor]
                box = Box(tuple(shard.origin), tuple(shard.extent))
                if spec == specs[spec.name]:
                    self._held[spec.name].append(_PeerBox(owner, shard.tensor, box))

    def _pieces(self, manifest: RankManifest, limit: int) -> Iterator[list[_Piece]]:
        """What the rank reads, in lists that must each come in one bucket."""
        for index, (routes, boxes) in enumerate(zip(manifest.routes, manifest.boxes, strict=True)):
            read = self._cover(index, joined(boxes))
            if all(route.replayed for route in routes):
                most = limit // from_wire(self.specs[index].dtype).itemsize
                yield from ([self._piece(index, held, band)] for held in read for band in held.box.bands(most))
                continue
            unread = [Box.whole(manifest.shapes[index])]
            for held in read:
                unread = [rest for box in unread for rest in box.without(held.box)]
            others = [
                self._piece(index, held, held.box)._replace(digested=False) for held in self._cover(index, unread)
            ]
            yield [*(self._piece(index, held, held.box) for held in read), *others]

    def _cover(self, index: int, boxes: Sequence[Box]) -> list[_PeerBox]:
        """An owner for each part of the boxes."""
        name, parts = self.specs[index].name, []
        for held in self._held[name]:
            parts += [held._replace(box=part) for box in boxes if (part := box.overlap(held.box))]
            boxes = [rest for box in boxes for rest in box.without(held.box)]
        if any(box.size for box in boxes):
            raise Error(Reason.MISSING_TENSOR, f"the peer holds other parts of {name} than this rank needs")
        return parts

    def _piece(self, index: int, held: _PeerBox, box: Box) -> _Piece:
        size = box.size * from_wire(self.specs[index].dtype).itemsize
        return _Piece(index, held._replace(box=box), -(-size // _ALIGNMENT) * _ALIGNMENT)

    def _choose_transport(self, piece: _Piece, deadline: Deadline) -> None:
        """Fetches one element, so that a transport that does not work fails before the first write."""
        owner, box = piece.source.owner, piece.source.box
        trial = [self._piece(piece.tensor, piece.source, Box(box.origin, (1,) * len(box.origin)))]
        theirs = self._reply(owner.channel.start(stubs.Survey, SurveyRequest(), deadline.left()))
        if not nccl_obstacle(theirs, survey(self._device)):
            try:
                owner.transport = "nccl"
                self._arrived(self._fetch(trial, 0, Deadline(deadline.left(PROOF_SECONDS))))
                return
            except Error as error:
                self._require_open()
                _log.warning("omnictl catches up over gloo, since nccl failed its trial (%s)", error)
                del self._links[0, owner]
        owner.transport = "gloo"
        self._arrived(self._fetch(trial, 0, Deadline(deadline.left(PROOF_SECONDS))))

    def _fetch(self, pieces: Sequence[_Piece], slot: int, deadline: Deadline) -> _Fetch:
        owner = pieces[0].source.owner
        with self._lock:
            self._require_open()
            if (slot, owner) not in self._links:
                name = secrets.token_hex(16)
                self._links[slot, owner] = name, self._closing.enter_context(self._remote.linked(name))
            name, link = self._links[slot, owner]
        payload = Payload(link=name, size=sum(piece.size for piece in pieces), on_host=owner.transport == "gloo")
        to = RelayRequest(transport=owner.transport, address=self._worker.address, payload=payload)
        request = pb.SendShardsRequest(offer=self._offer.id, to=to)
        offset = 0
        for piece in pieces:
            _, tensor, box = piece.source
            request.shards.add(tensor=tensor, origin=box.origin, extent=box.extent, offset=offset)
            offset += piece.size
        return _Fetch(pieces, request, link, owner.channel.start(stubs.SendShards, request, deadline.left()))

    def _arrived(self, fetch: _Fetch) -> tuple[torch.Tensor, Sequence[int]]:
        digests = self._reply(fetch.call).digests
        return fetch.link.payload(fetch.request.to.payload), digests

    def _reply(self, call: Call) -> Any:
        while not wait([call], _POLL_SECONDS):  # the call has a deadline of its own
            self._require_open()
        self._require_open()
        try:
            return call.result()
        except Error as error:  # the replica would take UNREACHABLE for the loss of this worker
            reason = Reason.TRANSFER_FAILED if error.reason == Reason.UNREACHABLE else error.reason
            raise Error(reason, error.message) from None
