"""An owner's staging memory, and the flow of buckets through it to the workers.

Every transport has a buffer that its workers read. A bucket is packed once: straight into such a buffer where one lies
on the packing device, and otherwise into one of two private slots. The other transports carry it from there, on a
thread of their own, while the next bucket is packed.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.owner.background import Background
from omnictl.owner.ring import ALIGNMENT, Cut, Ring
from omnictl.tensors.copy import Memory
from omnictl.transport.base import Buffer, Offer, Packed, Transport, allocate
from omnictl.transport.choose import Chooser
from omnictl.transport.link import Destination, Link, LocalLink
from omnictl.v1.types_pb2 import TensorSpec

#: Returns the incarnations of the replicas that still want tensors. It raises if the transfer should stop.
Awaiting = Callable[[], Collection[str]]
#: Told the bytes sent so far, and the total if it is known.
Progress = Callable[[int, int | None], None]

#: The number of slots that stands for a ring with a slot for every bucket.
ENDLESS = 1 << 30
#: Enough for packing, carrying and reading to overlap, with one to spare.
_STREAMING_SLOTS = 4
_MOST_STAGED_BUCKETS = 1024
#: Receipts are read only when a slot is needed. A unix socket that is full of them stalls the worker's write.
_MOST_UNREAD_RECEIPTS = 64
_POLL_SECONDS = 0.05
_STOP_SECONDS = 15.0
_CPU = torch.device("cpu")


class Staging:
    """An owner's links and buffers.

    They last as long as the connection, since mapping new memory costs more than a copy.
    """

    def __init__(self, token: str | None, tls: Tls | None) -> None:
        self.transports: list[Transport] = []
        self.links: list[Link] = []
        #: Where buckets are packed, and the memory that they are packed into.
        self.device = _CPU
        self.memory = Memory([])
        #: The slots of `memory`: those of the workers' ring, or the private ones.
        self.packing = self._ring = Ring.of(ALIGNMENT, 1)
        #: Views of `memory` that streams keep for their tensors. They are dropped with the memory.
        self.views: dict[object, list] = {}
        #: Whether any transport has to take the buckets from `memory` to its workers.
        self.carries = False
        #: What the update's component puts before each name. None if workers elsewhere need more than their slices.
        self.prefix: str | None = None
        self._chooser = Chooser(token, tls)
        self._choice: object = None
        self._buffers: dict[Transport, Buffer] = {}
        self._in_place: Transport | None = None
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        self._budgets: dict[tuple[int | None, torch.device], int] = {}
        self._background: Background | None = None
        self.configure(None, None, tuple, Deadline(0))

    def configure(
        self, max_bytes: int | None, progress: Progress | None, awaiting: Awaiting, deadline: Deadline
    ) -> None:
        """Sets what one update has asked for."""
        self.max_bytes = max_bytes
        self._progress = progress
        self._awaiting = awaiting
        self.deadline = deadline

    @property
    def wire_bytes(self) -> int:
        return sum(transport.wire_bytes for transport in self.transports)

    # Reaching the workers

    def lost_a_worker(self) -> bool:
        for link in self.links:
            link.listen()
        return any(link.broken for link in self.links)

    def reach(
        self, destinations: Sequence[Destination], requested: str, device: torch.device, owners: int
    ) -> dict[str, Error]:
        """Links to the workers by the `requested` transport.

        Returns why a replica cannot be reached, by incarnation.
        """
        choice = [destination.worker.incarnation for destination in destinations], requested, device
        if choice == self._choice and not self.lost_a_worker():
            return {}
        self._choice = None
        transports = self._chooser.choose(destinations, requested, device, self.deadline, owners, self.prefix)
        places = [*(transport.device for transport in transports), device]
        packs_on = next((place for place in places if place != _CPU), _CPU)
        if (transports, packs_on) != (self.transports, self.device):
            self.release()
        self.transports = transports
        self.device = packs_on
        self.links = [link for transport in transports for link in transport.links]
        # Workers elsewhere are asked each time, since the budget follows their free memory.
        if not self._chooser.unreached and all(isinstance(link, LocalLink) for link in self.links):
            self._choice = choice
        else:
            self._budgets = {}
        return self._chooser.unreached

    def begin(self, transfer_id: str) -> None:
        self._carried = self._posted = self._reported = 0
        self._polled = time.monotonic()
        for transport in self.transports:
            transport.wire_bytes = 0
        for link in self.links:
            link.begin(transfer_id)

    def listening(self) -> bool:
        """Whether any worker still takes buckets."""
        return any(not link.failure for link in self.links)

    # The memory

    def budget(self, size: int | None, source: torch.device) -> int:
        """Returns the most bytes that each transport may stage."""
        if self.max_bytes is not None:
            return max(2 * ALIGNMENT, self.max_bytes // max(1, len(self.transports)))
        if (size, source) not in self._budgets:
            held = {transport: buffer.size for transport, buffer in self._buffers.items()}
            rooms = (max(transport.budget(size, source), held.get(transport, 0)) for transport in self.transports)
            self._budgets[size, source] = max(2 * ALIGNMENT, min(rooms, default=0))
        return self._budgets[size, source]

    def ring_for(self, size: int | None, budget: int) -> Ring:
        """Returns the ring for a source of `size` bytes, or for a stream. A source that fits gets `ENDLESS` slots."""
        largest = min((transport.bucket_for(size) for transport in self.transports), default=budget)
        largest = max(largest, min(budget, size or budget) // _MOST_STAGED_BUCKETS)
        if size is not None and size <= budget:
            return Ring.of(min(largest, size), ENDLESS)
        in_flight = max((transport.in_flight for transport in self.transports), default=0)
        slot = Ring.of(min(largest, budget // (2 + in_flight)), 1).slot
        return Ring.of(slot, budget // slot if size is None else min(budget // slot, _STREAMING_SLOTS + in_flight))

    def hold(self, ring: Ring, budget: int, *, lazily: bool = False) -> None:
        """Makes room for `ring`. With `lazily`, shared memory is taken only as `view` hands it out."""
        if not (self._buffers and all(ring.size <= held.size <= max(ring.size, budget) for held in self._held())):
            budgets = self._budgets
            self.release()
            self._buffers = {transport: transport.allocate(ring.size, lazily=lazily) for transport in self.transports}
            self._budgets = budgets
        tensors = {transport: held.tensor for transport, held in self._buffers.items() if held.tensor is not None}
        self._in_place = next(
            (transport for transport, tensor in tensors.items() if tensor.device == self.device), None
        )
        self._ring = self.packing = ring
        self.carries = any(transport is not self._in_place for transport in self.transports)
        if self._in_place:
            self._buffers[self._in_place].reserve(0 if lazily else ring.size)
            if not self.memory.tensors:
                self._pack_into([tensors[self._in_place]])
        else:
            self.packing = ring if ring.slots <= 2 else Ring.of(ring.slot, 2)
            if not self.memory.tensors or len(self.memory.tensors[0]) < self.packing.size:
                self._pack_into([])
                self._pack_into([allocate(self.packing.size, self.device)])

    def view(self, cut: Cut) -> torch.Tensor:
        """Returns the memory that a cut is to be packed into."""
        start = cut.bucket % self.packing.slots * self.packing.slot
        if self._in_place:
            self._buffers[self._in_place].reserve(start + cut.end)
        if cut.dtype not in self._typed:
            self._typed[cut.dtype] = self.memory.tensors[0].view(cut.dtype)
        return self._typed[cut.dtype].as_strided(
            cut.box.extent, cut.strides, (start + cut.offset) // cut.dtype.itemsize
        )

    def release(self) -> None:
        """Gives the staging memory back, at both ends. What has been compiled for it is kept."""
        buffers = self._buffers
        self._buffers = {}
        self._in_place = None
        self._budgets = {}
        self.carries = False
        self._pack_into([])
        for transport, buffer in buffers.items():
            transport.hide(buffer)

    # The flow of buckets

    def claim(self, bucket: int) -> None:
        """Waits until a bucket may be packed."""
        if self._in_place:
            self._wait_for_receipts(bucket + 1 - self._ring.slots)
        elif background := self._background:  # a stream's second try goes on after buckets that the first has carried
            self._wait(background, lambda: background.idle() or self._carried > bucket - self.packing.slots)

    def carry(
        self,
        bucket: int,
        offer: Offer,
        specs: Sequence[TensorSpec],
        size: int,
        packed: Callable[[], None],
        *,
        in_background: bool = False,
    ) -> None:
        """Has every transport take a bucket of `size` bytes, once `packed` has returned. `specs` names its shards."""
        others = [(transport, buffer) for transport, buffer in self._buffers.items() if transport is not self._in_place]
        memory = self.memory.tensors[0]
        start = self.packing.start(bucket)
        offset = self._ring.start(bucket)

        slot = bucket % self._ring.slots

        def job() -> None:
            packed()
            for transport, buffer in others:
                if any(not link.failure for link in transport.links):
                    transport.carry(
                        Packed(memory[start : start + size], offer, specs, slot, offset), buffer, self.deadline
                    )
            self._carried = bucket + 1

        if others:
            self._wait_for_receipts(bucket + 1 - self._ring.slots)
        self._run(job, in_background=in_background or bool(others))

    def post(self, offer: Offer, size: int, bucket: Callable[[], pb.Bucket]) -> None:
        """Tells the workers of an offer of `size` bytes, after all that came before. `bucket` makes the frame then."""
        buffers = dict(self._buffers)
        self._posted += 1
        skips_receipt = self._posted % math.ceil(self._ring.slots / _MOST_UNREAD_RECEIPTS) != 0

        def job() -> None:
            frame = bucket()
            frame.size = size
            frame.skips_receipt = skips_receipt
            for transport in self.transports:
                transport.post(offer, buffers.get(transport), frame)

        self._run(job)

    def seal(self, digests: bytes) -> None:
        """Sends the workers the digests, or only those that are not zero if that is less than half of them."""
        seal = pb.Seal(digests=digests)
        numbers = np.frombuffer(digests, "<u8")
        own = np.flatnonzero(numbers)
        if len(own) < len(numbers) // 2:
            seal = pb.Seal(digests=numbers[own].tobytes(), tensors=len(numbers), indices=own.astype("<u4").tobytes())

        def job() -> None:
            for transport in self.transports:
                transport.seal(seal)

        self._run(job)

    def report(self, more: int, total: int | None) -> None:
        """Tells the caller's `progress` that `more` bytes have been sent."""
        self._reported += more
        if self._progress:
            self._progress(self._reported, total)

    def flush(self) -> None:
        """Waits for the background thread and the transports, and raises their failure."""
        if background := self._background:
            self._wait(background, background.idle)
        for transport in self.transports:
            while not transport.settle(_POLL_SECONDS):
                self._poll("the workers to take the tensors")

    def end(self) -> None:
        """Takes the memory back from the workers, however far the transfer has come."""
        background = self._background
        if background:
            background.failure = background.failure or Error(Reason.ABORTED, "the transfer has ended")
        for link in self.links:
            link.end()
        deadline = Deadline(_STOP_SECONDS)
        while not self._at_rest():
            if not deadline.left():  # a transport that is stuck must not go on into the next transfer
                return self.close()
            for transport in self.transports:
                transport.interrupt()
                transport.settle(_POLL_SECONDS)
            if background and not background.idle():
                background.wait(_POLL_SECONDS)
        if background:
            background.failure = None

    def end_update(self, *, release: bool) -> None:
        """Drops the update's callbacks, and the memory if it is temporary or `release` is set."""
        self.configure(self.max_bytes, None, tuple, Deadline(0))
        if release or (self.max_bytes is None and any(buffer.temporary for buffer in self._held())):
            self.release()

    def close(self) -> None:
        """Drops the links and the memory. The next update starts afresh."""
        background = self._background
        self._background = None
        self._choice = None
        if background:
            background.stop()
        self._chooser.close()
        self.transports = []
        self.links = []
        self.release()

    def _at_rest(self) -> bool:
        return (not self._background or self._background.idle()) and all(
            transport.settle(0) for transport in self.transports
        )

    def _held(self) -> Collection[Buffer]:
        return self._buffers.values()

    def _pack_into(self, tensors: list[torch.Tensor]) -> None:
        self.memory = Memory(tensors)
        self.views = {}
        self._typed = {}

    def _run(self, job: Callable[[], None], *, in_background: bool = False) -> None:
        """Runs jobs in order, so a job follows earlier ones into the background unless they are done."""
        background = self._background
        if background and background.failure:
            raise background.failure
        if not in_background and (background is None or (background.idle() and not background.failure)):
            return job()
        if background is None:
            background = self._background = Background()
        background.submit(self.device, job)

    def _wait(self, background: Background, done: Callable[[], bool]) -> None:
        while not done():
            self._poll("the workers to take the tensors")
            background.wait(_POLL_SECONDS)
        if background.failure:
            raise background.failure

    def _wait_for_receipts(self, buckets: int) -> None:
        for link in self.links:
            while not link.failure and link.receipts < buckets:
                link.listen(self.deadline.left(_POLL_SECONDS))
                self._poll(f"{link.destination.name} to take the tensors", ends_links=True)

    def _poll(self, waiting_for: str, *, ends_links: bool = False) -> None:
        """Raises if the transfer should stop.

        While buckets remain to be posted, a replica that awaits none has left, and `ends_links` ends its links. Later
        it may only have had its buckets before the others.
        """
        if self._background and self._background.failure:
            raise self._background.failure
        if time.monotonic() - self._polled >= _POLL_SECONDS or not self.deadline.left():
            self._polled = time.monotonic()
            awaited = self._awaiting()
            for link in self.links:
                if ends_links and link.destination.replica.incarnation not in awaited:
                    link.end()
            if self.listening():
                self.deadline.check(waiting_for)
