"""One schedule: a seed picks a fleet, two writers' updates, requests, an operator's calls and the faults among them.

To replay a failure and read every step of it: python -m tests.simulation.world SEED
"""

import collections
import contextlib
import functools
import sys

from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.transaction import LEASE_SECONDS
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import weight_service_pb2 as pb
from tests.simulation.kernel import Condition, Kernel, installed, require
from tests.simulation.network import SILENCE, Network, Weather
from tests.simulation.replica import Replica
from tests.simulation.worker import NAMES
from tests.simulation.writer import Writer

VICTIMS = ("writer", "replica", "worker")
FAULTS = ("kill", "freeze", "cut")


class World:
    def __init__(self, seed, log=None):
        self.kernel = Condition.kernel = Kernel(seed, log)
        self.network = Network(self.kernel)
        #: By update id, the tensors that it writes; by transfer id, who sends them.
        self.contents, self.senders = {}, {}
        #: The ids of the updates whose writers went on to commit.
        self.committed = set()
        self.were_frozen = set()
        #: What happened, so that the tests can tell that the schedules reach it.
        self.seen = collections.Counter()
        self.replicas, self.incarnations, self.writers = {}, {}, []
        self._failure_rate = self._slowness = 0.0
        self._stormy = True
        for number in range(self.kernel.random.choice([2, 2, 2, 3])):
            self._start(f"r{number}")

    def run(self, only_fault=None):
        """`only_fault` is a step, a fault and a victim: it strikes one plain update, and all else is well."""
        kernel, random = self.kernel, self.kernel.random
        kernel.preemption = random.choice([0, 0.02, 0.2])
        faults = [(random.randrange(1, 200), random.choice(FAULTS), random.choice(VICTIMS)) for _ in range(3)]
        if only_fault:
            faults = [only_fault]
        else:
            faults = faults[: random.randrange(4)]
            self.network.weather = Weather(*(random.choice([0, 0, 0.01, 0.06]) for _ in range(3)))
            self._failure_rate, self._slowness = random.choice([0, 0, 0.04]), random.choice([0, 0, 0.03])
        for step, fault, victim in faults:
            kernel.at_step[step] = functools.partial(self._strike, fault, victim)
        kernel.run(self._plain_story if only_fault else self._story, limit=2000)
        return self

    # What the replicas and workers ask

    def duration(self):
        slow = self._slowness and self.kernel.chance(self._slowness)
        return self.kernel.random.random() * (25 if slow else 0.02)

    def maybe_fail(self, reason=None):
        if self._failure_rate and self.kernel.chance(self._failure_rate):
            raise Error(reason, "planned failure") if reason else RuntimeError("planned failure")

    def admitted(self, replica):
        self.seen["request"] += 1
        for writer in self.writers:
            transaction = writer.transaction
            if transaction and transaction.update.update_id == replica.latest:
                self._check_together(transaction, replica)
        for other in self.replicas.values():
            if other.latest == replica.latest and other.ready and not other.state.closed() and other.whole():
                ours, theirs = replica.ranks[0].weights, other.ranks[0].weights
                same = ours == theirs or other.applied[other.latest] != replica.applied[replica.latest]
                require(same, "6: a version and its id name one state", replica.address, ours, other.address, theirs)

    # The story

    def _plain_story(self):
        self.writers.append(writer := Writer(self, "w0"))
        self.kernel.spawn(writer.process, writer.train_plainly)
        self._play_out()

    def _story(self):
        kernel, random = self.kernel, self.kernel.random
        for number in range(random.choice([1, 2, 2])):
            self.writers.append(writer := Writer(self, f"w{number}"))
            kernel.spawn(writer.process, writer.train, 1 if number else random.choice([1, 1, 2, 2, 4]))
        for _ in range(random.choice([0, 0, 1, 2])):
            replica = random.choice(list(self.replicas.values()))
            if not replica.operated:
                replica.operated = True
                kernel.spawn(replica.process, self._operate, replica, delay=random.random())
        self._play_out()

    def _play_out(self):
        kernel, random = self.kernel, self.kernel.random
        while not all(writer.done or writer.process.dead for writer in self.writers):
            kernel.block(random.random() * (0.2 if kernel.now < 0.8 else 6))
            self.poke(random.choice(list(self.replicas.values())))
        self._calm_down()
        self._check_at_rest()
        self._converge()

    def poke(self, replica):
        """Sends a request."""
        if self._stormy:
            self.kernel.spawn(replica.process, replica.request, self.kernel.random.choice([None, None, "policy"]))

    def _start(self, address):
        incarnation = f"{address}#{len(self.incarnations)}"
        replica = Replica(self, address, incarnation, self.kernel.random.choice([1, 2]))
        self.replicas[address] = self.incarnations[incarnation] = replica

    def _strike(self, fault, victim):
        kernel, random = self.kernel, self.kernel.random
        if not (self._stormy and self.writers):
            return
        replica, writer = random.choice(list(self.replicas.values())), random.choice(self.writers)
        worker, seconds = random.choice(replica.ranks), random.choice([0.5, 8, 30])
        processes = {
            "writer": [writer.process],
            "replica": [replica.process, *(it.process for it in replica.ranks if fault == "kill")],
            "worker": [worker.process],
        }[victim]
        kernel.note("FAULT:", fault, processes[0].name, seconds)
        self.seen[f"{fault} {victim}"] += 1
        if fault == "cut":
            pair = (
                (replica.address, worker.process.name) if victim == "worker" else (writer.process.name, replica.address)
            )
            self.network.cuts.add(pair)
            kernel.after(seconds, kernel.outside, self.network.cuts.discard, pair)
            return
        for process in processes:
            if fault == "kill":
                process.dead = True
                self.network.hang_up(process, 0.001)
            else:
                process.frozen = True
                self.were_frozen.add(process)
                kernel.after(seconds, kernel.outside, kernel.thaw, process)
                if seconds > SILENCE:
                    self.network.hang_up(process, SILENCE)
        if fault == "kill" and victim != "writer":
            kernel.after(seconds, kernel.outside, self._restart, replica)

    def _restart(self, replica):
        if self.replicas[replica.address] is replica:
            self.kernel.note(replica.address, "restarts")
            for process in (replica.process, *(it.process for it in replica.ranks)):
                process.dead = True
                self.network.hang_up(process, 0.001)
            self._start(replica.address)

    def _operate(self, replica):
        """Pauses a replica or puts it to sleep for a while, whatever the writers are doing."""
        kernel, random = self.kernel, self.kernel.random

        def call(method, request):
            kernel.note("operator ->", replica.address, method)
            return replica.answer(method, request, Deadline(random.choice([0.05, 30, 30])))

        sleeps = kernel.chance(0.5)
        with contextlib.suppress(Error):
            if sleeps:
                call("Sleep", engines.SleepRequest(level=random.choice([1, 2]), in_flight=random.choice([1, 2])))
            else:
                call("Pause", engines.PauseRequest(in_flight=random.choice([1, 2, 3])))
            replica.held_by_caller = True
            self.seen["sleep" if sleeps else "pause"] += 1
            if sleeps and kernel.chance(0.7):
                call("Wake", engines.WakeRequest(tags=["weights"]))
            kernel.block(random.random() * 2)
        replica.held_by_caller = False
        while True:
            with contextlib.suppress(Error):
                call("Wake", engines.WakeRequest()) if sleeps else call("Resume", engines.ResumeRequest())
                break
            kernel.block(2)
        replica.operated = False

    def _calm_down(self):
        """Ends the faults, and waits for what they have left under way."""
        kernel = self.kernel
        self._stormy, self._failure_rate, self._slowness = False, 0.0, 0.0
        self.network.weather = Weather()
        calm_at = kernel.now
        while (
            self.network.cuts
            or self.network.quiet_at > kernel.now
            or not all(map(_idle, self.replicas.values()))
            or any(writer.missed and not writer.process.dead for writer in self.writers)
        ):
            kernel.block(2.3)
            require(
                kernel.now < calm_at + 100 + LEASE_SECONDS,
                "5: leases and faults end",
                *map(_why, self.replicas.values()),
            )

    def _check_together(self, transaction, replica):
        """`replica` serves an update whose writer is still at work on it."""
        attempt = replica.state.find(replica.latest)
        if attempt.lease_id != transaction.lease.lease_id or replica.latest in replica.lapsed:
            return
        for peer in transaction.statuses:
            other = self.replicas[peer.address]
            waited = (
                other.process.dead or replica.latest in other.applied or other is not self._known(transaction, peer)
            )
            require(waited, "4: none resumes until all have applied or been dropped", replica.address, other.address)

    def _known(self, transaction, peer):
        return self.incarnations[transaction.statuses[peer][0].header.incarnation]

    def _check_at_rest(self):
        for replica in self.replicas.values():
            state, written = replica.state, {it for worker in replica.ranks for it in worker.weights.values()}
            require(written <= self.committed | {"start", "discarded"}, "2: refused means untouched", written)
            require(replica.whole() or not replica.ready, "3: a mixed model is not ready", replica.address)
            require(
                replica.harmed or replica.ready, "2: a refusal leaves it serving", replica.address, state.not_ready()
            )
            self.seen["ready" if replica.ready else "not ready"] += 1
            for update_id in self.contents:
                with contextlib.suppress(Error):
                    status = state.find(update_id).status
                    self.seen[pb.UpdateState.Name(status.state)] += 1
            self.seen["lapse"] += len(replica.lapsed)

    def _converge(self):
        """One more update must bring every survivor to the same weights, with nothing left over."""
        self.writers = [writer := Writer(self, "last")]
        replicas = self.replicas.values()
        for replica in replicas:
            if "resume" in replica.state.faults:  # it says so in its status
                replica.answer("Resume", engines.ResumeRequest(), Deadline(30))
        adapters = any(it.state.loras or it.state.faults for it in replicas)
        for what in [NAMES, "lora"][: 1 + adapters]:
            require(writer.send(writer.describe(what)), "the survivors converge", *map(_why, replicas))
        for replica in replicas:
            replica.request(None)
        for _ in range(20):
            self.kernel.block(0.4)
            if not (left := [it for replica in replicas for it in _leftovers(replica)]):
                break
        require(not left, "5: everything is released", *left)
        states = {(it.state.header.version, it.latest, it.ready, str(it.ranks[0].weights)) for it in replicas}
        require(len(states) == 1 and all(it.ready for it in replicas), "the survivors converge", *map(_why, replicas))


def _idle(replica):
    processes = [replica.process, *(worker.process for worker in replica.ranks)]
    passing = any(key.startswith(("lost", "call")) for key in replica.state.faults)
    busy = replica.state.active or replica.operated or replica.busy or passing
    return not (busy or any(it.dead or it.frozen for it in processes))


def _why(replica):
    active = replica.state.active and pb.UpdateState.Name(replica.state.active.status.state)
    return f"{replica.address}: version {replica.state.header.version}, {replica.state.not_ready()}, active {active}"


def _leftovers(replica):
    gate, named = replica.machine.gate, set(replica.machine.gate.adapters.values())
    things = {
        "a paused engine": replica.paused,
        "requests": gate.running() or gate.waiting(),
        "a staged update": any(worker.staged for worker in replica.ranks),
        "adapters": any(worker.adapters.keys() != named for worker in replica.ranks),
    }
    return [f"{replica.address} has {thing}" for thing, there in things.items() if there]


if __name__ == "__main__":
    steps = []
    try:
        with installed():
            World(int(sys.argv[1]), steps).run()
    finally:
        print("\n".join(steps))
