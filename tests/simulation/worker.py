"""A rank whose tensors hold the number of the content that was written to them. It keeps the real worker's protocol."""

from typing import NamedTuple

import numpy as np

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, to_failure
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.v1.engine_service_pb2 import GetStatusResponse, ReplicaStatus, WorkerStatus
from omnictl.v1.types_pb2 import DTYPE_FLOAT32, Header, RankId, TensorSpec
from tests.simulation.kernel import Lane, Process, require

NAMES = ("a", "b", "c")
START, DISCARDED = 0, -1


class Content(NamedTuple):
    """What an update brings. An adapter and a rollback have no names."""

    number: int
    names: tuple = ()

    def digests(self):
        return np.full(len(self.names), self.number, "<u8").tobytes()


class Transfer:
    """A sender's tensors. A stream has one slot, which every awaited worker must have read before the next comes."""

    def __init__(self, process, content, streamed, base=None):
        self.process, self.content, self.base = process, content, base
        self.sent = 1 if streamed else len(content.names)
        #: How many tensors each worker has read.
        self.read = {}
        self.ended = False
        self.waiters = []


def specs(names):
    return [TensorSpec(name=name, dtype=DTYPE_FLOAT32, shape=[1]) for name in names]


def _rank_manifest(names):
    ones = np.ones(len(names), "<u8").tobytes()
    missing = [name for name in NAMES if name not in names]
    return pb.RankManifest(elements=ones, parts=ones, dtypes=[DTYPE_FLOAT32] * len(names), missing=missing)


class Worker:
    def __init__(self, world, replica, rank):
        self.world, self.kernel, self.replica = world, world.kernel, replica
        self.process = Process(f"{replica.process.name}.{rank}")
        self.rank = RankId(rank=rank)
        self.status = WorkerStatus(rank=self.rank, address=self.process.name, incarnation="first", alive=True)
        self.probe_reply = GetStatusResponse(replicas=[ReplicaStatus(header=Header(incarnation="first"))])
        self.lane = Lane(self.kernel, self.process)
        self.weights = dict.fromkeys(NAMES, START)
        self.adapters = {}
        #: By key, each update with its content.
        self.staged = {}
        self._kept = None
        self._dropped = set()
        self._outcome = pb.Outcome()
        self._waiters = []

    def answer(self, method, request, deadline):
        return getattr(self, method)(request, deadline)

    def GetStatus(self, _request, _deadline):
        return self.probe_reply

    def Stage(self, request, deadline):
        names = {key: {update.lora.name, request.update.lora.name} for key, (update, _) in self.staged.items()}
        rivals = [key for key, both in names.items() if key != request.key and ("" in both or len(both) == 1)]
        for key in rivals:
            self._drop(min(key, request.key))
        if request.key not in self._dropped:
            self.staged.setdefault(request.key, (request.update, self.world.content_of(request.update)))
        _, content = self._using(request.key)
        self.kernel.block(self.kernel.random.random() * 0.02)
        transfer = self.world.transfers.get(request.update.transfer.transfer_id)
        while transfer and transfer.process.frozen and deadline.left() and request.key in self.staged:
            self.kernel.block(deadline.left(0.5) + 1e-9)
        try:
            self._using(request.key)
            deadline.check("the sender's tensors")
            self.world.maybe_fail(Reason.NOT_FINITE)
            if request.update.HasField("lora") and request.update.digest not in (0, content.number):
                raise Error(Reason.DIGEST_MISMATCH, "the files have changed")
        except Error:
            self._drop(request.key)
            raise
        known = request.update.path or request.update.HasField("lora")
        return pb.StageResponse(digest=content.number if known else 0)

    def Drop(self, request, _deadline):
        self._drop(request.key)
        return pb.DropResponse()

    def Collect(self, request, _deadline):
        self.kernel.wait_for(lambda: self._outcome.command >= request.command, self._waiters)
        if self._outcome.command != request.command:
            raise Error(Reason.WORKER_LOST, "the worker did not run the command")
        return pb.CollectResponse(outcome=self._outcome)

    def execute(self, command):
        outcome = pb.Outcome(rank=self.rank, command=command.id)
        try:
            getattr(self, f"_{command.WhichOneof('kind')}")(command, outcome)
        except Error as error:
            outcome.failure.CopyFrom(to_failure(error))
        self._outcome = outcome
        self.kernel.wake(self._waiters)
        return outcome.SerializeToString()

    def _plan(self, command, outcome):
        names = [spec.name for spec in command.plan.tensors]
        if command.plan.key:
            names = self._using(command.plan.key)[1].names
            outcome.manifest.tensors.extend(specs(names))
        outcome.manifest.MergeFrom(_rank_manifest(names))

    def _write(self, command, outcome):
        key, written = command.write.key, outcome.written
        try:
            update, content = self._using(key)
            transfer, deadline = self.world.transfers.get(update.transfer.transfer_id), Deadline(command.write.seconds)
            self.replica.writing(update, content)
            if update.previous:
                written.touched = True
                return self._restore()
            if update.transfer.base_update_id:
                held = {self.weights[name] for name in content.names}
                require(held == {transfer.base}, "1: a delta lands only on its base", self.process.name, held)
            self._kept = (key, dict(self.weights)) if update.keep_previous else None
            for index, name in enumerate(content.names):
                while transfer and transfer.sent <= index:
                    self._using(key)
                    deadline.check("the sender's tensors")
                    self.kernel.block(deadline.left(2.0) + 1e-9, transfer.waiters)
                self.kernel.block(self.world.duration())
                self._using(key)
                self.world.maybe_fail(Reason.WRITE_FAILED)
                written.touched = True
                self.weights[name] = content.number
                self.replica.changed()
                if transfer:
                    transfer.read[self] = index + 1
                    self.kernel.wake(transfer.waiters)
            written.digests = content.digests()
            written.expected = b"" if update.path else written.digests
        finally:
            self._drop(key)

    def _describe(self, _command, _outcome):
        self.kernel.block(3)

    def _undo(self, command, _outcome):
        if self._kept and self._kept[0] == command.undo.key:
            self._restore()

    def _restore(self):
        if self._kept is None:
            raise Error(Reason.WRONG_STATE, "this worker has kept no weights")
        (_, weights), self._kept = self._kept, None
        self.kernel.block(self.world.duration())
        self.world.maybe_fail(Reason.WRITE_FAILED)
        self.weights = weights
        self.replica.changed()

    def _load_lora(self, command, outcome):
        try:
            _, content = self._using(command.load_lora.key)
            self.kernel.block(self.world.duration())
            self.world.maybe_fail(Reason.BAD_ADAPTER)
            self.adapters[command.load_lora.id] = content.number
        finally:
            self._drop(command.load_lora.key)

    def _unload_lora(self, command, _outcome):
        users = [request for request in self.replica.running if request.adapter_id == command.unload_lora]
        require(not users, "7: an adapter lives until its last request ends", self.process.name)
        self.adapters.pop(command.unload_lora, None)

    def _using(self, key):
        if key not in self.staged:
            raise Error(Reason.ABORTED, "the update was aborted, or its lease lapsed")
        transfer = self.world.transfers.get(self.staged[key][0].transfer.transfer_id)
        if transfer and (transfer.process.dead or transfer.ended):
            raise Error(Reason.TRANSFER_FAILED, "the sender has died, or taken its memory back")
        return self.staged[key]

    def _drop(self, key):
        self._dropped.add(key)
        self.staged.pop(key, None)
