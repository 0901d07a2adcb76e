"""The other replicas of the fleet: what this one offers to those that are behind, and what it asks of the rest."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence

from omnictl import record as records
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1 import peer_pb2 as pb
from omnictl.replica.machine import Machine
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel
from omnictl.rpc.server import OnEnd
from omnictl.v1.weight_service_pb2 import Update

#: How many replicas this one serves at once. The others ask again, and by then the first ones can serve them too.
_MOST_OFFERS = 2


class Peers:
    def __init__(self, machine: Machine, connect: Callable[[str], Channel]) -> None:
        self._machine, self._state, self._ranks = machine, machine.state, machine.ranks
        self._connect = connect
        self._room = threading.Semaphore(_MOST_OFFERS)
        #: Whom to ask, as the keeper of the fleet's record last said.
        self.addresses: Sequence[str] = ()

    @contextlib.contextmanager
    def offer_of(self, address: str, update: Update, deadline: Deadline) -> Iterator[pb.PeerOffer]:
        """A peer's offer of what `update` made."""
        with self._machine.changed:
            record = self._state.record
            wanted = () if update.HasField("lora") else sorted(self._state.lacking())
        request = pb.OpenOfferRequest(update_id=update.update_id, run=record.stamp.run, lora=update.lora.name)
        request.parts.extend(records.serials(record.parts))
        with contextlib.closing(self._connect(address)) as channel:
            stream = channel.stream(stubs.OpenOffer, request, deadline.left())
            try:
                reply = next(iter(stream), None)
                if reply is None:
                    raise Error(Reason.UNREACHABLE, "it is shutting down")
                reply.offer.wanted.extend(wanted)
                yield reply.offer
            finally:
                stream.cancel()

    def NamePeers(self, request: pb.NamePeersRequest, _: Deadline) -> pb.NamePeersResponse:
        self.addresses = list(request.addresses)
        return pb.NamePeersResponse()

    def OpenOffer(self, request: pb.OpenOfferRequest, deadline: Deadline) -> Iterator[pb.OpenOfferResponse | OnEnd]:
        machine = self._machine
        offer = pb.PeerOffer(id=secrets.token_hex(16))
        ended = threading.Event()
        machine.require_workers()
        self._adapter_id(request)  # refuses without waiting for the engine
        if not self._room.acquire(blocking=False):
            raise Error(Reason.BUSY, f"it is serving {_MOST_OFFERS} other replicas")
        try:
            yield OnEnd(ended.set)
            machine.on_engine("the offer", functools.partial(self._open, request, offer), deadline)
            yield pb.OpenOfferResponse(offer=offer)
            ended.wait(deadline.left())
        finally:
            machine.later(functools.partial(self._ranks.withdraw, offer.id))
            self._room.release()

    def _open(self, request: pb.OpenOfferRequest, offer: pb.PeerOffer) -> None:
        """Runs on the control thread, so that any later write or sleep finds the offer and withdraws it."""
        self._ranks.offer(offer.id, self._adapter_id(request))
        offer.workers.extend(worker.address for worker in self._ranks.statuses())
        offer.label = self._state.label

    def _adapter_id(self, request: pb.OpenOfferRequest) -> int:
        """The wanted adapter's id, or 0 for the weights. Raises unless the replica holds it, and may read it now."""
        with self._machine.changed:
            state, record = self._state, self._state.record
            if request.lora:
                lora = next((lora for lora in record.loras if lora.name == request.lora), None)
                holds = lora is not None and lora.update_id == request.update_id and lora not in state.awaited
            else:
                wanted = request.update_id, list(request.parts)
                holds = (record.update_id, records.serials(record.parts)) == wanted and not state.lacking()
            if not holds or request.run != record.stamp.run:
                raise Error(Reason.WRONG_STATE, "it does not hold that version")
            if request.lora:
                return state.adapters.ids[request.lora]
            if state.faults or state.asleep or state.falling_asleep:
                raise Error(Reason.BUSY, "it is asleep or not ready")
            if any(attempt.lora is None for attempt in state.switching()):
                raise Error(Reason.BUSY, "it is being updated")
            return 0
