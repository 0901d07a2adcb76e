"""One writer's try at one update, as a replica tracks it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from omnictl import record as records
from omnictl.errors import Error
from omnictl.internal.v1.member_pb2 import Part, Record, Stamp
from omnictl.internal.v1.peer_pb2 import PeerOffer
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.offer_pb2 import Offer
from omnictl.v1.types_pb2 import Lora

#: The longest id, label or adapter name that a replica takes, since it remembers them.
LONGEST_ID = 256


class Removal(NamedTuple):
    """The removal of an adapter that came while an attempt was open."""

    #: The adapter, as the fleet's record had it.
    lora: Lora
    #: How many replicas were told the same.
    width: int


@dataclasses.dataclass(eq=False)
class Attempt:
    update: pb.Update
    lease_id: str
    #: Names the attempt to the workers.
    key: int
    status: pb.UpdateStatus
    lease_seconds: float
    expires: float
    #: The id under which an adapter is loaded.
    adapter_id: int = 0
    #: Why the attempt should end as soon as it can.
    stop: Error | None = None
    #: When the gate closed for it, on the state's clock.
    closed_at: float | None = None
    #: Whether the writer keeps the fleet's record, and the serial of this replica's copy when the attempt began.
    keeps_record: bool = False
    serial_before: int = 0
    #: How often the writer has shown that it is alive.
    renewals: int = 0
    #: The applied attempt with the same id. This one only checks that the content is the same.
    repeats: Attempt | None = None
    #: The leases under which it has been prepared again since it was applied.
    later_leases: set[str] = dataclasses.field(default_factory=set)
    #: The digest of the files or the adapter that the workers staged, and the one that the content must have, if known.
    staged_digest: int = 0
    expected_digest: int = 0
    #: Whether the replica itself has begun it, to load what the fleet has.
    catching_up: bool = False
    #: The other replica's offer, where that is the source.
    peer: PeerOffer | None = None
    #: The stamp of the record that it makes, and the record before.
    stamp: Stamp = dataclasses.field(default_factory=Stamp)
    base: Record | None = None
    #: What has happened to other adapters meanwhile: removals, and by width the latest record that an update has made.
    removed: list[Removal] = dataclasses.field(default_factory=list)
    beside: dict[int, Record] = dataclasses.field(default_factory=dict)
    #: See DrainUpdateRequest.take_turn.
    has_turn: bool = False
    #: Whether the engine writes the weights itself, and what its caller has called them.
    by_engine: bool = False
    label: str = ""
    #: Whether the workers have been told to write, or the engine may.
    writing: bool = False
    #: The record's entry for the weights that it wrote.
    part: Part | None = None
    #: The commit's span, which the pause outlasts.
    traceparent: str = ""
    #: When it began on the state's clock, how long it took, and when it ended on the wall clock.
    began: float = 0.0
    seconds: float = 0.0
    ended_at: float = 0.0

    @property
    def lora(self) -> str | None:
        """The name of the adapter that is updated, or None for the weights."""
        return self.update.lora.name if self.update.HasField("lora") else None

    def excludes(self, update: pb.Update) -> bool:
        """Whether `update` must wait for this attempt. Only updates of different adapters go on side by side."""
        ours, theirs = self.update.lora.name, update.lora.name
        return not (ours and theirs) or ours == theirs or self.update.update_id == update.update_id

    def rebase(self) -> None:
        """Builds on the updates of other adapters that this replica has applied since the writer took its record."""
        assert self.base is not None
        later = [record for record in self.beside.values() if record.stamp.serial > self.base.stamp.serial]
        # An update of fewer replicas than this one has is not the fleet's, and is only outranked.
        fleets = [record for record in later if record.stamp.width >= self.stamp.width]
        highest = max((record.stamp.serial for record in later), default=0)
        if fleets:
            self.base = max(fleets, key=lambda record: record.stamp.serial)
        if fleets or highest >= self.stamp.serial:
            self.stamp = records.next_stamp(
                self.base, self.stamp.update_id, self.stamp.width, max(highest, self.stamp.serial)
            )

    def less_removed(self, record: Record) -> Record:
        """`record`, without the adapters that were removed while this attempt was open.

        The writer may have taken its record before it heard of a removal that this replica has had.

        A removal from fewer replicas than the update has is not the fleet's.
        """
        for lora, width in self.removed:
            if lora.name != self.lora and width >= self.stamp.width and lora in record.loras:
                record = records.without_adapter(record, lora.name, width)
        return record

    def forget_offer(self) -> None:
        """Drops the update's offer once it is staged.

        A replica remembers a thousand attempts, and an offer may list a million tensors.
        """
        if self.update.HasField("offer"):
            self.update.offer.CopyFrom(Offer())
            # A message's memory is freed only as a whole.
            self.update = pb.Update.FromString(self.update.SerializeToString())


def is_read_by_workers(update: pb.Update) -> bool:
    """Whether the workers read the tensors themselves, from files or from a generated client's offer."""
    return bool(update.path) or update.HasField("offer")
