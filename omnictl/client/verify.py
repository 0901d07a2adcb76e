"""Compares a source with what the engines hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from omnictl.client.divider import Divider
from omnictl.client.ranks import Ranks
from omnictl.client.results import Verdict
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
    """Compares a source with `held`, which has each replica's tensors with their digests.

    If the source has shards, every rank of `group` must call this.
    """
    replicas = [
        {name: info for info in reply.weights for name in (info.spec.name, *info.aliases)} for reply in held.values()
    ]
    comparison = _Comparison(replicas, {name for reply in held.values() for name in reply.skipped})
    infos = [info for reply in held.values() for info in reply.weights]
    engine = Listing.of(infos)
    with opened(source, selection, lambda: engine, together=True) as tensors:
        if not isinstance(tensors, TensorMap):
            for pair in tensors.tensors:
                comparison.add_whole([pair])
        elif tensors.sharded or engine.converts(tensors.tensors):
            with _joined(tensors, group, deadline) as ranks:
                comparison.add_shards(Divider().own_part(tensors.tensors, ranks, engine).shards, ranks)
        else:
            comparison.add_whole(list(tensors.tensors.items()))
    if not comparison.count or not replicas:
        raise Error(Reason.INVALID_ARGUMENT, "there is nothing to compare: the source or the fleet is empty")
    return Verdict(
        mismatched=sorted(comparison.mismatched),
        unwritten=sorted({info.spec.name for info in infos if not info.written}),
        unverified=sorted(comparison.indirect | comparison.uncompared),
        ok=not (comparison.mismatched or comparison.uncompared),
    )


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
    """Collects the names of the tensors that differ from the replicas', or that cannot be compared."""

    def __init__(self, replicas: Sequence[Mapping[str, pb.WeightInfo]], skipped: set[str]) -> None:
        self._replicas = replicas
        self._skipped = skipped
        self.count = 0
        self.mismatched: set[str] = set()
        #: The tensors that were compared with what was last sent, and those that were not compared at all.
        self.indirect: set[str] = set()
        self.uncompared: set[str] = set()

    def add_whole(self, pairs: Sequence[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in pairs:
            check_tensor(name, tensor)
        expected = self._expected([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in pairs])
        digests = digests_of([pairs[index][1] for index, _ in expected], [dtype for _, dtype in expected])
        self._compare([name for name, _ in pairs], expected, digests.tolist())

    def add_shards(self, shards: OwnShards, ranks: Ranks | None) -> None:
        """Compares a sharded source. Each rank digests its own shards, and the digests add up."""
        layout = Layout(shards.tensors, (), shards.placement, "")
        memory = Memory(shards.tensors)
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
            for replica in self._replicas:
                info = replica.get(name)
                if info is None:
                    if name not in self._skipped and not name.endswith(DERIVED):
                        self.mismatched.add(name)
                    continue
                dtype = from_wire(info.spec.dtype, name)
                alike = tuple(info.spec.shape) == shape and fits(sent, dtype)
                if not alike or info.evidence == pb.EVIDENCE_CORRUPT:
                    self.mismatched.add(name)
                elif info.evidence not in (pb.EVIDENCE_LIVE, pb.EVIDENCE_LAST_COMMIT):
                    self.uncompared.add(name)
                else:
                    expected.setdefault((index, dtype), set()).add(info.digest)
                    if info.evidence == pb.EVIDENCE_LAST_COMMIT:
                        self.indirect.add(name)
        return expected

    def _compare(self, names: Sequence[str], expected: _Expected, digests: Sequence[int]) -> None:
        for ((index, _), theirs), ours in zip(expected.items(), digests, strict=True):
            if theirs != {ours}:
                self.mismatched.add(names[index])
