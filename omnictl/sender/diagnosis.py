"""What `omnictl doctor` finds. It picks transports as an update would, and tries each without touching a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, listing, located
from omnictl.internal.v1.remote_pb2 import SurveyRequest, SurveyResponse
from omnictl.sender.carrier import Carrier
from omnictl.sender.carriers import Carriers
from omnictl.sender.link import Target
from omnictl.sender.remote import Remote
from omnictl.transport import cuda_ipc
from omnictl.transport.survey import GROUPS, survey
from omnictl.v1.engine_service_pb2 import ReplicaStatus

_TRIAL_SECONDS = 20.0
_LITTLE_MEMORY = 256 << 20
#: These name one host's own devices or files, or only log.
_MAY_DIFFER = ("NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_DEBUG", "NCCL_TOPO_", "NCCL_VERSION")


@dataclasses.dataclass
class Route:
    replica: str
    stage: int
    rank: int
    host: str
    device: str
    #: Empty if there is none.
    transport: str = ""
    why: str = ""
    #: The largest update that it takes while its engine generates, by default.
    staging_bytes: int = 0


@dataclasses.dataclass
class Diagnosis:
    workers: list[Route] = dataclasses.field(default_factory=list)
    #: What would fail an update, and what would slow it or might fail it.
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
    """`device` is where the trainer's tensors would be."""
    found, carriers = Diagnosis(), Carriers(False, token, tls)
    targets = [Target(replica.header, worker) for replica in replicas for worker in replica.workers]
    own, surveys = survey(device, details=True), _surveys(targets, token, tls, deadline)
    try:
        chosen, unreached = carriers.choose(targets, transport, [device], deadline)
        found.problems += [error.message for error in unreached.values()]
        ways = {link.target.worker.incarnation: carrier for carrier in chosen for link in carrier.links}
        for target in targets:
            worker, rank = target.worker, target.worker.rank
            found.workers.append(
                route := Route(target.replica.replica, rank.stage, rank.rank, worker.host, worker.device)
            )
            if carrier := ways.get(worker.incarnation):
                route.transport, route.why = carrier.name, carriers.reasons[worker.incarnation]
                route.staging_bytes = carrier.stages()
            if theirs := surveys.get(worker.incarnation):
                found.warnings += [f"{target.name}: {it}" for it in _differences(own, theirs, target, route)]
        for carrier in chosen:
            found.problems += _trial(carrier, deadline)
    finally:
        carriers.close()
    found.warnings += _about_replicas(replicas)
    if own.host_free < _LITTLE_MEMORY:
        found.warnings.append(f"this host has {own.host_free:,} bytes free for buffers, so buckets will be small")
    return found


def _surveys(
    targets: Sequence[Target], token: str | None, tls: Tls | None, deadline: Deadline
) -> dict[str, SurveyResponse]:
    """Of those that answer. Choosing their transports explains the others."""
    calls = {}
    for target in targets:
        try:
            remote = Remote(target, token, tls)
        except Error:
            continue
        calls[remote] = remote.channel.start("Survey", SurveyRequest(details=True), deadline.left(_TRIAL_SECONDS))
    answers = [call.result() for call in calls.values() if not call.exception()]
    for remote in calls:
        remote.channel.close()
    return {answer.incarnation: answer for answer in answers}


def _trial(carrier: Carrier, deadline: Deadline) -> list[str]:
    try:
        carrier.rehearse(Deadline(deadline.left(_TRIAL_SECONDS)))
    except Error as error:
        return [f"{carrier.name}: {error}"]
    return [located(link.failure, link.target.name).message for link in carrier.links if link.failure]


def _differences(own: SurveyResponse, theirs: SurveyResponse, target: Target, route: Route) -> Iterator[str]:
    for package in ("omnictl", "torch") if route.transport == "gloo" else ("omnictl",):
        if (here := own.versions[package]) != (there := theirs.versions[package]):
            yield f"it has {package} {there} and this process {here}; if an update fails, install the same in both"
    if route.transport in GROUPS:
        yield from _nccl_differences(own, theirs, route.transport)
    elif route.transport == "shm" and route.device.startswith("cuda"):
        if not target.worker.gpu_uuid:
            yield "it cannot use cuda-ipc, which is faster, until it has omnictl's `cuda` extra"
        elif cuda_ipc.device_of(target.worker.gpu_uuid) is None:
            here, there = (it.settings.get("CUDA_VISIBLE_DEVICES", "unset") for it in (own, theirs))
            yield (
                f"cuda-ipc is faster, but this process does not see its GPU, or lacks the `cuda` extra "
                f"(CUDA_VISIBLE_DEVICES is {here} here and {there} there)"
            )
    if theirs.host_free < _LITTLE_MEMORY:
        yield f"it has {theirs.host_free:,} bytes free for buffers, so buckets will be small"


def _nccl_differences(own: SurveyResponse, theirs: SurveyResponse, transport: str) -> Iterator[str]:
    for name in sorted({*own.settings, *theirs.settings}):
        here, there = own.settings.get(name, "unset"), theirs.settings.get(name, "unset")
        if name.startswith("NCCL_") and not name.startswith(_MAY_DIFFER) and here != there:
            yield f"{name} is {there} there and {here} here; NCCL can hang unless both ends agree"
    for where, found in (("here", own), ("there", theirs)) if transport == "nccl" else ():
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
