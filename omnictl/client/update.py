"""One update from the trainer's side: the transaction with the replicas, and beside it the transfer to the workers."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from omnictl import telemetry
from omnictl.client.requests import UpdateArguments
from omnictl.client.results import Report
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.fanout import Peer
from omnictl.transaction import OUTDATED, Transaction, require_enough
from omnictl.v1 import weight_service_pb2 as pb

if TYPE_CHECKING:
    from omnictl.client.agreement import SharedTransaction
    from omnictl.client.divider import OwnPart
    from omnictl.client.ranks import Ranks
    from omnictl.client.updater import Updater
    from omnictl.owner.base import Manifest, Requirements, Transfer
    from omnictl.sources.formats import Listing
    from omnictl.sources.source import TensorMap, TensorStream
    from omnictl.transport.link import Destination

_log = logging.getLogger("omnictl")


class Update:
    """One update. Call `prepare`, then `commit`, and `close` whatever happens.

    In a trainer of several ranks, every rank takes these steps. Rank 0 leads: it alone calls the replicas.
    """

    def __init__(self, updater: Updater, arguments: UpdateArguments, group: Any) -> None:
        self._updater = updater
        self._connections = updater.connections
        self._group = group
        self._arguments: UpdateArguments | None = arguments
        self.message = arguments.update
        self.called_at = arguments.called_at
        self._min_replicas = arguments.min_replicas
        self.report: Report | None = None
        self.leads = True
        #: Whether the id has been applied before, and the tensors have yet to be compared with that update's.
        self._repeats = False
        self._closing = contextlib.ExitStack()
        self._ranks: Ranks | None = None
        self._source: TensorMap | TensorStream | None = None
        #: Whether `copy_source` has been called, so that `_source` may be this update's own copy.
        self._copied = False
        #: This process's part of a mapping, or None if the process sends the mapping as it is.
        self._part: OwnPart | None = None
        self._transfer: Transfer | None = None
        self._transaction: Transaction | None = None
        self._shared: SharedTransaction | None = None
        #: The workers that this process sends to, and the replicas that any rank cannot reach.
        self._destinations: list[Destination] = []
        self._unreached: dict[str, Error] = {}
        #: The replicas that had started when the transfer began, or None before the transfer.
        self._started: list[str] | None = None
        #: The incarnations of the replicas behind each peer.
        self._replicas: dict[Peer, list[str]] = {}

    @property
    def open(self) -> bool:
        return self._arguments is not None

    def copy_source(self, deadline: Deadline) -> dict[str, int] | None:
        """Copies the source before `prepare`, so that the caller may change it while the update goes on.

        Returns the copy's bytes by device, or None if there is no room for one and the caller must wait for the update.
        """
        from omnictl.client import agreement
        from omnictl.owner.snapshot import Snapshot, snapshot

        self._copied = True
        self._begin(deadline)
        with self._as_errors():
            if self._ranks:
                self._source = agreement.copy_in_step(self._ranks, self._source)
            elif self._source:
                self._source = snapshot(self._source)
        if isinstance(self._source, Snapshot):
            return self._source.bytes
        return None if self._source else {}

    def prepare(self, deadline: Deadline) -> None:
        """Checks and stages the update. It tries once more if a replica is not as the client knew it."""
        assert self._arguments is not None
        with telemetry.span("prepare"):
            if self._copied:
                self._set_deadline(deadline)
            else:
                self._begin(deadline)
            with self._as_errors():
                self._divide_source(deadline)
            try:
                self._try_twice(self._arguments, deadline)
            except Error as error:
                if not self._needs_converting(error, deadline):
                    raise
                self._transfer = None
                with self._as_errors():
                    self._divide_source(deadline)
                self._try_twice(self._arguments, deadline)

    def commit(self, deadline: Deadline, *, recheck: bool) -> Report:
        """Applies the update.

        `recheck` is for a caller whose own code has run since `prepare`, and may have changed the tensors.
        """
        transaction, shared, transfer = self._transaction, self._shared, self._transfer
        self._set_deadline(deadline)
        try:
            with telemetry.span("commit", update_id=self.message.update_id), self._as_errors():
                if transfer and recheck:
                    transfer.check_unchanged(thoroughly=True)
                if shared:
                    shared.start_commit(self._replicas, deadline)
                elif transaction:
                    transaction.start_commit(deadline)
                if transfer:
                    with telemetry.span("transfer"):
                        transfer.finish()
                    if self._repeats:
                        self._check_repeat(transfer, read_on=True)
                if shared:
                    statuses, dropped = shared.committed(self._replicas)
                elif transaction:
                    statuses, dropped = transaction.committed(), transaction.left_out()
            if transfer:
                transfer.applied(self.message.update_id)
            staging = self._updater.owner.staging if transfer else None
            wire_bytes = staging.wire_bytes if staging else 0
            transports = staging.transports if staging else []
        finally:
            self.close()
        for status in statuses:
            if status.stale and self.leads:
                _log.warning("omnictl: %s is still not ready: %s", status.header.replica, status.behind)
        self.report = Report(
            version=statuses[0].version,
            update_id=self.message.update_id,
            tensors=statuses[0].tensors,
            bytes=statuses[0].bytes,
            wire_bytes=wire_bytes,
            transport="+".join(sorted({transport.name for transport in transports})),
            seconds=time.monotonic() - self.called_at,
            pause_seconds=max(status.pause_seconds for status in statuses),
            replayed_bytes=sum(status.replayed_bytes for status in statuses),
            reloaded_bytes=sum(status.reloaded_bytes for status in statuses),
            replicas=[status.header.replica for status in statuses],
            dropped={name: error.message.removeprefix(f"{name}: ") for name, error in dropped.items()},
        )
        return self.report

    def close(self) -> None:
        """Aborts the update unless it was committed. It keeps nothing of the source, which the caller may now free."""
        with self._closing:
            self._end_try()
            self._arguments = self._source = self._part = self._transfer = None

    def _begin(self, deadline: Deadline) -> None:
        assert self._arguments is not None
        if self.message.path and (self._arguments.merge is not None or self._arguments.ignore):
            cause = "the engines read an OnEngine path as it is, so it takes no `merge` or `ignore`"
            raise Error(Reason.INVALID_ARGUMENT, f"{cause}; pass the path itself, to be read here")
        self._join(self._group, deadline)
        with self._as_errors():
            self._source = None if self.message.WhichOneof("source") else self._open(self._arguments, deadline)

    def _open(self, arguments: UpdateArguments, deadline: Deadline) -> TensorMap | TensorStream:
        """Reads the caller's source as a mapping or a stream, and joins the other ranks if it is sharded."""
        from omnictl.sources.source import Selection, TensorMap, TensorStream, adapter_map, opened

        message, source = self.message, arguments.source
        if message.HasField("lora"):
            message.lora.peft_config, source = source()
            adapter = adapter_map(source)
            self._join(_world() if adapter.collective else None, deadline)
            return adapter
        if arguments.merge:
            self._join(_group_of(source), deadline)
        if not self.leads and (source is None or isinstance(source, (str, os.PathLike))):
            return TensorMap({})

        list_tensors = functools.partial(self._listing, deadline)
        selection = Selection(message.component, arguments.merge, arguments.ignore)
        try:
            tensors = self._closing.enter_context(
                opened(source, selection, list_tensors, together=self._ranks is not None)
            )
        except Error:  # the other ranks' shards may be valid, and those ranks must hear of this failure
            self._join(_group_of(source), deadline)
            raise
        if isinstance(tensors, TensorMap):
            self._join(_world() if tensors.collective else None, deadline)
            return tensors
        list_tensors()  # an engine cannot list its tensors in the middle of a write
        if not self._ranks:
            return tensors
        again = None
        # Every rank registers each pass over the source now. A copy that finds no room uses up one pass.
        if tensors.again:
            passes = [self._ranks.in_step(tensors.again()) for _ in range(2 if self._copied else 1)]
            again = functools.partial(passes.pop, 0)
        return TensorStream(self._ranks.in_step(tensors.tensors), again)

    def _listing(self, deadline: Deadline) -> Listing:
        manifests, component = self._updater.manifests, self.message.component
        return manifests.names.get(component) or manifests.list_names(component, deadline)

    def _divide_source(self, deadline: Deadline) -> None:
        """Divides a mapping among the ranks, and fits it to the engines' vocabulary and quantisation."""
        message, source, ranks = self.message, self._source, self._ranks
        tensors: Any = source.tensors if source and source.repeatable else {}
        is_adapter = message.HasField("lora")
        configs: list[str] = []
        engine = None if is_adapter else self._updater.manifests.names.get(message.component)
        if ranks:
            from omnictl.client import agreement

            divides, configs = agreement.compare_calls(ranks, message, self._role())
        else:
            divides = bool(source and source.sharded)
        if divides and self.leads and not is_adapter:
            engine = self._listing(deadline)
        if divides or (engine and not ranks and engine.converts(tensors)):
            self._part = self._updater.divider.own_part(tensors, ranks, engine)
        if self._part and len(set(configs)) > 1:
            from omnictl.sources.adapter import joint_config

            message.lora.peft_config = joint_config(configs, self._part.names, message.component)

    def _needs_converting(self, error: Error, deadline: Deadline) -> bool:
        """Whether a refused mapping would fit once it is quantised or unpadded.

        For a plain mapping, the engines' tensors are listed only now, once they have refused it as it is.
        """
        source = self._source
        if error.reason not in (Reason.DTYPE_MISMATCH, Reason.SHAPE_MISMATCH) or self.message.HasField("lora"):
            return False
        if self._ranks or self._part or not (source and source.repeatable):
            self._updater.manifests.names.pop(self.message.component, None)  # the engines may have been replaced
            return False
        listing = self._updater.manifests.list_names(self.message.component, deadline)
        return listing.converts(source.tensors)  # type: ignore[arg-type]

    def _try_twice(self, arguments: UpdateArguments, deadline: Deadline) -> None:
        """Makes a second attempt if the first finds that a replica has changed. An update without a source gets one."""
        for last in (self._source is None, True):
            try:
                with self._as_errors():
                    return self._try(arguments, deadline, last)
            except Error as error:
                self._end_try()
                self._connections.replicas = {}
                if last or error.reason not in OUTDATED:
                    raise
            self._updater.manifests.forget()
            if self._ranks:
                self._ranks.try_again()

    def _try(self, arguments: UpdateArguments, deadline: Deadline, last: bool) -> None:
        """Makes one attempt: reaches the workers, has the manifest planned, and stages while the replicas prepare."""
        connections, message = self._connections, self.message
        absent: dict[Peer, Error] = {}
        if self.leads:
            if connections.stale() or self._needs_refresh():
                connections.refresh(deadline)
            absent = dict(connections.absent)
            self._replicas = {
                peer: [status.header.incarnation for status in statuses]
                for peer, statuses in connections.replicas.items()
            }
        manifest = self._reach(arguments, absent, deadline) if self._source or self._ranks else None
        if last and message.transfer.base_update_id:  # a replica that has changed may not hold the base of a delta
            message.transfer.base_update_id = ""
        requirements = self._plan(manifest, absent, deadline) if manifest and self.leads else None

        transaction = None
        if self.leads:
            transaction = Transaction(connections.channels(), message, self._min_replicas, absent, connections.ledger)
            self._transaction = transaction
            connections.begin(transaction)
            transaction.start_prepare(deadline)
        if self._ranks:
            requirements = self._share(self._ranks, requirements)
        transfer = self._transfer if requirements else None
        if requirements and transfer:
            with telemetry.span("transfer"):
                transfer.stage(requirements)
                if message.HasField("lora"):  # an adapter is loaded in full before the commit
                    transfer.finish()
        if self._source and self._source.originals:
            self._source.originals.check()
        if self._shared:
            self._shared.staged(self._replicas)
        if transaction:
            transaction.prepared()
            if not last and transaction.outdated():
                raise Error(Reason.MANIFEST_UNKNOWN, "a replica has changed")
        self._repeats = self._shared.prepared() if self._shared else bool(transaction and transaction.repeats)
        if transfer:
            transfer.check_unchanged(thoroughly=False)
            if self._repeats:
                self._check_repeat(transfer, read_on=False)
        elif self._repeats and self._shared and self._part:
            self._shared.whole_digests(b"")

    def _check_repeat(self, transfer: Transfer, *, read_on: bool) -> None:
        """Checks that an id which was applied before brings the same tensors.

        A long stream shows that only at its end.
        """
        if content := transfer.content(read_on=read_on):
            specs, digests = content
            self._repeats = False
            if self._shared and self.message.transfer.senders > 1:
                digests = self._shared.whole_digests(digests)
            if self._transaction:
                self._transaction.check_repeat(specs, digests)

    def _needs_refresh(self) -> bool:
        """Whether to ask for the replicas' status first.

        A stream cannot be sent twice, so the client has to know beforehand of a replica that has joined or restarted.
        """
        streams = self._source is not None and not self._source.repeatable
        return streams and (self._connections.gateway or self._updater.owner.staging.lost_a_worker())

    def _reach(self, arguments: UpdateArguments, absent: dict[Peer, Error], deadline: Deadline) -> Manifest | None:
        """Links to the workers, and starts the transfer. Replicas that cannot be reached are added to `absent`."""
        message, source, ranks = self.message, self._source, self._ranks
        # The buckets that a stream staged in its first try are still where its workers can read them.
        resumes = self._started is not None and self._transfer is not None and not self._transfer.repeatable
        if source:
            message.transfer.CopyFrom(pb.Transfer(transfer_id=uuid.uuid4().hex))
        destinations = self._workers(absent) if source and self.leads else []
        if ranks:
            from omnictl.client import agreement

            senders = self._part.senders if self._part else ()
            destinations = agreement.assign_workers(ranks, message, self._role(), senders, destinations)
        manifest, unreached = None, {}
        if source and (self.leads or destinations or resumes):
            owner = self._updater.owner
            if self._transfer is None:
                owner.staging.configure(arguments.max_staging_bytes, arguments.progress, self._awaiting, deadline)
                self._closing.callback(owner.staging.end_update, release=self._updater.colocated)
                self._transfer = owner.transfer(
                    self._part.shards if self._part else source,
                    message,
                    delta=arguments.delta,
                    side_by_side=self._updater.colocated,
                    resident=self._updater.resident and not self._copied,
                )
                self._closing.callback(self._transfer.close)
            if not resumes:
                self._destinations = destinations
                self._unreached = owner.staging.reach(
                    destinations, arguments.transport, self._transfer.device, message.transfer.senders or 1
                )
            unreached = self._unreached
            self._leave_out(unreached, absent)
            owner.staging.begin(message.transfer.transfer_id)
            manifest = self._transfer.start()
            if not resumes:
                statuses = (status for statuses in self._connections.replicas.values() for status in statuses)
                self._started = [status.header.incarnation for status in statuses if status.started]
        if ranks:
            unreached = agreement.all_unreached(ranks, unreached)
            self._leave_out(unreached, absent)
        if source and self.leads:
            message.transfer.incarnations.extend(replica for replica in self._started or () if replica not in unreached)
        return manifest

    def _workers(self, absent: Mapping[Peer, Error]) -> list[Destination]:
        from omnictl.transport.link import Destination

        self._require_enough(absent)
        statuses = [status for statuses in self._connections.replicas.values() for status in statuses]
        return [Destination(status.header, worker) for status in statuses for worker in status.workers]

    def _leave_out(self, unreached: Mapping[str, Error], absent: dict[Peer, Error]) -> None:
        """Adds to `absent` the peers whose replicas cannot be reached, and raises if too few are left."""
        if not (unreached and self.leads):
            return
        for peer, replicas in self._replicas.items():
            errors = [unreached[replica] for replica in replicas if replica in unreached]
            if errors and (len(errors) == len(replicas) or not self._min_replicas):
                absent[peer] = errors[0]
        self._require_enough(absent)

    def _plan(self, manifest: Manifest, absent: dict[Peer, Error], deadline: Deadline) -> Requirements:
        """Asks what the replicas require, and adds those that refuse the manifest to `absent`.

        An adapter is not planned, since its tensors are named as they arrive.
        """
        from omnictl.owner.base import Requirements

        manifests, message = self._updater.manifests, self.message
        if message.HasField("lora"):
            return Requirements()
        accepted, requirements = manifests.accepted.get(manifest.fingerprint, (frozenset(), None))
        if requirements is None or not accepted.issuperset(message.transfer.incarnations):
            peers = [peer for peer in self._replicas if peer not in absent]
            requirements, refusals = manifests.plan(manifest, message, peers, self._min_replicas, deadline)
            absent |= refusals
            self._require_enough(absent)
        message.transfer.manifest_fingerprint = requirements.fingerprint
        return requirements

    def _require_enough(self, absent: Mapping[Peer, Error]) -> None:
        count = sum(len(replicas) for peer, replicas in self._replicas.items() if peer not in absent)
        require_enough(count, self._min_replicas, list(absent.values()))

    def _awaiting(self) -> set[str]:
        """Returns the replicas that still want tensors. Before the transaction has begun, that is all of them."""
        if transaction := self._shared or self._transaction:
            return transaction.awaiting(self._replicas)
        if self._ranks:
            self._ranks.check()
        return {destination.replica.incarnation for destination in self._destinations}

    def _end_try(self) -> None:
        transaction = self._transaction
        self._shared = None
        try:
            if self._transfer:
                self._updater.owner.staging.end()
        finally:
            if transaction:
                try:
                    transaction.abort()
                finally:
                    self._connections.end(transaction)
                    self._transaction = None

    @contextlib.contextmanager
    def _as_errors(self) -> Iterator[None]:
        """Turns every failure into an `Error`, and into the same one on every rank of a trainer."""
        try:
            yield
        except BaseException as exception:
            error = as_error(exception, Reason.TRANSFER_FAILED)
            if self._ranks:
                error = self._ranks.fail(error)
            if error is exception or not isinstance(exception, Exception):
                raise
            raise error from exception

    # In a trainer of several ranks

    def _join(self, group: Any, deadline: Deadline) -> None:
        if group is not None and self._ranks is None:
            from omnictl.client.ranks import Ranks

            self._ranks = Ranks(group, deadline)
            self._closing.callback(self._ranks.leave)
            self.leads = not self._ranks.rank
            self._set_deadline(deadline)

    def _set_deadline(self, deadline: Deadline) -> None:
        if self._transfer:
            self._updater.owner.staging.deadline = deadline
        if self._ranks:
            from omnictl.client.agreement import GRACE_SECONDS

            self._ranks.deadline = deadline if self.leads else Deadline(deadline.left() + GRACE_SECONDS)

    def _role(self) -> str:
        from omnictl.client import agreement

        source = self._source
        if source is None or not source.tensors:
            return agreement.NOTHING
        if not source.repeatable:
            return agreement.OWN_STREAM if self._updater.colocated else agreement.STREAM
        return agreement.MAPPING

    def _share(self, ranks: Ranks, requirements: Requirements | None) -> Requirements:
        from omnictl.client import agreement
        from omnictl.owner.base import Requirements

        transfer = self._transfer
        requirements, casts = agreement.share_requirements(
            ranks, self.message, requirements or Requirements(), bool(transfer and transfer.casts)
        )
        if transfer:
            transfer.casts = casts
        self._shared = agreement.SharedTransaction(ranks, self.message, self._transaction)
        return requirements


def _group_of(source: Any) -> Any:
    """Returns the default group for a sharded source, which only all ranks together can send, and else None."""
    from omnictl.sources.source import is_collective

    return _world() if is_collective(source) else None


def _world() -> Any:
    return sys.modules["torch.distributed"].group.WORLD
