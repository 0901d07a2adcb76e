"""Asks for the fleet's status: once, until it is ready, or for as long as the caller listens."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from omnictl.client.results import ReplicaInfo, Status
from omnictl.deadline import LONGEST_SECONDS, Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import Peer, call_each, combined
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel, Stream
from omnictl.rpc.status import WrongServer
from omnictl.v1 import engine_service_pb2 as pb
from omnictl.v1.types_pb2 import Header

_log = logging.getLogger("omnictl")
_POLL_SECONDS = 0.1
#: A wait that is longer says once what it is for, since a wrong port looks like an engine that is still starting.
_SILENT_SECONDS = 10.0
_TRANSIENT = (Reason.UNREACHABLE, Reason.TIMEOUT)


def status(peers: Sequence[Peer], deadline: Deadline) -> Status:
    replies, errors = call_each(peers, stubs.GetStatus, pb.GetStatusRequest(), deadline)
    if errors and not replies:
        raise combined(errors.values())
    every = (replies[peer].replicas if peer in replies else [_unreachable(peer, errors[peer])] for peer in peers)
    return Status([ReplicaInfo._of(status) for statuses in every for status in statuses])


def shortfall(peers: Sequence[Peer], serving: bool, deadline: Deadline) -> list[Error]:
    """Returns why the fleet is not ready. Raises for a cause that waiting cannot end."""
    replies, errors = call_each(peers, stubs.GetStatus, pb.GetStatusRequest(), deadline)
    lasting = [error for error in errors.values() if error.reason not in _TRANSIENT or isinstance(error, WrongServer)]
    if lasting:
        raise combined(lasting)
    statuses = [status for reply in replies.values() for status in reply.replicas]
    waiting = [(status.header.replica, _obstacle(status)) for status in statuses if serving or not status.started]
    causes = [*errors.values(), *(Error(Reason.NOT_READY, f"{replica}: {why}") for replica, why in waiting if why)]
    return causes if causes or statuses else [Error(Reason.NOT_READY, "the fleet has no replicas")]


def _obstacle(status: pb.ReplicaStatus) -> str:
    """Returns why a request would not be answered now, or "" if it would be."""
    if not status.ready:
        return status.not_ready or "it is not ready"
    if status.paused:
        return "it is paused, so requests wait; call resume() if whoever paused it is gone"
    if status.state == pb.REPLICA_STATE_UPDATING:
        return f"requests wait for {f'update {status.active_update_id!r}' if status.active_update_id else 'a sleep'}"
    return ""


def wait_for(shortfall: Callable[[], list[Error]], deadline: Deadline) -> None:
    """Polls `shortfall()` until it is empty. The error is the last cause that was more than a missed deadline."""
    known: list[Error] = []
    silence: Deadline | None = Deadline(_SILENT_SECONDS)
    while causes := shortfall():
        if deadline.left() or not known:
            known = causes
        if silence and not silence.left():
            silence = None
            _log.warning("omnictl will wait %.0f s more for %s", deadline.left(), combined(known).message)
        time.sleep(deadline.left(_POLL_SECONDS))
        if not deadline.left():
            error = combined(known)
            raise Error(error.reason, f"timed out waiting for {error.message}")


def watch(channels: Sequence[Channel], deadline: Deadline) -> Iterator[Status]:
    """Yields the status at each change. A replica that goes away shows as unreachable until it returns."""
    status(channels, deadline)
    news: queue.SimpleQueue[tuple[Channel, list[pb.ReplicaStatus]]] = queue.SimpleQueue()
    streams: dict[Channel, Stream] = {}
    stop = threading.Event()

    def follow(channel: Channel) -> None:
        while not stop.is_set():
            try:
                streams[channel] = channel.stream(stubs.WatchStatus, pb.WatchStatusRequest(), LONGEST_SECONDS)
                if stop.is_set():
                    return
                for reply in streams[channel]:
                    news.put((channel, list(reply.replicas)))
            except Error as error:
                news.put((channel, [_unreachable(channel, error)]))
            stop.wait(0.5)

    for channel in channels:
        threading.Thread(target=follow, args=(channel,), name="omnictl-watch", daemon=True).start()
    latest: dict[Channel, list[pb.ReplicaStatus]] = {}
    try:
        while True:
            channel, statuses = news.get()
            channel.check_usable()
            before = latest.get(channel)
            latest[channel] = statuses
            still_gone = before and statuses and not (before[0].header.incarnation or statuses[0].header.incarnation)
            if before != statuses and not still_gone and len(latest) == len(channels):
                yield Status([ReplicaInfo._of(status) for channel in channels for status in latest[channel]])
    finally:
        stop.set()
        for stream in list(streams.values()):
            stream.cancel()


def _unreachable(peer: Peer, error: Error) -> pb.ReplicaStatus:
    cause = error.message.removeprefix(f"{peer.name}: ")
    return pb.ReplicaStatus(header=Header(replica=peer.name), state=pb.REPLICA_STATE_NOT_READY, not_ready=cause)
