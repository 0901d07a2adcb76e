"""A manifest as a whole replica sees it, put together from what each rank takes of it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence, Set

import numpy as np

from omnictl import manifest as manifests
from omnictl import record as records
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import worker_pb2 as work
from omnictl.internal.v1.member_pb2 import Part
from omnictl.recent import Recent
from omnictl.replica.attempt import Attempt, is_read_by_workers
from omnictl.replica.machine import Machine
from omnictl.replica.ranks import raise_failures
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.types_pb2 import TensorSpec


class Manifest:
    """An update's tensors, with what each rank takes of them."""

    def __init__(
        self,
        tensors: Sequence[TensorSpec],
        component: str,
        by_rank: Sequence[tuple[int, work.RankManifest]],
        needed: Set[str],
    ) -> None:
        """`by_rank` has what each rank takes, with its stage. Raises if no rank knows one of the tensors."""
        prefix = manifests.prefix(component)
        self.tensors, self.component, self.by_rank = tensors, component, by_rank
        self.bytes = manifests.size(tensors)
        self.missing = {name for _, taken in by_rank for name in taken.missing}
        self.written = {name for name in needed if name.startswith(prefix)} - self.missing
        if beside := tuple({prefix for _, taken in by_rank for prefix in taken.beside}):
            self.missing = {name for name in self.missing if not name.startswith(beside)}

        # A rank gives the dtype 0 for a tensor that it does not know. Where ranks disagree, the sender's dtype stands.
        wanted = np.array([list(taken.dtypes) for _, taken in by_rank]).reshape(len(by_rank), len(tensors))
        highest = wanted.max(axis=0)
        if not highest.all():
            raise manifests.unknown_tensors(
                [prefix + tensors[index].name for index in np.flatnonzero(highest == 0).tolist()], needed
            )
        agreed = ((wanted == highest) | (wanted == 0)).all(axis=0)
        self.dtypes = np.where(agreed, highest, [spec.dtype for spec in tensors]).astype(int).tolist()

        self.patchable = [all(ranks) for ranks in zip(*(taken.patchable for _, taken in by_rank), strict=True)]
        sizes = np.array([math.prod(spec.shape) for spec in tensors], np.uint64)
        by_stage = itertools.groupby(by_rank, key=lambda pair: pair[0])
        self._stages = [_Stage([taken for _, taken in ranks], sizes) for _, ranks in by_stage]

    @functools.cached_property
    def content_keys(self) -> np.ndarray:
        return manifests.content_keys(self.tensors)

    @functools.cached_property
    def name_hashes(self) -> bytes:
        prefix = manifests.prefix(self.component)
        return records.name_hashes({*self.written, *(prefix + spec.name for spec in self.tensors)})

    def require_whole(self, partial: bool) -> None:
        if not self.tensors:
            raise Error(Reason.MISSING_TENSOR, "the update has no tensors; check the source, which may be used up")
        if self.missing and not partial:
            raise manifests.missing_tensors(self.missing)

    def check_digests(self, outcomes: Sequence[work.Outcome]) -> None:
        """Raises unless what the ranks read adds up to what the senders saw."""
        # The source is files, which each rank has checked against its own first reading.
        if not outcomes[0].written.expected:
            return
        expected = _numbers([outcomes[0].written.expected])[0]
        wrong = np.zeros(len(self.tensors), bool)
        by_stage = itertools.groupby(outcomes, key=lambda outcome: outcome.rank.stage)
        for stage, (_, ranks) in zip(self._stages, by_stage, strict=True):
            wrong |= stage.differs(_numbers([rank.written.digests for rank in ranks]), expected)
        if wrong.any():
            names = listing(self.tensors[index].name for index in np.flatnonzero(wrong).tolist())
            raise Error(
                Reason.DIGEST_MISMATCH,
                f"{names} arrived with other values than were sent; send them again, and leave them unchanged "
                "until the call returns",
            )

    def digest(self, outcomes: Sequence[work.Outcome]) -> int:
        """One digest of all that the ranks read, however they share it."""
        whole = np.zeros(len(self.tensors), np.uint64)
        by_stage = itertools.groupby(outcomes, key=lambda outcome: outcome.rank.stage)
        for stage, (_, ranks) in zip(self._stages, by_stage, strict=True):
            whole = np.maximum(whole, stage.totals(_numbers([rank.written.digests for rank in ranks])))
        return manifests.summary(
            (spec.name, digest) for spec, digest in zip(self.tensors, whole.tolist(), strict=True) if digest
        )


