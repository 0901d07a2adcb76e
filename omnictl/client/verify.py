"""Compares a source with what the engines hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from omnictl.client.ranks import Ranks
from omnictl.client.results import Verdict
from omnictl.client.sharing import Sharing
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.owner.base import check_tensor
from omnictl.owner.layout import Layout
from omnictl.owner.pieces import OwnShards
from omnictl.sources.formats import Listing
from omnictl.sources.names import DERIVED
from omnictl.sources.source import Selection, TensorMap, opened
from omnictl.tensors.boxes import Shape
from omnictl.tensors.copy import Memory, Sums
from omnictl.tensors.dtypes import fits, from_wire
from omnictl.tensors.inspect import digests_of
from omnictl.v1 import weight_service_pb2 as pb

#: The replicas' digests, by the index of a source's tensor and the dtype that they were taken in.
_Expected = dict[tuple[int, torch.dtype], set[int]]


def verify(
    source: Any, selection: Selection, held: Mapping[str, pb.DescribeWeightsResponse], group: Any, deadline: Deadline
) -> Verdict:
    """`held` has each replica's tensors, with digests. All of `group` must ask about a source that has shards."""
    replicas = [
        {name: info for info in one.weights for name in (info.spec.name, *info.aliases)} for one in held.values()
    ]
    comparison = _Comparison(replicas, {name for one in held.values() for name in one.skipped})
    engine = Listing.of(info for one in held.values() for info in one.weights)
    with opened(source, selection, lambda: engine, True) as tensors:
        if not isinstance(tensors, TensorMap):
            for pair in tensors.tensors:
                comparison.add_whole([pair])
        elif tensors.sharded or engine.converts(tensors.tensors):
            with _joined(tensors, group, deadline) as ranks:
                comparison.add_shards(Sharing().share(tensors.tensors, ranks, engine).shards, ranks)
        else:
            comparison.add_whole(list(tensors.tensors.items()))
    if not comparison.count or not replicas:
        raise Error(Reason.INVALID_ARGUMENT, "there is nothing to compare: the source or the fleet is empty")
    unwritten = {info.spec.name for one in held.values() for info in one.weights if not info.written}
    mismatched, blind = sorted(comparison.mismatched), comparison.blind
    return Verdict(mismatched, sorted(unwritten), sorted(comparison.indirect | blind), not (mismatched or blind))


@contextlib.contextmanager
def _joined(source: TensorMap, group: Any, deadline: Deadline) -> Iterator[Ranks | None]:
    if group is None and source.collective:
        group = torch.distributed.group.WORLD
    if group is None or not source.sharded:
        yield None
        return
    ranks = Ranks(group, deadline)
    try:
        yield ranks
    except Exception as exception:
        raise ranks.fail(exception) from exception
    finally:
        ranks.leave()


class _Comparison:
    def __init__(self, replicas: Sequence[Mapping[str, pb.WeightInfo]], skipped: set[str]) -> None:
        self._replicas, self._skipped = replicas, skipped
        self.count = 0
        self.mismatched: set[str] = set()
        #: Compared with what was last sent, and not compared at all.
        self.indirect: set[str] = set()
        self.blind: set[str] = set()

    def add_whole(self, pairs: Sequence[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in pairs:
            check_tensor(name, tensor)
        expected = self._expected([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in pairs])
        digests = digests_of([pairs[index][1] for index, _ in expected], [dtype for _, dtype in expected])
        self._compare([name for name, _ in pairs], expected, digests.tolist())

    def add_shards(self, shards: OwnShards, ranks: Ranks | None) -> None:
        """Each rank digests its own, and the digests add up."""
        layout, memory = Layout(shards.tensors, (), shards.placement, ""), Memory(shards.tensors)
        expected = self._expected(list(zip(layout.names, layout.shapes, layout.dtypes, strict=True)))
        sums = Sums(len(expected), flags=False)
        layout.reader([(slot, *key) for slot, key in enumerate(expected)], memory).run(memory, None, sums)
        digests = sums.read()[0].tolist()
        if ranks:
            parts = ranks.gather("digests", digests)
            digests = ranks.broadcast("sums", [sum(column) % 2**64 for column in zip(*parts, strict=True)])
        self._compare(layout.names, expected, digests)

    def _expected(self, tensors: Sequence[tuple[str, Shape, torch.dtype]]) -> _Expected:
        expected: _Expected = {}
        self.count += len(tensors)
        for index, (name, shape, sent) in enumerate(tensors):
            for info in (replica.get(name) for replica in self._replicas):
                if info is None:
                    self.mismatched.update(() if name in self._skipped or name.endswith(DERIVED) else [name])
                    continue
                dtype = from_wire(info.spec.dtype, name)
                alike = tuple(info.spec.shape) == shape and fits(sent, dtype)
                if not alike or info.evidence == pb.EVIDENCE_CORRUPT:
                    self.mismatched.add(name)
                elif info.evidence not in (pb.EVIDENCE_LIVE, pb.EVIDENCE_LAST_COMMIT):
                    self.blind.add(name)
                else:
                    expected.setdefault((index, dtype), set()).add(info.digest)
                    if info.evidence == pb.EVIDENCE_LAST_COMMIT:
                        self.indirect.add(name)
        return expected

    def _compare(self, names: Sequence[str], expected: _Expected, digests: Sequence[int]) -> None:
        for ((index, _), theirs), ours in zip(expected.items(), digests, strict=True):
            if theirs != {ours}:
                self.mismatched.add(names[index])
