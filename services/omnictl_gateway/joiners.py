"""Keeps a replica out until it has the fleet's weights and adapters, and loads those that came from files."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from concurrent.futures import Future
from typing import Any

from omnictl.deadline import DEFAULT_SECONDS
from omnictl.errors import Error, Reason
from omnictl.internal.v1.member_pb2 import AlignRequest
from omnictl.v1.engine_service_pb2 import ReplicaStatus
from omnictl.v1.lora_service_pb2 import RemoveLoraRequest
from omnictl.v1.weight_service_pb2 import DescribeWeightsRequest, UpdateWeightsRequest
from omnictl_gateway.members import Member, Members
from omnictl_gateway.record import WEIGHTS, Edition, Record, editions

_log = logging.getLogger("omnictl")
_ALIGN_SECONDS, _DESCRIBE_SECONDS = 10.0, 30.0
_FIRST_RETRY_SECONDS = 2.0


@dataclasses.dataclass
class _Failure:
    edition: Edition | None
    error: Error
    wait: float
    at: float = dataclasses.field(default_factory=time.monotonic)


@dataclasses.dataclass
class _Progress:
    """Of one incarnation of a replica."""

    #: Why it waits for each thing, as it was last told. None until it has been compared with the fleet.
    told: dict[str, str] | None = None
    load: tuple[str, Edition | None, Future[Any]] | None = None
    failures: dict[str, _Failure] = dataclasses.field(default_factory=dict)


class Joiners:
    """One thread at a time may call it."""

    def __init__(self, members: Members, record: Record) -> None:
        self._members, self._record = members, record
        self._progress: dict[str, _Progress] = {}
        self._written: tuple[Edition | None, list[str]] = (None, [])

    def compared(self, member: Member) -> bool:
        return self._progress.get(member.header.incarnation, _Progress()).told is not None

    def align(self) -> bool:
        """Tells each replica what it lacks, if that has changed. Returns whether any has been told something."""
        incarnations = [member.header.incarnation for member in self._members.all]
        self._progress = {it: self._progress.get(it) or _Progress() for it in incarnations}
        calls = []
        for member, status in self._members.answering():
            progress = self._progress[status.header.incarnation]
            self._end_load(progress)
            lacks = self._lacks(status)
            progress.failures = {key: it for key, it in progress.failures.items() if key in lacks}
            waits = {key: _why(key, it, progress.failures.get(key)) for key, it in lacks.items() if it}
            if status.active_update_id or waits == progress.told:
                continue
            request = AlignRequest(header=status.header, loras=status.loras, weights=waits.get(WEIGHTS))
            request.adapters.update({key: why for key, why in waits.items() if key != WEIGHTS})
            if request.weights:
                request.tensors.extend(self._written_tensors())
            calls.append((member, progress, waits, member.channel.start("Align", request, _ALIGN_SECONDS)))
        done = [call for call in calls if not call[3].exception()]  # the others have changed, and are told next time
        for member, progress, waits, _ in done:
            progress.told = waits
            _log.info("%s: %s", member.channel.name, "; ".join(waits.values()) or "up to date")
        return bool(done)

    def load(self) -> bool:
        """Starts each replica's next step towards the fleet, unless an update is open. Returns whether any runs."""
        answering = self._members.answering()
        # A load repeats the id of the fleet's update, by which another gateway's is known too.
        loading = {
            member
            for member, status in answering
            if any(it and it.update_id == status.active_update_id for it in self._lacks(status).values())
        }
        if any(status.active_update_id for member, status in answering if member not in loading):
            return False
        for member, status in answering:
            progress = self._progress.setdefault(status.header.incarnation, _Progress())
            idle = not (progress.load or status.active_update_id or "weights" in status.asleep)
            if idle and progress.told is not None:
                self._start_load(member, status, progress)
            if progress.load:
                loading.add(member)
        return bool(loading)

    def _lacks(self, status: ReplicaStatus) -> dict[str, Edition | None]:
        """The fleet's edition of all that differs. None stands for an adapter that the fleet has removed."""
        own, fleet = editions(status), self._record.current
        keys = fleet.keys() | (own.keys() - {WEIGHTS})
        return {key: fleet.get(key) for key in sorted(keys) if own.get(key) != fleet.get(key)}

    def _start_load(self, member: Member, status: ReplicaStatus, progress: _Progress) -> None:
        for key, edition in self._lacks(status).items():
            failed = progress.failures.get(key)
            if failed and failed.edition == edition and time.monotonic() < failed.at + failed.wait:
                continue
            if edition is None:
                call = member.channel.start("RemoveLora", RemoveLoraRequest(name=key), DEFAULT_SECONDS)
            elif edition.reload:
                request = UpdateWeightsRequest(update=edition.reload)
                if key == WEIGHTS:
                    request.update.digest = self._digest(status.engine, edition) or request.update.digest
                call = member.channel.start("UpdateWeights", request, DEFAULT_SECONDS)
            else:
                continue
            progress.load = key, edition, call
            return

    @staticmethod
    def _end_load(progress: _Progress) -> None:
        if progress.load is None or not progress.load[2].done():
            return
        (key, edition, call), progress.load = progress.load, None
        earlier, error = progress.failures.pop(key, None), call.exception()
        if not isinstance(error, Error):
            # A replica that once applied this id answers that it has, and changes nothing. Do not ask it in a loop.
            error = Error(Reason.STALE_VERSION, "it has gone on from that update to another")
            progress.failures[key] = _Failure(edition, error, DEFAULT_SECONDS)
        elif error.reason == Reason.DIGEST_MISMATCH:
            progress.failures[key] = _Failure(edition, error, math.inf)
        else:
            wait = 2 * earlier.wait if earlier and earlier.edition == edition else _FIRST_RETRY_SECONDS
            progress.failures[key] = _Failure(edition, error, min(wait, DEFAULT_SECONDS))

    def _digest(self, engine: str, weights: Edition) -> int:
        """Engines may skip different tensors of one checkpoint, so the same engine's digest is the best to expect."""
        alike = (it for _, it in self._members.answering() if it.engine == engine)
        return next((it.digest for it in alike if it.header.update_id == weights.update_id and it.digest), 0)

    def _written_tensors(self) -> list[str]:
        """What updates have written in the fleet, so that nobody waits for a part that is never sent. Empty is all."""
        weights = self._record.current[WEIGHTS]
        if self._written[0] != weights and not weights.reload:
            sources = [
                member.channel
                for member, status in self._members.answering()
                if status.header.update_id == weights.update_id and not status.doubtful_count
            ]
            try:
                pages = sources[0].stream("DescribeWeights", DescribeWeightsRequest(), _DESCRIBE_SECONDS)
                self._written = weights, [it.spec.name for page in pages for it in page.weights if it.written]
            except (IndexError, Error):
                self._written = weights, []
        return self._written[1] if self._written[0] == weights else []


def _why(key: str, edition: Edition, failed: _Failure | None) -> str:
    what = f"version {edition.version} of " + ("the weights" if key == WEIGHTS else f"adapter {key!r}")
    if edition.reload is None:
        return f"it waits for {what}, or for the trainer's next update"
    if failed and failed.edition == edition:
        return f"it waits for the trainer's next update, as {what} could not be loaded ({failed.error})"
    return f"it waits for the gateway to load {what} from {edition.reload.path}"
