"""Compares a source with what the engines hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from omnictl.client.results import Verdict
from omnictl.errors import Error, Reason
from omnictl.owner.base import check_tensor
from omnictl.sources.names import DERIVED
from omnictl.sources.shards import gathering
from omnictl.sources.source import Selection, TensorMap, opened
from omnictl.tensors.dtypes import fits, from_wire
from omnictl.tensors.inspect import digests_of
from omnictl.v1 import weight_service_pb2 as pb


def verify(source: Any, selection: Selection, held: Mapping[str, pb.DescribeWeightsResponse]) -> Verdict:
    """`held` has each replica's tensors, with digests."""
    replicas = [
        {name: info for info in one.weights for name in (info.spec.name, *info.aliases)} for one in held.values()
    ]
    comparison = _Comparison(replicas, {name for one in held.values() for name in one.skipped})
    names = {info.spec.name: tuple(info.spec.shape) for one in held.values() for info in one.weights}
    with opened(source, selection, lambda: names, True) as tensors:
        if isinstance(tensors, TensorMap) and tensors.unfuse:
            for pair in gathering(tensors.tensors.items(), tensors.unfuse):
                comparison.add([pair])
        elif isinstance(tensors, TensorMap):
            comparison.add(list(tensors.tensors.items()))
        else:
            for pair in tensors.tensors:
                comparison.add([pair])
    if not comparison.count or not replicas:
        raise Error(Reason.INVALID_ARGUMENT, "there is nothing to compare: the source or the fleet is empty")
    unwritten = {info.spec.name for one in held.values() for info in one.weights if not info.written}
    mismatched, blind = sorted(comparison.mismatched), comparison.blind
    return Verdict(mismatched, sorted(unwritten), sorted(comparison.indirect | blind), not (mismatched or blind))


class _Comparison:
    def __init__(self, replicas: Sequence[Mapping[str, pb.WeightInfo]], skipped: set[str]) -> None:
        self._replicas, self._skipped = replicas, skipped
        self.count = 0
        self.mismatched: set[str] = set()
        #: Compared with what was last sent, and not compared at all.
        self.indirect: set[str] = set()
        self.blind: set[str] = set()

    def add(self, pairs: Sequence[tuple[str, torch.Tensor]]) -> None:
        expected: dict[tuple[int, torch.dtype], set[int]] = {}
        self.count += len(pairs)
        for index, (name, tensor) in enumerate(pairs):
            check_tensor(name, tensor)
            for info in (replica.get(name) for replica in self._replicas):
                if info is None:
                    self.mismatched.update(() if name in self._skipped or name.endswith(DERIVED) else [name])
                    continue
                dtype = from_wire(info.spec.dtype, name)
                alike = tuple(info.spec.shape) == tensor.shape and fits(tensor.dtype, dtype)
                if not alike or info.evidence == pb.EVIDENCE_CORRUPT:
                    self.mismatched.add(name)
                elif info.evidence not in (pb.EVIDENCE_LIVE, pb.EVIDENCE_LAST_COMMIT):
                    self.blind.add(name)
                else:
                    expected.setdefault((index, dtype), set()).add(info.digest)
                    if info.evidence == pb.EVIDENCE_LAST_COMMIT:
                        self.indirect.add(name)
        digests = digests_of([pairs[index][1] for index, _ in expected], [dtype for _, dtype in expected])
        for ((index, _), theirs), ours in zip(expected.items(), digests.tolist(), strict=True):
            if theirs != {ours}:
                self.mismatched.add(pairs[index][0])
