"""A manifest as a whole replica sees it, put together from each rank's share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Set

import numpy as np

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1.worker_pb2 import Outcome, Share
from omnictl.v1.types_pb2 import TensorSpec


class Manifest:
    def __init__(
        self, tensors: Sequence[TensorSpec], component: str, shares: Sequence[tuple[int, Share]], needed: Set[str]
    ) -> None:
        """`shares` has each rank's, with its stage. Raises if no rank knows one of the tensors."""
        prefix = manifests.prefix(component)
        self.tensors, self.component, self.shares = tensors, component, shares
        self.bytes = manifests.size(tensors)
        self.missing = {name for _, share in shares for name in share.missing}
        self.written = {name for name in needed if name.startswith(prefix)} - self.missing
        if beside := tuple({it for _, share in shares for it in share.beside}):
            self.missing = {name for name in self.missing if not name.startswith(beside)}

        wanted = np.array([list(share.dtypes) for _, share in shares]).reshape(len(shares), len(tensors))
        highest = wanted.max(axis=0)
        if not highest.all():
            raise manifests.unknown_tensors(
                [prefix + tensors[i].name for i in np.flatnonzero(highest == 0).tolist()], needed
            )
        agreed = ((wanted == highest) | (wanted == 0)).all(axis=0)
        self.dtypes = np.where(agreed, highest, [spec.dtype for spec in tensors]).astype(int).tolist()

        self.patchable = [all(ranks) for ranks in zip(*(share.patchable for _, share in shares), strict=True)]
        sizes = np.array([math.prod(spec.shape) for spec in tensors], np.uint64)
        by_stage = itertools.groupby(shares, key=lambda it: it[0])
        self._stages = [_Stage([share for _, share in ranks], sizes) for _, ranks in by_stage]

    def require_whole(self, partial: bool) -> None:
        if not self.tensors:
            raise Error(Reason.MISSING_TENSOR, "the update has no tensors; check the source, which may be used up")
        if self.missing and not partial:
            raise manifests.missing_tensors(self.missing)

    def check_digests(self, outcomes: Sequence[Outcome]) -> None:
        """What the ranks read must add up to what the senders saw."""
        if not outcomes[0].written.expected:  # files, which each rank has checked against its own first reading
            return
        expected = _numbers([outcomes[0].written.expected])[0]
        wrong = np.zeros(len(self.tensors), bool)
        by_stage = itertools.groupby(outcomes, key=lambda it: it.rank.stage)
        for stage, (_, ranks) in zip(self._stages, by_stage, strict=True):
            wrong |= stage.differs(_numbers([it.written.digests for it in ranks]), expected)
        if wrong.any():
            names = listing(self.tensors[i].name for i in np.flatnonzero(wrong).tolist())
            raise Error(
                Reason.DIGEST_MISMATCH,
                f"{names} arrived with other values than were sent; send them again, and leave them unchanged "
                "until the call returns",
            )

    def digest(self, outcomes: Sequence[Outcome]) -> int:
        """Of all that the ranks read, however they share it."""
        whole = np.zeros(len(self.tensors), np.uint64)
        by_stage = itertools.groupby(outcomes, key=lambda it: it.rank.stage)
        for stage, (_, ranks) in zip(self._stages, by_stage, strict=True):
            whole = np.maximum(whole, stage.totals(_numbers([it.written.digests for it in ranks])))
        return manifests.summary((spec.name, it) for spec, it in zip(self.tensors, whole.tolist(), strict=True) if it)


def shares_written(planned: Manifest | None, outcomes: Sequence[Outcome]) -> list[tuple[int, Share]]:
    """Each rank's share after a write, with its stage. A rank sends its share again only if that has changed."""
    return [
        planned.shares[index]
        if planned and not outcome.written.changed
        else (outcome.rank.stage, outcome.written.share)
        for index, outcome in enumerate(outcomes)
    ]


class _Stage:
    """Ranks may each hold a whole tensor, a part of it, or the same part as another rank."""

    def __init__(self, shares: Sequence[Share], sizes: np.ndarray) -> None:
        elements, parts = _numbers([it.elements for it in shares]), _numbers([it.parts for it in shares])
        self._whole = elements == sizes
        self._order = np.argsort(parts, axis=0)
        in_order = np.take_along_axis(parts, self._order, 0)
        self._repeats = in_order[1:] == in_order[:-1]
        first = np.ones(parts.shape, bool)
        np.put_along_axis(first, self._order[1:], ~self._repeats, 0)
        self._counted = first & ~self._whole
        self._adds_up = (elements * self._counted).sum(axis=0) == sizes

    def totals(self, digests: np.ndarray) -> np.ndarray:
        """Each tensor's digest, or that of the part which this stage reads."""
        parts = (digests * self._counted).sum(axis=0)
        return np.where(self._whole.any(axis=0), (digests * self._whole).max(axis=0), parts)

    def differs(self, digests: np.ndarray, expected: np.ndarray) -> np.ndarray:
        wrong = (self._whole & (digests != expected)).any(axis=0)
        if len(digests) > 1:
            in_order = np.take_along_axis(digests, self._order, 0)
            wrong |= (self._repeats & (in_order[1:] != in_order[:-1])).any(axis=0)
            wrong |= self._adds_up & ((digests * self._counted).sum(axis=0) != expected)
        return wrong


def _numbers(rows: Sequence[bytes]) -> np.ndarray:
    return np.stack([np.frombuffer(row, "<u8") for row in rows])
