"""The transport interface, and the memory that an owner shows to workers through it."""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from omnictl.deadline import Deadline
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.transport import cuda, host_memory
from omnictl.v1.types_pb2 import TensorSpec

if TYPE_CHECKING:
    from omnictl.transport.link import Link

#: The id of every staging buffer. A new one replaces the last, so offers outlive the memory that they point into.
STAGING = 0

_ids = itertools.count(STAGING + 1)


def new_id() -> int:
    """An id for a lent buffer or for an offer."""
    return next(_ids)


class Buffer:
    """Memory that workers read. It is freed when nothing refers to it."""

    def __init__(self, message: pb.Buffer, tensor: torch.Tensor | None = None, descriptor: int | None = None) -> None:
        self.message = message
        self.descriptor = descriptor
        self.id = message.id
        self.size = message.size
        #: The buffer's bytes, where the owner can write them itself.
        self.tensor = tensor
        #: Set on a staging buffer that is too large to keep from one update to the next.
        self.temporary = False

    def reserve(self, end: int) -> None:
        """Makes sure that the first `end` bytes can be written. Raises OUT_OF_MEMORY."""


@dataclasses.dataclass(eq=False)
class Offer:
    """A list of shards, and where they lie.

    A worker keeps an offer, and what it has compiled for it, as long as the owner does.
    """

    message: pb.Offer
    #: The owner's own memory that the shards lie in. Empty for shards in the staging buffer.
    lent: Sequence[Buffer] = ()
    id: int = dataclasses.field(default_factory=new_id)


class Packed(NamedTuple):
    """A bucket that is ready to be carried."""

    data: torch.Tensor
    offer: Offer
    #: The manifest, at least as far as the offer's shards refer to it.
    specs: Sequence[TensorSpec] = ()
    #: The bucket's slot in the ring, and where that slot begins in the staging buffer.
    slot: int = 0
    offset: int = 0


class Transport(abc.ABC):
    """Gets bytes to all the workers that an owner reaches in one way."""

    #: The transport's name in `transport=`.
    name: str
    #: The size beyond which a bucket would gain nothing, and would delay the first.
    largest_bucket: int
    #: How many buckets are on their way at once, beside those that are being packed or read.
    in_flight = 0
    #: The id under which workers know the memory of the ring's first slot.
    probed = STAGING

    def __init__(self, device: torch.device) -> None:
        #: Where the transport wants buckets to be packed.
        self.device = device
        self.links: list[Link] = []
        #: How many bytes the owner has lent, copied or sent in this transfer.
        self.wire_bytes = 0

    @abc.abstractmethod
    def budget(self, size: int | None, source: torch.device) -> int:
        """How much to stage by default, for a source of `size` bytes. A stream's size is None."""

    def bucket_for(self, size: int | None) -> int:
        """The best size of a bucket, for a source of `size` bytes."""
        return self.largest_bucket

    @abc.abstractmethod
    def allocate(self, size: int, *, lazily: bool) -> Buffer:
        """Makes a staging buffer. With `lazily`, much of it may never be written."""

    @abc.abstractmethod
    def carry(self, bucket: Packed, buffer: Buffer, deadline: Deadline) -> None:
        """Takes packed bytes to a staging buffer, and returns when `bucket.data` may be overwritten.

        A worker that is lost on the way has a failure on its link.
        """

    def post(self, offer: Offer, buffer: Buffer | None, bucket: pb.Bucket) -> None:
        """Tells the workers of a bucket, once all that has been carried is there."""
        self.wire_bytes += bucket.size
        staging = [buffer] if buffer else []
        for link in self.links:
            link.post(offer, offer.lent or staging, bucket)

    def seal(self, seal: pb.Seal) -> None:
        """Tells the workers the digests that the owner's shards add up to."""
        for link in self.links:
            link.seal(seal)

    def settle(self, seconds: float) -> bool:
        """Waits until nothing is on its way any more. Returns False if the time runs out first."""
        return True

    def hide(self, buffer: Buffer) -> None:
        """Has the workers let go of a staging buffer."""
        for link in self.links:
            link.hide(buffer)

    def lend(self, pointers: Sequence[int]) -> list[tuple[Buffer, int]] | None:
        """A buffer and an offset for each of the owner's own addresses. None if workers cannot read them there."""
        return None

    def interrupt(self) -> None:  # noqa: B027
        """Ends the sends that are in progress on other threads."""

    def close(self) -> None:
        for link in self.links:
            link.close()
        self.links = []


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that go back to the system, and not to torch's cache, when their last view is gone."""
    if device.type == "cpu":
        return host_memory.private(size)
    if cuda.usable(device):
        return cuda.allocate(size, device).tensor(device)
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device=device)


def use_device(device: torch.device) -> None:
    """Makes `device` this thread's current one.

    Every thread calls this before it touches a GPU, or CUDA would make a context on GPU 0.
    """
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)


def coarse(budget: int) -> int:
    """Rounds a budget down to a power of two, so that the staging buffer seldom changes."""
    return max(2 << 20, 1 << budget.bit_length() >> 1)
