"""The servers that a client talks to, what they last said, and the record of what its replicas hold."""

from __future__ import annotations

import contextlib
import copy
import threading
import uuid
from collections.abc import Sequence

from omnictl import history, ray
from omnictl.credentials import Tls
from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Calls, Peer, combined, no_answer
from omnictl.ledger import Ledger
from omnictl.members import ANSWER_SECONDS, SURVEY_SECONDS, Members, remove_adapter, updates_that_made
from omnictl.rpc import stubs
from omnictl.rpc.address import check
from omnictl.rpc.channel import Channel
from omnictl.threads import repeat
from omnictl.transaction import LEASE_SECONDS, Transaction
from omnictl.v1.engine_service_pb2 import GetStatusRequest, GetStatusResponse, ReplicaStatus
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest
from omnictl.v1.weight_service_pb2 import AbortUpdateRequest, Update


class Connections:
    """A client's channels to its replicas and gateways.

    From its first update on, it keeps the record of what the replicas that it calls directly hold. A gateway keeps its
    own record.
    """

    def __init__(self, addresses: Sequence[str], token: str | None, tls: Tls | None) -> None:
        self.token, self.tls = token, tls
        checked = [address if ray.fleet_name(address) else check(address) for address in addresses]
        self._channels = [_open(address, token, tls) for address in dict.fromkeys(checked)]
        #: What the peers said at the last `refresh`. Clear `replicas` when that may be out of date.
        self.replicas: dict[Peer, list[ReplicaStatus]] = {}
        self.absent: dict[Peer, Error] = {}
        #: The update whose lease is being renewed.
        self.active: Transaction | None = None
        self.ledger = Ledger(len(self._channels))
        self._members = Members(self._direct, self.ledger)
        self._gateways: set[Peer] = set()
        #: Updates that other peers applied, of which a gateway has yet to hear. By gateway, adapter and component.
        self._missed: dict[tuple[Peer, str, str], AbortUpdateRequest] = {}
        #: The message and the lease id of the last transaction.
        self._last: tuple[Update | None, str] = None, ""
        self._closed = threading.Event()
        self._renewing = False
        self._surveying = threading.Lock()

    def sibling(self) -> Connections:
        """Returns a copy for an update that runs beside this object's. The two share the channels and the record."""
        twin = copy.copy(self)
        twin.replicas = {}
        twin.absent = {}
        twin.active = None
        twin._last = None, ""
        twin._renewing = False
        return twin

    @property
    def gateway(self) -> bool:
        """Whether any of the peers is a gateway."""
        return bool(self._gateways)

    def channels(self) -> list[Channel]:
        if self._channels:
            self._channels[0].check_usable()
        return self._channels

    def refresh(self, deadline: Deadline) -> None:
        """Asks every peer for its status, and sorts the peers into `replicas` and `absent`."""
        untold = self._tell_gateways(deadline)
        replies, silent = self._statuses([peer for peer in self.channels() if peer not in untold], deadline)
        absent = untold | silent
        replicas = {peer: list(reply.replicas) for peer, reply in replies.items() if peer not in absent}
        self._gateways |= {peer for peer, reply in replies.items() if reply.gateway}
        self.ledger.size = len(self._direct())
        for peer, statuses in list(replicas.items()):
            if statuses and not any(status.started for status in statuses):
                absent[peer] = Error(Reason.NOT_READY, f"{peer.name}: {statuses[0].not_ready}; call wait_ready() first")
                del replicas[peer]
        self.absent = absent
        self.replicas = {}
        seen: dict[str, Peer] = {}
        for peer, statuses in replicas.items():
            for incarnation in filter(None, (status.header.incarnation for status in statuses)):
                first = seen.setdefault(incarnation, peer)
                if first is not peer:
                    raise Error(Reason.INVALID_ARGUMENT, f"{first.name} and {peer.name} are one replica; give it once")
        self.replicas = replicas

    def stale(self) -> bool:
        return bool(self.absent or self._missed) or self.replicas.keys() != set(self._channels)

    def survey(self, deadline: Deadline) -> None:
        """Tells each replica that does not hold what this connection last sent that it is behind."""
        if self.ledger.in_charge:
            self._members.survey(deadline)

    def begin(self, transaction: Transaction) -> None:
        """Starts renewing a transaction's lease. An earlier transaction that never ended is aborted."""
        if interrupted := self.active:
            interrupted.abort()
        self.active = transaction
        self._last = transaction.update, transaction.lease.lease_id
        if not self._renewing:
            self._renewing = True
            repeat("omnictl-lease", LEASE_SECONDS / 5, self._renew, self._closed)
        if self._surveying.acquire(blocking=False):  # never released, so only the first sibling starts the thread
            repeat("omnictl-survey", SURVEY_SECONDS, self._keep_up, self._closed)

    def end(self, transaction: Transaction) -> None:
        self.active = None
        if transaction.errors or transaction.dropped:
            self.replicas = {}
        for peer, request in transaction.missed.items():
            if peer in self._gateways:
                self._missed[peer, request.missed.lora.name, request.missed.component] = request

    def report_failure(self, update: Update, error: Error, seconds: float) -> None:
        """Adds a failed update to the replicas' history, since they may have seen only an abort, or nothing."""
        update.update_id = update.update_id or uuid.uuid4().hex
        lease_id = self._last[1] if self._last[0] is update else uuid.uuid4().hex
        history.report(self._channels, history.failure(update, lease_id, error, seconds))

    def remove_adapter(self, name: str, deadline: Deadline) -> None:
        self.ledger.sent.clear()  # from here on, an earlier id is no retry, and must not report an adapter that is gone
        self.survey(deadline)
        replies, silent = self._statuses(self.channels(), deadline)
        try:
            ids = updates_that_made(name, [status for reply in replies.values() for status in reply.replicas])
        except Error as error:
            raise combined([*silent.values(), error]) from None
        request = RemoveLoraRequest(name=name, replicas=len(self._channels), update_ids=ids)
        _, errors = remove_adapter(self.channels(), request, self.ledger, deadline)
        self.survey(deadline)
        if errors:
            raise combined(errors.values())

    def close(self) -> None:
        self._closed.set()
        for channel in self._channels:
            channel.close()

    @staticmethod
    def _statuses(peers: Sequence[Peer], deadline: Deadline) -> tuple[dict[Peer, GetStatusResponse], dict[Peer, Error]]:
        """Asks for each peer's status.

        A frozen replica gets only part of the time, which leaves the rest for an update without it.
        """
        calls = Calls(peers, stubs.GetStatus, GetStatusRequest(), deadline)
        calls.wait(enough=lambda: bool(calls.outcomes(seconds=0)[0]))
        replies, errors = calls.outcomes(seconds=deadline.left() * 0.6)
        late = [peer for peer in peers if peer not in replies and peer not in errors]
        return replies, errors | {peer: no_answer(peer.name, stubs.GetStatus) for peer in late}

    def _direct(self) -> list[Peer]:
        return [channel for channel in self._channels if channel not in self._gateways]

    def _renew(self) -> None:
        if transaction := self.active:
            transaction.renew()

    def _keep_up(self) -> None:
        if not self.active:
            with contextlib.suppress(Error):  # the connection has been closed
                if self.ledger.in_charge:
                    self._members.name_peers(self._members.survey(Deadline(DEFAULT_SECONDS)))
                self._tell_gateways(Deadline(ANSWER_SECONDS))

    def _tell_gateways(self, deadline: Deadline) -> dict[Peer, Error]:
        """Tells gateways of the updates that they missed. Returns the errors of the gateways that did not answer."""
        errors = {}
        for key, request in list(self._missed.items()):
            gateway = key[0]
            try:
                gateway.call(stubs.AbortUpdate, request, deadline.left(ANSWER_SECONDS))
            except Error as error:
                errors[gateway] = error
            else:
                if self._missed.get(key) is request:
                    self._missed.pop(key, None)
        return errors


def _open(address: str, token: str | None, tls: Tls | None) -> Channel:
    """A Ray fleet's members come and go, so it gets a gateway, inside this process."""
    if ray.fleet_name(address) is None:
        return Channel(address, token, tls=tls)
    from omnictl.gateway.server import embed

    return embed(address, token, tls)  # type: ignore[return-value]
