"""The replica's tensors, put together from what each rank holds."""

from __future__ import annotations

import math
from collections.abc import Iterator

from omnictl import manifest as manifests
from omnictl.deadline import Deadline
from omnictl.internal.v1.worker_pb2 import Command, Described
from omnictl.replica.machine import Machine
from omnictl.replica.ranks import raise_failures
from omnictl.v1 import weight_service_pb2 as pb

# Pages stay well under the 4 MiB that a stock gRPC client accepts.
_PAGE_BYTES = 1 << 20


def describe_weights(
    machine: Machine, request: pb.DescribeWeightsRequest, deadline: Deadline
) -> Iterator[pb.DescribeWeightsResponse]:
    machine.require_workers()
    state, prefix = machine.state, manifests.prefix(request.component)
    manifests.check_component(request.component, state.needed)

    def with_state(ranks: list[Described]) -> tuple[pb.DescribeWeightsResponse, set[str], list[Described]]:
        with machine.changed:
            return pb.DescribeWeightsResponse(header=state.header), set(state.unwritten), ranks

    def digest() -> tuple[pb.DescribeWeightsResponse, set[str], list[Described]]:
        state.require_awake()
        outcomes = machine.ranks.run(Command(describe=request))
        raise_failures(outcomes)
        return with_state([outcome.described for outcome in outcomes])

    if request.digests:
        page, unwritten, ranks = machine.on_engine("describing the weights", digest, deadline)
    else:
        page, unwritten, ranks = with_state(machine.ranks.list_weights(request.component, deadline))
    held: dict[str, list[pb.WeightInfo]] = {}
    for rank in ranks:
        for info in rank.weights:
            held.setdefault(info.spec.name, []).append(info)
    size = 0
    for name, infos in held.items():
        info = _merged(infos)
        info.written = prefix + name not in unwritten
        page.weights.append(info)
        size += info.ByteSize()
        if size > _PAGE_BYTES:
            yield page
            page, size = pb.DescribeWeightsResponse(header=page.header), 0
    page.skipped.extend(sorted({name for rank in ranks for name in rank.skipped} - held.keys()))
    yield page


def _merged(infos: list[pb.WeightInfo]) -> pb.WeightInfo:
    """One tensor's entry for the whole replica, from the ranks' entries."""
    first = infos[0]
    merged = pb.WeightInfo(
        spec=first.spec, aliases=first.aliases, ranks=[rank for info in infos for rank in info.ranks]
    )
    if first.HasField("block_scales"):
        merged.block_scales.CopyFrom(first.block_scales)
    evidence = {info.evidence for info in infos}
    if pb.EVIDENCE_CORRUPT in evidence:
        merged.evidence = pb.EVIDENCE_CORRUPT
    elif pb.EVIDENCE_UNSPECIFIED not in evidence:
        alike = [rank for info in infos if info.spec.dtype == first.spec.dtype for rank in info.ranks]
        totals = _totals(alike, math.prod(first.spec.shape))
        if totals is None or len(totals) > 1:
            merged.evidence = pb.EVIDENCE_CORRUPT
        elif totals:
            merged.digest, merged.evidence = totals.pop(), max(evidence)
    return merged


def _totals(ranks: list[pb.RankDigest], size: int) -> set[int] | None:
    """The whole tensor's digest, by each rank or stage that holds all of it. None if two copies of a part differ."""
    totals = {rank.digest for rank in ranks if rank.elements == size}
    stages: dict[int, dict[int, pb.RankDigest]] = {}
    for rank in ranks:
        if rank.elements < size:
            first_copy = stages.setdefault(rank.rank.stage, {}).setdefault(rank.part, rank)
            if first_copy.digest != rank.digest:
                return None
    for parts in stages.values():
        if sum(part.elements for part in parts.values()) == size:
            totals.add(sum(part.digest for part in parts.values()) % 2**64)
    return totals
