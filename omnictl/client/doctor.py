"""What `omnictl doctor` finds. It picks transports as an update would, and tries each without touching a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import torch

from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, listing, located
from omnictl.internal.v1.remote_pb2 import SurveyRequest, SurveyResponse
from omnictl.rpc import stubs
from omnictl.transport.base import Transport
from omnictl.transport.choose import Chooser
from omnictl.transport.link import Destination
from omnictl.transport.remote_link import Remote, RemoteLink
from omnictl.transport.survey import PAIRS, survey
from omnictl.transport.trial import PROOF_SECONDS, prove, speeds
from omnictl.v1.engine_service_pb2 import ReplicaStatus

_LITTLE_MEMORY = 256 << 20
#: These settings name one host's own devices or files, or only affect logging.
_MAY_DIFFER = ("NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_DEBUG", "NCCL_TOPO_", "NCCL_VERSION")


@dataclasses.dataclass
class WorkerReport:
    """How an update would reach one worker."""

    replica: str
    stage: int
    rank: int
    host: str
    device: str
    #: Empty if no transport reaches the worker.
    transport: str = ""
    why: str = ""
    #: The largest update that the worker takes by default while its engine generates.
    staging_bytes: int = 0
    #: The speed from this process to this worker alone, or 0 if it was not measured.
    bytes_per_second: float = 0.0


@dataclasses.dataclass
class Diagnosis:
    workers: list[WorkerReport] = dataclasses.field(default_factory=list)
    #: Problems would fail an update. Warnings would slow it, or might fail it.
    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


def diagnose(
    replicas: Sequence[ReplicaStatus],
    transport: str,
    device: torch.device,
    token: str | None,
    tls: Tls | None,
    deadline: Deadline,
) -> Diagnosis:
    """Tries the transport to every worker. `device` is where the trainer's tensors would be."""
    found = Diagnosis()
    chooser = Chooser(token, tls)
    destinations = [Destination(replica.header, worker) for replica in replicas for worker in replica.workers]
    own = survey(device, details=True)
    surveys = _surveys(destinations, token, tls, deadline)
    try:
        chosen = chooser.choose(destinations, transport, device, deadline)
        found.problems += [error.message for error in chooser.unreached.values()]
        transports = {link.destination.worker.incarnation: picked for picked in chosen for link in picked.links}
        reports = {}
        for destination in destinations:
            worker, rank = destination.worker, destination.worker.rank
            report = WorkerReport(destination.replica.replica, rank.stage, rank.rank, worker.host, worker.device)
            reports[worker.incarnation] = report
            found.workers.append(report)
            if picked := transports.get(worker.incarnation):
                report.transport = picked.name
                report.why = chooser.reasons[worker.incarnation]
                report.staging_bytes = picked.budget(0, device)
            if theirs := surveys.get(worker.incarnation):
                found.warnings += [
                    f"{destination.name}: {difference}" for difference in _differences(own, theirs, report)
                ]
        for picked in chosen:
            _try(picked, reports, found, deadline)
    finally:
        chooser.close()
    found.warnings += _about_replicas(replicas)
    if own.host_free < _LITTLE_MEMORY:
        found.warnings.append(f"this host has {own.host_free:,} bytes free for buffers, so buckets will be small")
    return found


def _try(transport: Transport, reports: Mapping[str, WorkerReport], found: Diagnosis, deadline: Deadline) -> None:
    """Sends a probe along the chains of relays, and then times the transfer to each worker."""
    failures = prove(transport, deadline)
    for link in transport.links:
        if isinstance(link, RemoteLink) and link not in failures:
            found.warnings += [
                f"{link.destination.name}: {relay} cannot relay to it, so the trainer sends it a copy of its own "
                f"({cause}); let workers reach each other on any port"
                for relay, cause in link.failed_relays.items()
            ]
    if not failures:
        for link, speed in speeds(transport, Deadline(deadline.left() / 2)):
            if isinstance(speed, Error):
                failures[link] = speed
            else:
                reports[link.destination.worker.incarnation].bytes_per_second = speed
    found.problems += [located(error, link.destination.name).message for link, error in failures.items()]


def _surveys(
    destinations: Sequence[Destination], token: str | None, tls: Tls | None, deadline: Deadline
) -> dict[str, SurveyResponse]:
    """Returns the surveys of the workers that answer. The choice of transports reports why the others do not."""
    calls = {}
    for destination in destinations:
        try:
            remote = Remote(destination, token, tls)
        except Error:
            continue
        calls[remote] = remote.channel.start(stubs.Survey, SurveyRequest(details=True), deadline.left(PROOF_SECONDS))
    answers = [call.result() for call in calls.values() if not call.exception()]
    for remote in calls:
        remote.channel.close()
    return {answer.incarnation: answer for answer in answers}


def _differences(own: SurveyResponse, theirs: SurveyResponse, report: WorkerReport) -> Iterator[str]:
    packages = ("omnictl", "torch") if report.transport == "gloo" else ("omnictl",)
    for package in packages:
        here, there = own.versions[package], theirs.versions[package]
        if here != there:
            yield f"it has {package} {there} and this process {here}; if an update fails, install the same in both"
    if report.transport in PAIRS:
        yield from _nccl_differences(own, theirs, report.transport)
    elif report.transport == "shm" and report.device.startswith("cuda") and own.device_free:
        yield f"its updates go through host memory, which is slow: {report.why}"
    if theirs.host_free < _LITTLE_MEMORY:
        yield f"it has {theirs.host_free:,} bytes free for buffers, so buckets will be small"


def _nccl_differences(own: SurveyResponse, theirs: SurveyResponse, transport: str) -> Iterator[str]:
    for name in sorted({*own.settings, *theirs.settings}):
        here, there = own.settings.get(name, "unset"), theirs.settings.get(name, "unset")
        if name.startswith("NCCL_") and not name.startswith(_MAY_DIFFER) and here != there:
            yield f"{name} is {there} there and {here} here; NCCL can hang unless both ends agree"
    if transport != "nccl":
        return
    for where, found in (("here", own), ("there", theirs)):
        if found.settings.get("NCCL_SOCKET_IFNAME", "").lstrip("=") == "lo":
            yield f"NCCL_SOCKET_IFNAME is lo {where}, which no other host can reach"
        if found.shm_free < _LITTLE_MEMORY:
            yield f"/dev/shm has {found.shm_free:,} bytes free {where}, and NCCL uses it within a host; enlarge it"


def _about_replicas(replicas: Sequence[ReplicaStatus]) -> Iterator[str]:
    releases: dict[str, dict[str, list[str]]] = {}
    for replica in replicas:
        releases.setdefault(replica.engine, {}).setdefault(replica.engine_version, []).append(replica.header.replica)
        if not replica.ready:
            yield f"{replica.header.replica}: it is not ready: {replica.not_ready}"
    for engine, versions in releases.items():
        if len(versions) > 1:
            spread = "; ".join(f"{version} on {listing(where, 3)}" for version, where in versions.items())
            yield f"the replicas run different releases of {engine} ({spread}), so their outputs may differ"
