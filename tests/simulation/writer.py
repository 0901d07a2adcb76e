"""A trainer. It drives the real `Connections` and `Transaction` as the client does, and checks what it is told."""

import contextlib

from omnictl import manifest as manifests
from omnictl.client.connections import Connections
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.fanout import call_each
from omnictl.transaction import OUTDATED, Transaction, require_enough, share_of
from omnictl.v1 import weight_service_pb2 as pb
from tests.simulation.kernel import Process, require
from tests.simulation.oracle import ADAPTER
from tests.simulation.worker import NAMES, Transfer, specs

#: What winding up may add to a call's timeout.
_WIND_UP = 30.0
PARTS = (NAMES, NAMES[:1], NAMES[1:])
_SPECS = {names: specs(names) for names in PARTS}
_FINGERPRINTS = {names: manifests.fingerprint(tensors, "") for names, tensors in _SPECS.items()}


class Writer:
    """One of the fleet's own, or with `direct` someone who calls one replica."""

    def __init__(self, world, name, direct=None, adapter=ADAPTER, beside=None):
        """With `beside`, it is another thread on that writer's connection."""
        self.world, self.kernel, self.direct = world, world.kernel, direct
        self.name, self.adapter, self._beside = name, adapter, beside
        self.process = beside.process if beside else Process(name)
        self.connections = self.transaction = self.error = None
        self.done = False
        self._planned = set()
        self._count = 0
        #: For each manifest, the id and the content of the last success: the base of a delta.
        self._bases = {}
        self._succeeded = set()

    def start(self, story, *args, delay=0.0):
        def run():
            if self._beside:
                self.connections = self._beside.connections.sibling()
            else:
                self.connections = Connections([self.direct] if self.direct else self.world.addresses, "", None)
            if not (self.direct or self._beside):
                self.world.oracle.watched(self.connections.ledger, lambda: not self._bases)
            story(*args)
            self.done = True

        self.kernel.spawn(self.process, run, delay=delay)
        return self

    def train(self, updates):
        kinds = [NAMES, NAMES, NAMES, *PARTS, "lora", "lora", "previous", "remove"]
        whats = self.kernel.random.choices(kinds, k=updates)
        if updates > 2 and self.kernel.chance(0.3):  # the second overwrites some of the base of the third's delta
            whats[:3] = NAMES, NAMES[:1], NAMES
        self._train(whats)

    def train_adapter(self, updates):
        """Other writers do the same with other adapters meanwhile."""
        whats = self.kernel.random.choices(["lora", "lora", "previous lora", "remove"], k=updates - 1)
        if updates > 2 and self.kernel.chance(0.8):
            whats = ["lora", "previous lora"]
        self._train(["lora", *whats], reuses_ids=False)

    def train_adapter_in_good_weather(self, updates):
        for _ in range(updates):
            self.kernel.block(self.kernel.random.random() * 0.02)
            started, statuses = self.kernel.now, self.send(*self.describe("lora"), seconds=60)
            if self.adapter != ADAPTER:  # whose requests may never end
                prompt = statuses and self.kernel.now < started + 5
                require(prompt, "7: adapters do not refuse or drain each other", self.adapter, self.error)

    def _train(self, whats, reuses_ids=True):
        random, chance = self.kernel.random, self.kernel.chance
        for what in whats:
            self.kernel.block(random.random() * 0.3)
            if what == "remove":
                self.remove()
                continue
            update, content = self.describe(what)
            update.in_flight = random.choice([1, 1, 1, 2, 3])
            if chance(0.2):
                update.grace_seconds = random.choice([0, 2])
            if chance(0.15):
                update.version, update.rewind = random.randrange(5), chance(0.3)
            if reuses_ids and self.world.ids and chance(0.1):
                update.update_id = random.choice(self.world.ids)
                self.world.seen["reused id"] += 1
            self.world.ids.append(update.update_id)
            min_replicas, seconds = random.choice([0, 0, 1, 2]), random.choice([0.05, 5, 40, 40, 40])
            while True:  # a trainer that is unsure of the outcome sends the same update again
                succeeded = self.send(update, content, min_replicas, seconds, gives_up=chance(0.05))
                if not chance(0.1 if succeeded else 0.4):
                    break
                self.kernel.block(random.random() ** 3 * 20)

    def train_in_order(self, whats, min_replicas=0):
        """Sends these one straight after the other."""
        for what in whats:
            if what == "remove":
                self.remove()
            else:
                self.send(*self.describe(what, files=False), min_replicas)

    def train_plainly(self):
        self.send(*self.describe(NAMES), min_replicas=1)

    def train_in_good_weather(self, updates):
        """Nothing fails but requests that take long, and the writer before this one. So more can be promised."""
        random, world = self.kernel.random, self.world
        replicas = list(world.replicas.values())
        for _ in range(updates):
            self.kernel.block(random.random() * 0.3)
            settled = not any(replica.state.active or replica.busy for replica in replicas) and len(world.writers) == 1
            before = [(replica.ready, replica.contents()) for replica in replicas]
            if settled and self.kernel.chance(0.2):
                self._verify_hastily(replicas[0])
            update, content = self.describe(random.choice([NAMES, NAMES, NAMES[:1], "lora"]), files=False)
            min_replicas = random.choice([0, len(replicas) - 1])
            statuses = self.send(update, content, min_replicas, 60)
            if statuses and min_replicas and sum(replica.stuck for replica in replicas) == 1:
                pause = max(status.pause_seconds for status in statuses)
                # The grace is 10 s, and a hasty verify may still be keeping the engine busy before it.
                require(pause < 15, "4: a request that does not end holds the others only for the grace", pause)
            if not statuses:
                require(self.error.reason != Reason.BUSY, "5: a writer waits for a dead writer's lease", self.error)
                after = [(replica.ready, replica.contents()) for replica in replicas]
                require(not settled or after == before, "4: a failed drain leaves every replica as it was", after)
                world.seen["failed drain"] += 1

    def meddle(self):
        self.world.meddled = True
        self.world.seen["direct change"] += 1
        what = self.kernel.random.choice([NAMES, NAMES[:1], "lora", "remove"])
        self.remove() if what == "remove" else self.send(*self.describe(what))

    def describe(self, what, files=True):
        self._count += 1
        update = pb.Update(update_id=f"{self.name}.{self._count}")
        content = self.world.new_content(what if what in PARTS else ())
        if what in ("previous", "previous lora"):
            update.previous = True
        elif files and self.kernel.chance(0.25):
            update.path = "latest" if what == NAMES and self.kernel.chance(0.3) and not self.direct else str(content)
        if what in ("lora", "previous lora"):
            update.lora.name, update.keep_previous = self.adapter, self.kernel.chance(0.8)
        elif what in PARTS:
            update.partial, update.keep_previous = what != NAMES, self.kernel.chance(0.4)
        return update, content

    def remove(self):
        self.kernel.note(self.process.name, "removes the adapter")
        if not self.direct:
            self.world.oracle.removing(self.adapter)
        with contextlib.suppress(Error):
            self.connections.remove_adapter(self.adapter, Deadline(20))
            if not self.direct:
                self.world.oracle.removed(self.adapter)

    def send(self, update, content, min_replicas=0, seconds=40, gives_up=False):
        """The statuses, if it succeeds. Like the client, it tries once more if a replica is not as it knew it."""
        self.kernel.note(self.process.name, "sends", update, content, f"{min_replicas=} {seconds=}")
        started, deadline, statuses = self.kernel.now, Deadline(seconds), None
        if update.path:
            self.world.save(update.path, content)
        for last in (False, True):
            try:
                statuses = self._try(update, content, min_replicas, deadline, gives_up, last)
                break
            except Error as error:
                self.error, self.connections.replicas = error, {}
                if error.reason not in OUTDATED:
                    break
                self._planned.clear()
        self.kernel.note(self.process.name, *(["succeeds"] if statuses else ["fails", self.error]))
        if self.process not in self.world.were_frozen:
            took = self.kernel.now - started
            require(took <= seconds + 2 * _WIND_UP, "5: a call ends in time", took)
        return statuses

    def _verify_hastily(self, replica):
        was_ready = replica.ready
        with contextlib.suppress(Error):
            list(replica.answer("DescribeWeights", pb.DescribeWeightsRequest(digests=True), Deadline(1)))
        require(replica.ready >= was_ready, "5: only a write puts weights in doubt", replica.state.not_ready())

    def _try(self, update, content, min_replicas, deadline, gives_up, last):
        connections, world = self.connections, self.world
        if connections.stale():
            connections.refresh(deadline)
        absent, transfer = dict(connections.absent), None
        behind = {
            peer: [status.header.incarnation for status in statuses] for peer, statuses in connections.replicas.items()
        }
        require_enough(sum(map(len, behind.values())), min_replicas, list(absent.values()))
        message = pb.Update()
        message.CopyFrom(update)
        if not (update.path or update.previous):
            transfer = self._offer(message, content, last)
            absent |= self._plan(message, content, behind, min_replicas, deadline)
        transaction = Transaction(connections.channels(), message, min_replicas, absent, connections.ledger)
        connections.begin(transaction)
        self.transaction = transaction
        try:
            transaction.start_prepare(deadline)
            transaction.prepared()
            if not last and transaction.outdated():
                raise Error(Reason.MANIFEST_UNKNOWN, "a replica has changed")
            if gives_up:
                return None
            require(min_replicas or not transaction.errors, "4: one failed prepare aborts all", update.update_id)
            if transaction.repeats:
                transaction.check_repeat(_SPECS[content.names], content.digests())
            world.committing(message, content, self.direct)
            transaction.start_commit(deadline)
            if transfer:
                self._stream(transfer, transaction, behind, deadline)
            statuses = transaction.committed()
        finally:
            if transfer:
                transfer.ended = True
                self.kernel.wake(transfer.waiters)
            transaction.abort()
            connections.end(transaction)
            self.transaction = None
            for peer, error in transaction.errors.items():
                require(error.message.startswith(peer.name), "5: an error names its peer", error)
        self._check_success(transaction, content, statuses, min_replicas)
        return statuses

    def _offer(self, update, content, last):
        chance, transfers = self.kernel.chance, self.world.transfers
        update.transfer.transfer_id = str(len(transfers))
        transfer = Transfer(self.process, content, streamed=bool(content.names) and chance(0.35))
        if content.names in self._bases and not last and chance(0.4):
            update.transfer.base_update_id, transfer.base = self._bases[content.names]
        transfers[update.transfer.transfer_id] = transfer
        return transfer

    def _plan(self, update, content, behind, min_replicas, deadline):
        update.transfer.incarnations.extend(name for names in behind.values() for name in names if name)
        if not (names := content.names):
            return {}
        update.transfer.manifest_fingerprint = _FINGERPRINTS[names]
        if all((incarnation, names) in self._planned for incarnation in update.transfer.incarnations):
            return {}
        share = share_of(min_replicas, self.connections.channels())
        request = pb.PlanUpdateRequest(tensors=_SPECS[names], partial=True, min_replicas=share)
        replies, errors = call_each(behind, "PlanUpdate", request, deadline)
        self._planned |= {(plan.header.incarnation, names) for reply in replies.values() for plan in reply.replicas}
        return errors

    def _stream(self, transfer, transaction, behind, deadline):
        while transfer.sent < len(transfer.content.names):
            workers = [
                worker for name in transaction.awaiting(behind) for worker in self.world.incarnations[name].ranks
            ]
            if all(transfer.read.get(worker, 0) >= transfer.sent or worker.process.dead for worker in workers):
                transfer.sent += 1
                self.world.seen["streamed tensor"] += 1
                self.kernel.wake(transfer.waiters)
            else:
                deadline.check("the workers to read")
                self.kernel.block(deadline.left(1.0) + 1e-9, transfer.waiters)

    def _check_success(self, transaction, content, statuses, min_replicas):
        world, update = self.world, transaction.update
        wanted = 1 if self.direct else min_replicas or len(world.replicas)
        require(len(statuses) >= wanted or world.gateway_was_lost, "4: enough replicas took it", update.update_id)
        versions = {status.version for status in statuses}
        require(len(versions) == 1 or world.confused, "6: an update has one version", update.update_id, versions)
        repeated, replicas = (
            content in self._succeeded,
            [world.incarnations[status.header.incarnation] for status in statuses],
        )
        if not (update.previous or update.path == "latest"):
            for replica in replicas:
                applied = replica.adapters_applied if update.HasField("lora") else replica.applied
                require(content.number in applied, "1: success means applied", replica.address, update.update_id)
        self._succeeded.add(content)
        world.seen["adapter rollback"] += update.previous and update.HasField("lora")
        if content.names and not update.path:
            self._bases[content.names] = update.update_id, content.number
        if not self.direct:
            world.oracle.succeeded(update, content, statuses[0].version, replicas, repeated)
            self._check_dropped(transaction, content, repeated)

    def _check_dropped(self, transaction, content, repeated):
        """Those that have answered the writer's notice."""
        world = self.world
        if world.gateway or repeated or world.confused or world.meddled or not content.names:
            return
        for peer in transaction.errors.keys() - transaction.missed.keys():
            replica = world.replicas[peer.address]
            if replica.state.record.stamp.run and transaction.update.path != "latest":
                has_it = content.number in replica.applied
                require(has_it or not replica.ready, "4: a dropped replica is not ready once reached", replica.address)
