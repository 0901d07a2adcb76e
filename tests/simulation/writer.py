"""A trainer. It drives the real `Transaction` as the client does, and checks the guarantees from above."""

import contextlib

from omnictl import manifest as manifests
from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.fanout import call_each
from omnictl.transaction import LEASE_SECONDS, Transaction
from omnictl.v1 import weight_service_pb2 as pb
from tests.simulation.kernel import Process, require
from tests.simulation.network import Peer
from tests.simulation.worker import NAMES, specs

#: What winding up may add to a call's timeout.
_GRACE = 25.0
_PLANS = {names: pb.PlanUpdateRequest(tensors=specs(names), partial=True) for names in (NAMES, NAMES[:1], NAMES[1:])}


class Writer:
    def __init__(self, world, name):
        self.world, self.kernel = world, world.kernel
        self.process = Process(name)
        self.peers = [Peer(world.network, self.process, address) for address in world.replicas]
        self.done = False
        self.transaction = None
        self.missed = []
        self._planned = set()
        self._count = 0
        self.kernel.spawn(self.process, self._keep_up)

    def train(self, updates):
        random, chance = self.kernel.random, self.kernel.chance
        for _ in range(updates):
            self.kernel.block(random.random() * 0.3)
            update = self.describe(random.choice([NAMES, NAMES, NAMES[:1], NAMES[1:], "lora", "previous"]))
            update.in_flight = random.choice([1, 1, 2, 3])
            if chance(0.15):
                update.version, update.rewind = random.randrange(1, 5), chance(0.3)
            min_replicas, seconds = random.choice([0, 0, 1, 2]), random.choice([0.05, 5, 40, 40, 40])
            while True:  # a trainer that is unsure of the outcome sends the same update again
                succeeded = self.send(update, min_replicas, seconds, gives_up=chance(0.05))
                if not chance(0.1 if succeeded else 0.4):
                    break
                self.kernel.block(random.random() ** 3 * 20)
        self.done = True

    def train_plainly(self):
        self.send(self.describe(NAMES), min_replicas=1)
        self.done = True

    def describe(self, what):
        self._count += 1
        update = pb.Update(update_id=f"{self.process.name}.{self._count}")
        self.world.contents[update.update_id] = what if what in _PLANS else ()
        if what == "previous":
            update.previous = True
        elif self.kernel.chance(0.25):
            update.path = "checkpoint"
        else:
            update.transfer.transfer_id = self.process.name
            self.world.senders[self.process.name] = self.process
        if what == "lora":
            update.lora.name = "policy"
        elif what in _PLANS:
            update.partial, update.keep_previous = what != NAMES, self.kernel.chance(0.4)
        return update

    def send(self, update, min_replicas=0, seconds=40, gives_up=False):
        self.kernel.note(self.process.name, "sends", str(update).replace("\n", " "), f"{min_replicas=}")
        started, deadline = self.kernel.now, Deadline(seconds)
        absent = self._tell_missed(deadline) | self._plan(update, deadline)
        transaction = self.transaction = Transaction(self.peers, update, min_replicas, absent)
        statuses, before = None, {it: (it.state.header.version, it.latest) for it in self.world.replicas.values()}
        with contextlib.suppress(Error):
            transaction.start_prepare(deadline)
            transaction.prepared()
            if not gives_up:
                require(min_replicas or not transaction.errors, "4: one failed prepare aborts all", update.update_id)
                self.world.committed.add(update.update_id)
                transaction.start_commit(deadline)
                statuses = transaction.committed()
        transaction.abort()
        self.transaction = None
        self.missed += transaction.missed.items()
        self.kernel.note(self.process.name, "succeeds" if statuses else "fails", *transaction.errors.values())
        if self.process not in self.world.were_frozen:
            require(self.kernel.now - started <= seconds + _GRACE, "5: a call ends in time", self.kernel.now - started)
        for peer, error in transaction.errors.items():
            require(error.message.startswith(peer.name), "5: an error names its peer", error)
        if told := [it for it in self.peers if it not in transaction.statuses and it not in transaction.missed]:
            self._check_dropped(update, statuses, told, before)
        if statuses:
            self._check_success(update, statuses, min_replicas)
        return bool(statuses)

    def _check_success(self, update, statuses, min_replicas):
        require(len(statuses) >= (min_replicas or len(self.peers)), "4: enough replicas took it", update.update_id)
        versions = {status.version for status in statuses}
        require(len(versions) == 1, "6: an update has one version", update.update_id, versions)
        for status in statuses:
            replica = self.world.incarnations[status.header.incarnation]
            if not update.HasField("lora"):
                applied = replica.applied.get(update.update_id)
                require(applied == status.version, "1: success means applied", replica.address, update.update_id)

    def _check_dropped(self, update, statuses, told, before):
        for replica in (
            (self.world.replicas[peer.address] for peer in told) if statuses and not update.lora.name else ()
        ):
            version = replica.state.header.version
            left_behind = before.get(replica) == (version, replica.latest) and version <= statuses[0].version
            if left_behind and update.update_id not in replica.applied:
                require(not replica.ready, "4: a dropped replica is not ready once reached", replica.address)

    def _plan(self, update, deadline):
        if not update.HasField("transfer"):
            return {}
        now = {peer: self.world.replicas[peer.address].state.header.incarnation for peer in self.peers}
        update.transfer.incarnations[:] = now.values()
        if not (names := self.world.contents[update.update_id]):
            return {}
        update.transfer.manifest_fingerprint = manifests.fingerprint(_PLANS[names].tensors, "")
        due = [peer for peer in self.peers if (now[peer], names) not in self._planned]
        replies, errors = call_each(due, "PlanUpdate", _PLANS[names], deadline)
        self._planned |= {(reply.replicas[0].header.incarnation, names) for reply in replies.values()}
        return errors

    def _tell_missed(self, deadline):
        untold = {}
        for peer, request in list(self.missed):
            untold |= (errors := call_each([peer], "AbortUpdate", request, deadline)[1])
            if not errors and (peer, request) in self.missed:
                self.missed.remove((peer, request))
        return untold

    def _keep_up(self):
        while not self.done or self.missed:
            self.kernel.block(LEASE_SECONDS / 5)
            if self.transaction:
                self.transaction.renew()
            elif self.missed:
                self.kernel.spawn(self.process, self._tell_missed, Deadline(2))
