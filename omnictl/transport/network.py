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
from omnictl.transport.chain import Chains, Payload, in_chain_order
from omnictl.transport.pair import Pair
from omnictl.transport.payloads import Readers, Slices, SplitBucket, split_bucket
from omnictl.transport.remote_link import RemoteLink

#: A bucket is large enough to hide a round of calls, and small enough that packing the first delays little.
LARGEST_BUCKET = {"cpu": 32 << 20, "cuda": 256 << 20}
#: Each relay adds the time of one payload to an update. So with relays a payload has a size between these, and is small
#: enough that the whole chain adds about this share.
_RELAYED_PAYLOAD = {"cpu": (256 << 10, 4 << 20), "cuda": (32 << 20, 128 << 20)}
_CHAIN_SHARE = 1 / 16

#: The most that stays allocated on a worker's GPU between updates. Host memory is slow to touch anew, and is all kept.
_KEPT_ON_DEVICE = 1 << 30
_MOST_BUCKETS_IN_FLIGHT = 64


class _WorkerBuffers(Buffer):
    """Stands for the buffers that the workers allocate as payloads arrive."""

    def __init__(self, size: int, on_host: bool) -> None:
        super().__init__(link_pb2.Buffer(id=STAGING, size=size))
        self.on_host = on_host


@dataclasses.dataclass
class _Outgoing:
    """The owner's memory for the payloads of one bucket."""

    memory: Memory | None = None
    payloads: list[Payload] = dataclasses.field(default_factory=list)


class Network(Transport):
    """Sends to workers that share no memory with the owner, over pairs of one kind."""

    links: list[RemoteLink]  # type: ignore[assignment]

    def __init__(self, kind: type[Pair], device: torch.device) -> None:
        super().__init__(device)
        self.kind = kind
        self.name = kind.name
        self.largest_bucket = LARGEST_BUCKET[device.type]
        #: How many owners send to the same workers, and how many workers share the memory of each host name and node.
        self.owners, self.workers_on = 1, collections.Counter[str]()
        self._plans: list[Slices] = []
        self._prefix: str | None = None
        #: How many hops the longest chain has after its first.
        self._relays = 0
        self._plan_of: dict[RemoteLink, int] = {}
        #: The id of the workers' buffer for each slot of the ring, each set of plans, and each of their payloads.
        self._ids: dict[tuple[int, Readers, int], int] = collections.defaultdict(new_id)
        self._splits: weakref.WeakKeyDictionary[Offer, tuple[object, SplitBucket]] = weakref.WeakKeyDictionary()
        self._outgoing: collections.deque[_Outgoing] = collections.deque()
        self._chains = Chains()
        self._random = random.Random()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.probed = self._ids[0, (), 0]

    def arrange(self, slices: Mapping[int, Slices], prefix: str | None) -> None:
        """Orders the links into chains, once `links` is settled.

        `prefix` is as for `split_bucket`, and `slices` has what the workers read, by id.
        """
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
        least, most = (payload * len(self._plans) for payload in _RELAYED_PAYLOAD[self.device.type])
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
        buffer.temporary = (
            not buffer.on_host and not lazily and size * self.owners > _KEPT_ON_DEVICE / self._largest_fraction()
        )
        return buffer

    def carry(self, bucket: Packed, buffer: Buffer, deadline: Deadline) -> None:
        """Cuts the bucket into payloads and starts to send them. Returns once they are packed."""
        assert isinstance(buffer, _WorkerBuffers)
        split = self._split(bucket)
        outgoing = self._free_memory(deadline)
        if not split.spans:
            return
        memory = self._pack(bucket, split, outgoing)
        listening = [link for link in self.links if not link.failure]
        # Owners that send to one worker at a time should not all begin with the same worker.
        for readers, start, size, number in self._random.sample(split.spans, len(split.spans)):
            if chain := [link for link in listening if not readers or self._plan_of[link] in readers]:
                message = pb.Payload(buffer=number, size=size, on_host=buffer.on_host)
                payload = Payload(message, memory[start : start + size], chain)
                outgoing.payloads.append(payload)
                self._chains.send(payload, deadline)

    def post(self, offer: Offer, buffer: Buffer | None, bucket: link_pb2.Bucket) -> None:
        if offer not in self._splits:  # no worker was left to carry it to
            return
        split = self._splits[offer][1]
        self.wire_bytes += split.size

        def tell() -> None:
            for link in self.links:
                link.post(split.offers[self._plan_of[link]], (), bucket)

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

    def _largest_fraction(self) -> float:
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
            of_host = survey.host_free // (self.workers_on[link.destination.worker.host] or 1)
            of_node = survey.node_free // (self.workers_on[survey.node] or 1)
            free = min(of_host, of_node) if on_host else survey.device_free
            rooms.append(free // self.owners // 2)
        return int(min(rooms, default=0) / (self._largest_fraction() if whole else 1))

    def _payload_size(self, bucket_size: int) -> int:
        """A bucket is sized for an equal share to each plan. A plan that reads more gets several payloads."""
        least, _ = _RELAYED_PAYLOAD[self.device.type]
        return max(least, bucket_size // len(self._plans) if self._relays else bucket_size)

    def _split(self, bucket: Packed) -> SplitBucket:
        """The bucket's payloads, which are kept with its offer."""
        payload_size = self._payload_size(len(bucket.data))
        made_for = self._plans, self._prefix, len(bucket.data), payload_size
        kept = self._splits.get(bucket.offer)
        if kept is None or kept[0] != made_for:
            split = split_bucket(
                bucket,
                self._plans,
                self._prefix,
                payload_size,
                lambda readers, number: self._ids[bucket.slot, readers, number],
            )
            if kept and kept[1].offers[0].message == split.offers[0].message and split.moves is None:
                split.offers = kept[1].offers[:1] * len(self._plans)  # a delta's size differs each time
            kept = self._splits[bucket.offer] = made_for, split
        return kept[1]

    def _free_memory(self, deadline: Deadline) -> _Outgoing:
        """Waits for memory to pack a bucket in.

        One bucket is packed while another is sent, and a third waits for its first relay.
        """
        outgoing = _Outgoing()
        while len(self._outgoing) >= (3 if len(self.links) > 1 else 2):
            self._chains.wait_for_release(self._outgoing[0].payloads, deadline)
            outgoing = _Outgoing(self._outgoing.popleft().memory)
        self._outgoing.append(outgoing)
        return outgoing

    def _pack(self, bucket: Packed, split: SplitBucket, outgoing: _Outgoing) -> torch.Tensor:
        if outgoing.memory is None or len(outgoing.memory.tensors[0]) < split.size:
            outgoing.memory = None  # frees the old memory before the new is taken
            outgoing.memory = Memory([allocate(split.size, self.device)])
        target = outgoing.memory.tensors[0]
        if split.moves is None:
            cuda.copy_aside(target[: len(bucket.data)], bucket.data)
            return target
        # On the default stream the copy would wait for the trainer's own kernels.
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            source = Memory([bucket.data.to(self.device)])
            copier = split.copier(source, outgoing.memory)
            copier.run(source, outgoing.memory, Sums(0, flags=False))
            copier.wait()
        return target
