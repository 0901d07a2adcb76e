"""A rank whose tensors hold the id of the update that wrote them. It keeps the real worker's protocol."""

import numpy as np

from omnictl.errors import Error, Reason, to_failure
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.v1.engine_service_pb2 import GetStatusResponse, ReplicaStatus, WorkerStatus
from omnictl.v1.types_pb2 import DTYPE_FLOAT32, Header, RankId, TensorSpec
from tests.simulation.kernel import Lane, Process, require

NAMES = ("a", "b", "c")
START = "start"


def specs(names):
    return [TensorSpec(name=name, dtype=DTYPE_FLOAT32, shape=[1]) for name in names]


def _share(names):
    ones = np.ones(len(names), "<u8").tobytes()
    missing = [name for name in NAMES if name not in names]
    return pb.Share(elements=ones, parts=ones, dtypes=[DTYPE_FLOAT32] * len(names), missing=missing)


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
        self.staged = None
        self._kept = None
        self._dropped = 0
        self._outcome = pb.Outcome()
        self._waiters = []

    def answer(self, method, request, deadline):
        return getattr(self, method)(request, deadline)

    def GetStatus(self, _request, _deadline):
        return self.probe_reply

    def Stage(self, request, deadline):
        if self.staged is None or self.staged.key < request.key:
            self._drop(request.key - 1)
            if request.key > self._dropped:
                self.staged = request
        self._using(request.key)
        self.kernel.block(self.kernel.random.random() * 0.02)
        sender = self.world.senders.get(request.update.transfer.transfer_id)
        while sender and sender.frozen and deadline.left() and request.key > self._dropped:
            self.kernel.block(deadline.left(0.5) + 1e-9)
        try:
            self._using(request.key)
            deadline.check("the sender's tensors")
            self.world.maybe_fail(Reason.NOT_FINITE)
        except Error:
            self._drop(request.key)
            raise
        return pb.StageResponse()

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
        names = [it.name for it in command.plan.tensors]
        if command.plan.key:
            names = self.world.contents[self._using(command.plan.key).update_id]
            outcome.share.tensors.extend(specs(names))
        outcome.share.MergeFrom(_share(names))

    def _write(self, command, outcome):
        key, written = command.write.key, outcome.written
        try:
            update = self._using(key)
            names = self.world.contents[update.update_id]
            self.replica.writing(update)
            if update.previous:
                written.touched = True
                return self._restore()
            self._kept = (key, dict(self.weights)) if update.keep_previous else None
            for name in names:
                self.kernel.block(self.world.duration())
                self._using(key)
                self.world.maybe_fail(Reason.WRITE_FAILED)
                written.touched = True
                self.weights[name] = update.update_id
                self.replica.changed()
            written.digests = written.expected = bytes(8 * len(names))
        finally:
            self._drop(key)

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
            update = self._using(command.load_lora.key)
            self.kernel.block(self.world.duration())
            self.world.maybe_fail(Reason.BAD_ADAPTER)
            self.adapters[command.load_lora.id] = update.update_id
        finally:
            self._drop(command.load_lora.key)

    def _unload_lora(self, command, _outcome):
        users = [it for it in self.replica.running if it.adapter_id == command.unload_lora]
        require(not users, "7: an adapter lives until its last request ends", self.process.name)
        self.adapters.pop(command.unload_lora, None)

    def _using(self, key):
        if self.staged is None or self.staged.key != key:
            raise Error(Reason.ABORTED, "the update was aborted, or its lease lapsed")
        sender = self.world.senders.get(self.staged.update.transfer.transfer_id)
        if sender and sender.dead:
            raise Error(Reason.TRANSFER_FAILED, "the sender has died")
        return self.staged.update

    def _drop(self, key):
        self._dropped = max(self._dropped, key)
        if self.staged and self.staged.key <= self._dropped:
            self.staged = None
