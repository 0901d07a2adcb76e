"""NCCL and gloo as a transport. Each worker gets only the slices that it reads, in buffers of its own.

Workers with the same plan relay to each other, so the owner sends each byte once, however many replicas there are.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import random
import weakref
from collections.abc import Mapping

import torch

from omnictl.deadline import Deadline
from omnictl.internal.v1 import link_pb2
from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.tensors.copy import Memory, Sums
from omnictl.transport import cuda, host_memory
from omnictl.transport.base import STAGING, Buffer, Offer, Packed, Transport, allocate, coarse, new_id
from omnictl.transport.chain import Chains, Parcel, in_chain_order
from omnictl.transport.pair import Pair
from omnictl.transport.parcels import Division, Readers, Slices, divide
from omnictl.transport.remote_link import RemoteLink

#: Large enough to hide a round of calls, and small enough that packing the first delays little.
LARGEST_BUCKET = {"cpu": 32 << 20, "cuda": 256 << 20}
#: Each relay adds the time of one parcel to an update. So with relays a parcel has a size between these, and is small
#: enough that the whole chain adds about this share.
_RELAYED_PARCEL = {"cpu": (256 << 10, 4 << 20), "cuda": (32 << 20, 128 << 20)}
_CHAIN_SHARE = 1 / 16

#: The most that stays allocated on a worker's GPU between updates. Host memory is slow to touch anew, and is all kept.
_KEPT_ON_DEVICE = 1 << 30
_MOST_BUCKETS_IN_FLIGHT = 64


class _WorkerBuffers(Buffer):
    """Stands for the buffers that the workers allocate as parcels arrive."""

    def __init__(self, size: int, on_host: bool) -> None:
        super().__init__(link_pb2.Buffer(id=STAGING, size=size))
        self.on_host = on_host


@dataclasses.dataclass
class _Outgoing:
    """The owner's memory for the parcels of one bucket."""

    memory: Memory | None = None
    parcels: list[Parcel] = dataclasses.field(default_factory=list)