class Manifests:
    """Plans manifests with the ranks, and remembers the latest by their fingerprints."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._state, self._ranks = machine, machine.state, machine.ranks
        self._manifests: Recent[bytes, Manifest] = Recent(manifests.REMEMBERED)

    def plan(self, request: pb.PlanUpdateRequest, deadline: Deadline) -> pb.UpdatePlan:
        self._machine.require_workers()
        manifests.check(request.tensors)
        manifests.check_component(request.component, self._state.needed)
        if request.beginning:
            plan = work.PlanManifest(tensors=request.tensors, component=request.component, beginning=True)
            return pb.UpdatePlan(header=self._state.header, dtypes=self._plan(plan, deadline).dtypes)
        fingerprint = manifests.fingerprint(request.tensors, request.component)
        plan = work.PlanManifest(fingerprint=fingerprint, tensors=request.tensors, component=request.component)
        manifest = self._plan(plan, deadline)
        with self._machine.changed:
            self._manifests[fingerprint] = manifest
        manifest.require_whole(request.partial)
        return pb.UpdatePlan(
            header=self._state.header,
            manifest_fingerprint=fingerprint,
            dtypes=manifest.dtypes,
            patchable=manifest.patchable,
        )

    def of_files(self, attempt: Attempt, deadline: Deadline) -> Manifest:
        return self._plan(work.PlanManifest(key=attempt.key, component=attempt.update.component), deadline)

    def of_transfer(self, update: pb.Update) -> Manifest:
        manifest = self._manifests.get(update.transfer.manifest_fingerprint)
        if manifest is None or manifest.component != update.component:
            raise manifests.unknown_fingerprint()
        return manifest

    def as_written(self, update: pb.Update, planned: Manifest | None, outcomes: Sequence[work.Outcome]) -> Manifest:
        """The planned manifest, unless the write itself has told the ranks more."""
        if planned and not any(outcome.written.changed for outcome in outcomes):
            return planned
        by_rank = _written_by_rank(planned, outcomes)
        with self._machine.changing() as state:
            if planned:
                self._manifests.clear()
            if needed := {name for _, taken in by_rank for name in taken.needed}:
                state.need(needed)
        tensors = by_rank[0][1].tensors or (planned.tensors if planned else [])
        return Manifest(tensors, update.component, by_rank, state.needed)

    def part(self, attempt: Attempt, manifest: Manifest, outcomes: Sequence[work.Outcome]) -> Part:
        """The record's entry for what was written. Raises if the update's id stands for another content."""
        update, whole = attempt.update, len(manifest.written) == len(self._state.needed)
        hashes = b"" if whole else manifest.name_hashes
        if not is_read_by_workers(update):
            part = Part(digest=manifests.content(manifest.content_keys, outcomes[0].written.expected), tensors=hashes)
        else:
            part = Part(digest=manifest.digest(outcomes), tensors=hashes, path=update.path if whole else "")
            part.engine = self._machine.engine.name
            if update.digest not in (0, part.digest):
                raise manifests.changed_files(update.path)
        part.component = update.component
        if attempt.expected_digest not in (0, part.digest):
            raise manifests.reused_id(update.update_id, "with other tensors or values")
        return part

    def _plan(self, plan: work.PlanManifest, deadline: Deadline) -> Manifest:
        def job() -> list[work.Outcome]:
            self._state.require_awake()
            return self._ranks.run(work.Command(plan=plan))

        outcomes = self._machine.on_engine("planning the update", job, deadline)
        raise_failures(outcomes)
        by_rank = [(outcome.rank.stage, outcome.manifest) for outcome in outcomes]
        return Manifest(plan.tensors or by_rank[0][1].tensors, plan.component, by_rank, self._state.needed)


def _written_by_rank(planned: Manifest | None, outcomes: Sequence[work.Outcome]) -> list[tuple[int, work.RankManifest]]:
    """What each rank has taken in a write, with its stage. A rank says that again only if it has changed."""
    return [
        planned.by_rank[index]
        if planned and not outcome.written.changed
        else (outcome.rank.stage, outcome.written.manifest)
        for index, outcome in enumerate(outcomes)
    ]


class _Stage:
    """Adds up the digests of one stage's ranks. Each may hold a whole tensor, a part, or the same part as another.

    The arrays have a row for each rank, and a column for each tensor.
    """

    def __init__(self, by_rank: Sequence[work.RankManifest], sizes: np.ndarray) -> None:
        elements, parts = _numbers([taken.elements for taken in by_rank]), _numbers([taken.parts for taken in by_rank])
        self._whole = elements == sizes
        self._order = np.argsort(parts, axis=0)
        in_order = np.take_along_axis(parts, self._order, 0)
        #: In the order of `_order`, whether a rank holds the same part as the one before it.
        self._repeats = in_order[1:] == in_order[:-1]
        first = np.ones(parts.shape, bool)
        np.put_along_axis(first, self._order[1:], ~self._repeats, 0)
        #: Whether a rank is the first to hold its part, which is then counted towards the whole.
        self._counted = first & ~self._whole
        self._adds_up = (elements * self._counted).sum(axis=0) == sizes

    def totals(self, digests: np.ndarray) -> np.ndarray:
        """Each tensor's digest, or that of the part which this stage reads."""
        parts = (digests * self._counted).sum(axis=0)
        return np.where(self._whole.any(axis=0), (digests * self._whole).max(axis=0), parts)

    def differs(self, digests: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For each tensor, whether the ranks' digests contradict `expected` or each other."""
        wrong = (self._whole & (digests != expected)).any(axis=0)
        if len(digests) > 1:
            in_order = np.take_along_axis(digests, self._order, 0)
            wrong |= (self._repeats & (in_order[1:] != in_order[:-1])).any(axis=0)
            wrong |= self._adds_up & ((digests * self._counted).sum(axis=0) != expected)
        return wrong


def _numbers(rows: Sequence[bytes]) -> np.ndarray:
    return np.stack([np.frombuffer(row, "<u8") for row in rows])
