"""The fleet, the writers and the network of one schedule, and what is known of all that has happened to them."""

import collections
import itertools

from omnictl.errors import Error
from tests.simulation.gateway import ADDRESS
from tests.simulation.kernel import Condition, Kernel, require
from tests.simulation.network import Network
from tests.simulation.oracle import ADAPTER, ADAPTERS, Oracle
from tests.simulation.replica import Replica
from tests.simulation.worker import DISCARDED, START, Content
from tests.simulation.writer import Writer

#: A seed that is a multiple of this has a long schedule. The others have one or two calls, and at most one fault.
LONG = 10


class World:
    def __init__(self, seed, log=None):
        self.kernel = Condition.kernel = Kernel(seed, log)
        self.short = bool(seed % LONG)
        self.network = Network(self.kernel)
        self.oracle = Oracle(self)
        #: What each transfer id and each path brings, and every update id that has been used.
        self.transfers, self.files, self.ids = {}, {}, []
        #: The contents whose writers went on to commit.
        self.committed = {START, DISCARDED}
        self.were_frozen = set()
        #: Whether someone has changed one replica directly, or brought one from another run.
        self.meddled = False
        #: Whether nobody can know the fleet's last update: two writers ran at once, or a new keeper could not learn it.
        self.confused = False
        self.gateway_was_lost = False
        self.stormy = True
        #: What happened, so that the tests can tell that the schedules reach it.
        self.seen = collections.Counter()
        self.replicas, self.incarnations, self.writers, self.outsiders = {}, {}, [], []
        self.gateway = None
        self.failure_rate = self.slowness = self.long_requests = 0.0
        self._numbers = itertools.count(1)
        self._rollbacks = {}
        self.good_weather = self.side_by_side = False
        for number in range(self.kernel.random.choice([1, 2, 2] if self.short else [1, 2, 2, 2, 2, 3])):
            self.start_replica(f"r{number}:1")

    @property
    def addresses(self):
        return [ADDRESS] if self.gateway else list(self.replicas)

    def start_replica(self, address, seconds=0.0):
        incarnation = f"{address}#{len(self.incarnations)}"
        replica = Replica(self, address, incarnation, 1 + self.kernel.chance(0.1 if self.short else 0.25), seconds)
        self.replicas[address] = self.incarnations[incarnation] = replica

    def new_writer(self, **options):
        self.writers.append(writer := Writer(self, f"w{len(self.writers)}", **options))
        return writer

    def poke(self, replica):
        """Sends a request."""
        if self.stormy:
            random = self.kernel.random
            seconds = random.choice([3, 20, 1000]) if self.kernel.chance(self.long_requests) else 0
            self.seen["slow request"] += bool(seconds)
            self.kernel.spawn(
                replica.process,
                replica.request,
                random.choice(ADAPTERS if self.side_by_side else [None, None, ADAPTER]),
                seconds,
            )

    # What the writers ask

    def new_content(self, names):
        return Content(next(self._numbers), names)

    def save(self, path, content):
        self.files[path] = content

    def committing(self, update, content, direct):
        self.committed.add(content.number)
        if not direct:
            self.oracle.committing(update, content)

    # What the replicas and workers ask

    def content_of(self, update):
        if update.previous:
            return self._rollbacks.setdefault(update.update_id, self.new_content(()))
        return self.files[update.path] if update.path else self.transfers[update.transfer.transfer_id].content

    def duration(self):
        slow = self.slowness and self.kernel.chance(self.slowness)
        return self.kernel.random.random() * (25 if slow else 0.02)

    def maybe_fail(self, reason=None):
        if self.failure_rate and self.kernel.chance(self.failure_rate):
            raise Error(reason, "planned failure") if reason else RuntimeError("planned failure")

    def admitted(self, replica):
        self.seen["request"] += 1
        for writer in self.writers:
            transaction = writer.transaction
            if transaction and not self.gateway and transaction.update.update_id == replica.state.header.update_id:
                self._check_together(transaction, replica)
        for other in () if self.confused or self.meddled else self.replicas.values():
            if other.latest == replica.latest and other.ready and not other.state.closed() and other.whole():
                ours, theirs = replica.ranks[0].weights, other.ranks[0].weights
                same = ours == theirs or other.applied[other.latest] != replica.applied[replica.latest]
                require(same, "6: a version and its id name one state", replica.address, ours, other.address, theirs)

    def _check_together(self, transaction, replica):
        """`replica` serves an update whose writer is still at work on it."""
        update_id = transaction.update.update_id
        try:
            attempt = replica.state.find(update_id)
        except Error:
            return
        if attempt.lease_id != transaction.lease.lease_id or update_id in replica.lapsed or attempt.lora:
            return
        for statuses in transaction.statuses.values():
            other = self.incarnations[statuses[0].header.incarnation]
            waited = other.process.dead or replica.latest in other.applied or transaction.update.path == "latest"
            require(waited, "4: none resumes until all have applied or been dropped", replica.address, other.address)