class Network(Transport):
    links: list[RemoteLink]  # type: ignore[assignment]

    def __init__(self, kind: type[Pair], device: torch.device) -> None:
        super().__init__(device)
        self.kind, self.name, self.largest_bucket = kind, kind.name, LARGEST_BUCKET[device.type]
        #: How many owners send to the same workers, and how many workers share the memory of each host name and node.
        self.owners, self.crowds = 1, collections.Counter[str]()
        self._plans: list[Slices] = []
        self._prefix: str | None = None
        #: How many hops the longest chain has after its first.
        self._relays = 0
        self._plan_of: dict[RemoteLink, int] = {}
        #: The id of the workers' buffer for each slot of the ring and each set of plans.
        self._ids: dict[tuple[int, Readers], int] = collections.defaultdict(new_id)
        self._divisions: weakref.WeakKeyDictionary[Offer, tuple[object, Division]] = weakref.WeakKeyDictionary()
        self._outgoing: collections.deque[_Outgoing] = collections.deque()
        self._chains, self._random = Chains(), random.Random()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.probed = self._ids[0, ()]

    def arrange(self, slices: Mapping[int, Slices], prefix: str | None) -> None:
        """Call it when `links` is settled. `prefix` is as for `divide`, and `slices` has the workers' by id."""
        ids = {link: link.remote.survey.slices for link in self.links}
        plans = [slices[number] for number in sorted(set(ids.values()))]
        plan_of = {link: plans.index(slices[number]) for link, number in ids.items()}
        if plans != self._plans:
            self._forget_buffers()
        self.links, self._plans, self._plan_of, self._prefix = in_chain_order(self.links), plans, plan_of, prefix
        self._relays = max(collections.Counter(plan_of.values()).values()) - 1
        self.in_flight = min(_MOST_BUCKETS_IN_FLIGHT, 2 + self._relays)

    def bucket_for(self, size: int | None) -> int:
        if not self._relays:
            return self.largest_bucket
        least, most = (parcel * len(self._plans) for parcel in _RELAYED_PARCEL[self.device.type])
        fitting = most if size is None else int(size * self.owners * _CHAIN_SHARE) // self._relays
        return min(self.largest_bucket, most, max(least, 1 << fitting.bit_length() >> 1))

    def budget(self, size: int | None, source: torch.device) -> int:
        if size is not None:
            on_host, on_device = self._room(on_host=True, whole=True), self._room(on_host=False, whole=True)
            return max(on_host, on_device) if size <= max(on_host, on_device) else self._room(on_host=True)
        if self.device.type == "cpu":
            return coarse(min(self._room(on_host=True), host_memory.available() // 4))
        return coarse(min(self._room(on_host=False), _KEPT_ON_DEVICE))

    def allocate(self, size: int, *, lazily: bool) -> Buffer:
        buffer = _WorkerBuffers(size, on_host=size > self._room(on_host=False, whole=True))
        buffer.temporary = not buffer.on_host and not lazily and size * self.owners > _KEPT_ON_DEVICE / self._share()
        return buffer

    def carry(self, bucket: Packed, buffer: Buffer, deadline: Deadline) -> None:
        """Returns once the parcels are packed."""
        assert isinstance(buffer, _WorkerBuffers)
        division, outgoing = self._division(bucket), self._free_memory(deadline)
        if not division.spans:
            return
        memory = self._pack(bucket, division, outgoing)
        listening = [link for link in self.links if not link.failure]
        # Owners that send to one worker at a time should not all begin with the same.
        for readers, start, size, number in self._random.sample(division.spans, len(division.spans)):
            if chain := [link for link in listening if not readers or self._plan_of[link] in readers]:
                message = pb.Parcel(buffer=number, size=size, on_host=buffer.on_host)
                outgoing.parcels.append(Parcel(message, memory[start : start + size], chain))
                self._chains.send(outgoing.parcels[-1], deadline)

    def post(self, offer: Offer, buffer: Buffer | None, bucket: link_pb2.Bucket) -> None:
        if offer not in self._divisions:  # no worker was left to carry it to
            return
        division = self._divisions[offer][1]
        self.wire_bytes += division.size

        def tell() -> None:
            for link in self.links:
                link.post(division.offers[self._plan_of[link]], (), bucket)

        self._chains.then(tell)

    def seal(self, seal: link_pb2.Seal) -> None:
        self._chains.then(functools.partial(super().seal, seal))

    def settle(self, seconds: float) -> bool:
        return self._chains.settle(seconds)

    def interrupt(self) -> None:
        for link in self.links:
            link.sender.interrupt()

    def hide(self, buffer: Buffer) -> None:
        self._forget_buffers()
        self._outgoing.clear()
        for link in self.links:
            link.catch_up()

    def _forget_buffers(self) -> None:
        for link in self.links:
            link.forget(list(self._ids.values()), [])

    def _share(self) -> float:
        """The largest part of an update that any worker gets."""
        return 1.0 if self._prefix is None else max(plan.share for plan in self._plans) or 1.0

    def _room(self, on_host: bool, whole: bool = False) -> int:
        """The most that the owner may stage if no worker is to give more than half of its share of what is free.

        Of a `whole` model a worker gets only its slices. Of a few buckets it may get every byte.
        """
        if not on_host and self.device.type == "cpu":
            return 0
        rooms = []
        for link in self.links:
            survey = link.remote.survey
            of_host = survey.host_free // (self.crowds[link.destination.worker.host] or 1)
            of_node = survey.node_free // (self.crowds[survey.node] or 1)
            free = min(of_host, of_node) if on_host else survey.device_free
            rooms.append(free // self.owners // 2)
        return int(min(rooms, default=0) / (self._share() if whole else 1))

    def _division(self, bucket: Packed) -> Division:
        made_for = self._plans, self._prefix, len(bucket.data)
        kept = self._divisions.get(bucket.offer)
        if kept is None or kept[0] != made_for:
            division = divide(bucket, self._plans, self._prefix, lambda readers: self._ids[bucket.slot, readers])
            if kept and kept[1].offers[0].message == division.offers[0].message and division.moves is None:
                division.offers = kept[1].offers[:1] * len(self._plans)  # a delta's size differs each time
            kept = self._divisions[bucket.offer] = made_for, division
        return kept[1]

    def _free_memory(self, deadline: Deadline) -> _Outgoing:
        """One bucket is packed while another is sent, and a third waits for its first relay."""
        outgoing = _Outgoing()
        while len(self._outgoing) >= (3 if len(self.links) > 1 else 2):
            self._chains.wait_for_release(self._outgoing[0].parcels, deadline)
            outgoing = _Outgoing(self._outgoing.popleft().memory)
        self._outgoing.append(outgoing)
        return outgoing

    def _pack(self, bucket: Packed, division: Division, outgoing: _Outgoing) -> torch.Tensor:
        if outgoing.memory is None or len(outgoing.memory.tensors[0]) < division.size:
            outgoing.memory = None
            outgoing.memory = Memory([allocate(division.size, self.device)])
        target = outgoing.memory.tensors[0]
        if division.moves is None:
            cuda.copy_aside(target[: len(bucket.data)], bucket.data)
            return target
        # On the default stream the copy would wait for the trainer's own kernels.
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            source = Memory([bucket.data.to(self.device)])
            copier = division.copier(source, outgoing.memory)
            copier.run(source, outgoing.memory, Sums(0, flags=False))
            copier.wait()
        return target
