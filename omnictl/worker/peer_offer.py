"""A worker as the owner of what it holds, for a replica that is behind. It sends while its engine generates."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import peer_pb2 as pb
from omnictl.internal.v1.link_pb2 import Shard
from omnictl.plan.plan import Plan
from omnictl.plan.recorder import region_of
from omnictl.plan.routes import Route
from omnictl.tensors.boxes import Box, joined, row_major
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums
from omnictl.tensors.dtypes import from_wire, to_wire
from omnictl.transport.base import allocate, use_device
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.worker.adapters import LoadedAdapter
from omnictl.worker.describe import SentDigests
from omnictl.worker.offer import malformed
from omnictl.worker.pairs import Pairs


class _Place(NamedTuple):
    """Where a box of a checkpoint tensor lies in the worker's memory."""

    box: Box
    region: Region


class PeerOffer:
    """The tensors that a worker lets a peer fetch, and where they lie."""

    def __init__(
        self, listing: pb.ListOfferResponse, places: Sequence[Sequence[_Place]], memory: Memory, device: torch.device
    ) -> None:
        """`places` has an entry for each tensor of `listing`. Payloads are packed on `device`."""
        self.listing = listing
        self._places = places
        self._device = device
        for index, held in enumerate(places):
            for box in joined(place.box for place in held):
                listing.shards.add(tensor=index, origin=box.origin, extent=box.extent)
        #: The offered memory, which is read only under the lock. None once the offer is withdrawn.
        self._memory: Memory | None = memory
        self._reading = threading.Lock()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        #: Memory for payloads that no send is using.
        self.spare: collections.deque[torch.Tensor] = collections.deque()

    @classmethod
    def of_weights(cls, plan: Plan, sent_digests: SentDigests) -> PeerOffer:
        """Offers the model's weights.

        Call it on the engine's thread. A processed layer is offered where it still holds just what it was sent.
        """
        routes = [route for model in plan.models for route in model.by_name.values() if route.taken]
        plan.live.synchronize()
        intact = sent_digests.intact(plan, [route for route in routes if not route.readable])
        listing = pb.ListOfferResponse()
        places = []
        offered = set()
        for route in routes:
            name = route.model_plan.prefix + route.name
            if route.readable or intact.get(route):
                if name not in offered:  # a draft may hold its target's tensors again
                    offered.add(name)
                    listing.tensors.add(name=name, dtype=to_wire(route.dtype), shape=route.shape)
                    places.append(_places(plan, route))
            elif route in intact:
                listing.repacked.append(name)
        # An engine that offloads may point a parameter elsewhere, and the memory must outlast that.
        return cls(listing, places, Memory([tensor.data for tensor in plan.live.tensors]), plan.device)

    @classmethod
    def of_adapter(cls, adapter: LoadedAdapter) -> PeerOffer:
        folded, (config, forms, digests) = adapter.on_host(), adapter.received
        listing = pb.ListOfferResponse(peft_config=config, adapter_digests=digests)
        listing.tensors.add(name="adapter", dtype=to_wire(folded.dtype), shape=folded.shape)
        listing.adapter_tensors.extend(
            TensorSpec(name=name, dtype=to_wire(form.dtype), shape=form.shape) for name, form in forms.items()
        )
        place = _Place(Box.whole(folded.shape), Region(0, 0, (1,), folded.dtype))
        return cls(listing, [[place]], Memory([folded]), folded.device)

    def pack(self, shards: Sequence[Shard], size: int) -> tuple[torch.Tensor, list[int]]:
        """Packs shards into a payload of `size` bytes. Returns memory that begins with it, and each shard's digest."""
        moves = [move for slot, shard in enumerate(shards) for move in self._moves(slot, shard)]
        with self._reading, torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            if self._memory is None:
                raise _withdrawn()
            payload = self.spare.pop() if self.spare else None
            if payload is None or len(payload) < size:
                payload = allocate(size, self._device)
            target = Memory([payload])
            sums = Sums(len(shards), flags=False)
            copier = Copier(moves, self._memory, target)
            copier.run(self._memory, target, sums)
            copier.wait()
            return payload, sums.read()[0].tolist()

    def withdraw(self) -> None:
        """Returns once the model's memory is no longer being read."""
        with self._reading:
            self._memory = None

    def _moves(self, slot: int, shard: Shard) -> list[Move]:
        if shard.tensor >= len(self._places):
            raise malformed(f"a shard belongs to tensor {shard.tensor} of {len(self._places)}")
        spec = self.listing.tensors[shard.tensor]
        wanted = Box(tuple(shard.origin), tuple(shard.extent))
        shape = tuple(spec.shape)
        dtype = from_wire(spec.dtype)
        strides = row_major(wanted.extent)
        if not len(wanted.origin) == len(wanted.extent) == len(shape) or shard.offset % dtype.itemsize:
            raise malformed(f"a shard of {spec.name} does not have {len(shape)} dimensions, or is not aligned")
        moves, missing = [], wanted.size
        for box, region in self._places[shard.tensor]:
            if part := box.overlap(wanted):
                start = region.offset + box.offset(part, region.strides) * region.dtype.itemsize
                target = Region(0, shard.offset + wanted.offset(part, strides) * dtype.itemsize, strides, dtype)
                moves.append(Move(slot, shape, *part, region._replace(offset=start), target, dtype))
                missing -= part.size
        if missing:
            raise malformed(f"a shard of {spec.name} is not among those offered")
        return moves


class OfferService:
    """A worker's open offers. The engine's thread opens and withdraws them, and server threads send from them."""

    def __init__(self, device: torch.device, new_pairs: Callable[[], Pairs]) -> None:
        self._device = device
        self._new_pairs = new_pairs
        self._offers: dict[str, tuple[PeerOffer, Pairs]] = {}

    def open(self, name: str, offer: PeerOffer) -> None:
        self._offers[name] = offer, self._new_pairs()

    def withdraw(self, name: str) -> None:
        if opened := self._offers.pop(name, None):
            offer, pairs = opened
            offer.withdraw()
            pairs.close()

    def close(self) -> None:
        for name in list(self._offers):
            self.withdraw(name)

    def ListOffer(self, request: pb.ListOfferRequest, _: Deadline) -> pb.ListOfferResponse:
        return self._named(request.offer)[0].listing

    def SendShards(self, request: pb.SendShardsRequest, deadline: Deadline) -> pb.SendShardsResponse:
        (offer, pairs), size = self._named(request.offer), request.to.payload.size
        if not size:
            raise malformed("a payload cannot be empty")
        use_device(self._device)
        payload, digests = offer.pack(request.shards, size)
        try:
            pairs.relay(request.to, payload[:size], deadline)
        finally:
            if request.offer not in self._offers:  # its pairs may have been closed before this send made one
                pairs.close()
                raise _withdrawn()
        offer.spare.append(payload)
        return pb.SendShardsResponse(digests=digests)

    def _named(self, name: str) -> tuple[PeerOffer, Pairs]:
        if (opened := self._offers.get(name)) is None:
            raise _withdrawn()
        return opened


def _places(plan: Plan, route: Route) -> list[_Place]:
    copies = {copy.box: copy for copy in route.copies}
    return [_Place(box, region_of(copy, box, plan.live.index[copy.span.slot])) for box, copy in copies.items()]


def _withdrawn() -> Error:
    return Error(Reason.ABORTED, "the peer has withdrawn its offer, as it is being updated, paused or put to sleep")
